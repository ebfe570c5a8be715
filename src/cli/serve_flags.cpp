#include "cli/arguments.h"
#include "cli/flags.h"

namespace tidepool::cli {

void add_serving(CLI::App& command, Arguments& arguments) {
  Serving& serving = arguments.serving;
  server::HttpOptions& http = serving.http;
  Flags server(command, "Server");
  server.text("--host", http.host, "The address to listen on (default 127.0.0.1)");
  server.number("--port", http.port, 0, 65535, "0 takes any free one (default 8000; under launch 0)");
  server.parsed("--api-key", http.access.api_key, "KEY",
                "What clients must send (default: TIDEPOOL_API_KEY, or none; launch makes one)",
                "a key that is not empty",
                [](const std::string& key) { return key.empty() ? std::nullopt : std::optional(key); });
  server.list("--allow-origin", http.access.origins, "ORIGIN",
              "Let web pages of this origin in, or of any with *; may be repeated");
  server.list("--allow-host", http.access.hosts, "NAME",
              "Answer to this host name too, or to any with *; may be repeated");
  server.number("--max-queue,--max-queue-size", arguments.options.max_queue, 0, 65536,
                "Requests that may wait (default 256)");
  server.parsed("--max-body", http.max_body_bytes, "SIZE", "The largest request (default 32M)", "a size such as 64M",
                parse_memory_size);
  server.number("--client-timeout", http.timeout_seconds, 0.1, 3600.0, "Seconds that a client may stall (default 30)");
  server.number("--heartbeat", serving.heartbeat_seconds, 0.01, 3600.0,
                "The longest silence in a stream, in seconds (default 5)");
  server.list("--warm", arguments.warm, "TEXT|@FILE", "Prefill this into the cache at start; may be repeated");

  service::Options& options = arguments.options;
  Flags replies(command, "Replies");
  replies.text("--model-name", options.model_name, "The name that clients see");
  replies.text("--model-card", options.model_card, "A JSON file of defaults for sampling and thinking");
  replies.text("--chat-template-file", options.chat_template_file, "A Jinja template to use in place of the model's");
  replies.tokens("--default-max-tokens,--max-tokens", options.max_tokens, 1,
                 "For requests that give none (default: the rest of the context)");
  replies.on_off("--thinking", options.thinking, "For requests that do not say (default: the model's own way)");
  replies.tokens("--think-max-tokens", options.think_max_tokens, 0,
                 "Thinking, for requests that give no budget or effort");
  replies.tokens("--hard-limit-reply-budget", options.reserve_tokens, 0,
                 "Tokens kept for the answer, but at most half of a reply (default 4096)");
  for (size_t i = 0; i < service::kEffortNames.size(); ++i)
    replies.tokens(fmt::format("--reasoning-effort-{}", service::kEffortNames[i]), options.effort_tokens[i], 0,
                   "Thinking at this effort");

  server::Upstream& upstream = serving.upstream;
  Flags proxy(command, "Proxy mode: compress here, and let another server answer");
  proxy.text("--prefill-upstream-base", upstream.base, "Its OpenAI-style address, such as http://127.0.0.1:8080/v1");
  proxy.text("--prefill-upstream-key", upstream.key, "Its key (default: TIDEPOOL_UPSTREAM_KEY, or none)");
  proxy.text("--prefill-upstream-model", upstream.model,
             "The model to ask it for (default: the one that a request names)");
  proxy.number("--prefill-upstream-timeout", upstream.timeout_seconds, 0.1, 86400.0,
               "Seconds that it may be silent (default 600)");
}

}  // namespace tidepool::cli
