#include "service/flags/config_flags.h"

#include <limits>
#include <utility>

#include "base/log.h"
#include "base/standard_streams.h"
#include "service/flags/flags.h"

namespace tidepool::service {

void add_sampling_flags(FlagTable& table, Options& options) {
  Sampling& sampling = options.sampling;
  Flags flags(table, "Sampling (defaults come from the model)");
  flags.number("--temperature,--temp", sampling.temperature, kTemperatureRange, "0 always takes the likeliest token");
  flags.number("--top-k", sampling.top_k, kTokensRange, "Keep this many of the likeliest tokens; 0 for all");
  flags.number("--top-p", sampling.top_p, kShareRange, "Keep the likeliest tokens up to this total probability");
  flags.number("--min-p", sampling.min_p, kShareRange, "Keep tokens with this share of the best one's probability");
  flags.number("--repetition-penalty,--repeat-penalty", sampling.repetition_penalty, kRepetitionPenaltyRange,
               "Divides the logits of recent tokens");
  flags.number("--presence-penalty", sampling.presence_penalty, kLogitShiftRange,
               "Subtracted from tokens that the reply has used");
  flags.number("--frequency-penalty", sampling.frequency_penalty, kLogitShiftRange, "The same, once for each use");
  flags.number("--penalty-window", sampling.penalty_window, kPenaltyWindowRange,
               "Recent tokens that the penalties see (default 256)");
  flags.number("--seed", options.seed, Range{uint64_t{0}, std::numeric_limits<uint64_t>::max()},
               "The same seed gives the same reply (default: random)");
}

void add_serving_flags(FlagTable& table, Config& config) {
  Flags server(table, "Server");
  server.number("--max-queue,--max-queue-size", config.options.max_queue, Range{0, 65536},
                "Requests that may wait (default 256)");
  server.list("--warm", config.warm, "TEXT|@FILE", "Prefill this into the cache at start; may be repeated");

  Options& options = config.options;
  Flags replies(table, "Replies");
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
  for (size_t i = 0; i < kEffortNames.size(); ++i)
    replies.tokens(fmt::format("--reasoning-effort-{}", kEffortNames[i]), options.effort_tokens[i], 0,
                   "Thinking at this effort");

  add_sampling_flags(table, config.options);
  add_settings_flags(table, config.settings);
}

void add_quiet_flag(FlagTable& table, Config& config) {
  Flags(table, "Options").toggle("-q,--quiet", config.quiet, "No progress, plan or summary");
}

void add_library_flags(FlagTable& table, Config& config) {
  add_quiet_flag(table, config);
  add_serving_flags(table, config);
}

Config configure_library(std::string model, std::span<const GivenFlag> flags) {
  Config config{.model = std::move(model)};
  config.settings.default_parallel = kServedAtOnce;
  FlagTable table;
  add_library_flags(table, config);
  table.apply(flags);
  fill_closed_standard_streams();
  set_log_threshold(config.quiet ? LogLevel::warning : LogLevel::info);
  return config;
}

}  // namespace tidepool::service
