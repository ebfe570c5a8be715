#include "cli/arguments.h"
#include "service/flags/flags.h"

namespace tidepool::cli {

using service::Flags;
using service::Range;

void add_server_flags(service::FlagTable& table, Serving& serving) {
  server::HttpOptions& http = serving.http;
  Flags server(table, "Server");
  server.text("--host", http.host, "The address to listen on (default 127.0.0.1)");
  server.number("--port", http.port, Range{0, 65535}, "0 takes any free one (default 8000; under launch 0)");
  server.parsed("--api-key", http.access.api_key, "KEY",
                "What clients must send (default: TIDEPOOL_API_KEY, or none; launch makes one)",
                "a key that is not empty",
                [](const std::string& key) { return key.empty() ? std::nullopt : std::optional(key); });
  server.list("--allow-origin", http.access.origins, "ORIGIN",
              "Let web pages of this origin in, or of any with *; may be repeated");
  server.list("--allow-host", http.access.hosts, "NAME",
              "Answer to this host name too, or to any with *; may be repeated");
  server.parsed("--max-body", http.max_body_bytes, "SIZE", "The largest request (default 32M)", "a size such as 64M",
                parse_memory_size);
  server.number("--client-timeout", http.timeout_seconds, Range{0.1, 3600.0},
                "Seconds that a client may stall (default 30)");
  server.number("--heartbeat", serving.heartbeat_seconds, Range{0.01, 3600.0},
                "The longest silence in a stream, in seconds (default 5)");

  server::Upstream& upstream = serving.upstream;
  Flags proxy(table, "Proxy mode: compress here, and let another server answer");
  proxy.text("--prefill-upstream-base", upstream.base, "Its OpenAI-style address, such as http://127.0.0.1:8080/v1");
  proxy.text("--prefill-upstream-key", upstream.key, "Its key (default: TIDEPOOL_UPSTREAM_KEY, or none)");
  proxy.text("--prefill-upstream-model", upstream.model,
             "The model to ask it for (default: the one that a request names)");
  proxy.number("--prefill-upstream-timeout", upstream.timeout_seconds, Range{0.1, 86400.0},
               "Seconds that it may be silent (default 600)");
}

}  // namespace tidepool::cli
