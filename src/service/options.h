#pragma once

#include <array>
#include <filesystem>
#include <optional>
#include <string>

#include "engine/sampling.h"
#include "format/checkpoint.h"
#include "service/query.h"

namespace tidepool::service {

// Whatever is unset comes from the model card, and then from the model.
struct Options {
  std::optional<std::string> model_name;
  std::optional<std::filesystem::path> model_card;
  std::optional<std::filesystem::path> chat_template_file;
  Sampling sampling;
  std::optional<uint64_t> seed;   // for queries that give none; unset is random
  std::optional<int> max_tokens;  // for queries that give none; unset is the rest of the context
  std::optional<bool> thinking;
  std::optional<int> think_max_tokens;  // for queries that give neither a budget nor an effort
  std::optional<int> reserve_tokens;
  std::array<std::optional<int>, kEffortNames.size()> effort_tokens;
  std::optional<std::string> closing_words;  // put in the model's mouth when its thinking is cut
  int max_queue = 256;                       // requests that wait, beyond those that run
};

// Throws if the card cannot be used.
Options with_defaults(Options options, const Checkpoint& checkpoint);

// All but the seed.
Sampling sampling_for(const Options& options, const SamplingParams& asked);

struct ReplyLimits {
  int tokens = 0;
  int thinking_tokens = 0;
};

// For a reply that has `room` tokens left in the context. The options have their defaults.
ReplyLimits limits_for(const Options& options, std::optional<int> max_tokens, const Thinking& thinking, int room);

}  // namespace tidepool::service
