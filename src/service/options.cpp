#include "service/options.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/printable.h"
#include "format/json_file.h"
#include "service/ranges.h"
#include "text/text_file.h"
#include "text/unicode.h"

namespace tidepool::service {
namespace {

constexpr int kUsualReplyTokens = 32768;
constexpr int kUsualReserve = 4096;
constexpr Range<int> kReplyTokensRange{1, kMaxTokens};

class Card {
 public:
  explicit Card(const std::optional<std::filesystem::path>& path) {
    if (!path) return;
    name_ = printable_path(*path);
    root_ = parse_json_object(read_text_file(*path), "the model card " + name_, "correct it or leave out --model-card");
  }

  // Both fill an option that is unset.
  template <typename T>
  void fill(std::optional<T>& option, const std::string& pointer, Range<T> range) const {
    const nlohmann::json* value = option ? nullptr : find(pointer);
    if (value == nullptr) return;
    if (!value->is_number() || value->get<float>() < range.low || value->get<float>() > range.high)
      fail("{} in the model card {} must be {}; correct it", pointer.substr(1), name_, range.describe());
    option = value->get<T>();
  }

  void fill(std::optional<std::string>& option, const std::string& pointer) const {
    const nlohmann::json* value = option ? nullptr : find(pointer);
    if (value == nullptr) return;
    if (!value->is_string()) fail("{} in the model card {} must be text; correct it", pointer.substr(1), name_);
    option = value->get<std::string>();
  }

 private:
  const nlohmann::json* find(const std::string& pointer) const {
    const nlohmann::json::json_pointer place(pointer);
    return root_.contains(place) && !root_[place].is_null() ? &root_[place] : nullptr;
  }

  std::string name_;
  nlohmann::json root_ = nlohmann::json::object();
};

// A hub name lies in the cache as models--org--name/snapshots/hash.
std::string name_of_model(const Checkpoint& checkpoint) {
  std::filesystem::path path = std::filesystem::absolute(checkpoint.path()).lexically_normal();
  if (!path.has_filename()) path = path.parent_path();
  if (checkpoint.layout() == Checkpoint::Layout::gguf) return path.stem();
  const std::string repository = path.parent_path().parent_path().filename();
  return repository.starts_with("models--") ? repository.substr(repository.rfind("--") + 2) : path.filename().string();
}

}  // namespace

Options with_defaults(Options options, const Checkpoint& checkpoint) {
  const Card card(options.model_card);
  card.fill(options.model_name, "/name");
  card.fill(options.max_tokens, "/max_tokens", kReplyTokensRange);
  card.fill(options.reserve_tokens, "/hard_limit_reply_budget", kTokensRange);
  card.fill(options.closing_words, "/thinking_terminator_hint");
  Sampling& sampling = options.sampling;
  card.fill(sampling.temperature, "/sampling/temperature", kTemperatureRange);
  card.fill(sampling.top_k, "/sampling/top_k", kTokensRange);
  card.fill(sampling.top_p, "/sampling/top_p", kShareRange);
  card.fill(sampling.min_p, "/sampling/min_p", kShareRange);
  card.fill(sampling.repetition_penalty, "/sampling/repetition_penalty", kRepetitionPenaltyRange);
  std::optional<float> presence;
  card.fill(presence, "/sampling/presence_penalty", kLogitShiftRange);
  if (sampling.presence_penalty == 0) sampling.presence_penalty = presence.value_or(0);
  std::optional<int> longest;
  card.fill(longest, "/complex_problem_max_tokens", kReplyTokensRange);

  options.model_name = repair_utf8(options.model_name ? *options.model_name : name_of_model(checkpoint));
  sampling = tidepool::with_defaults(sampling, recommended_sampling(checkpoint));
  const int reserve = *(options.reserve_tokens = options.reserve_tokens.value_or(kUsualReserve));
  const int total = options.max_tokens.value_or(kUsualReplyTokens);
  const int high = options.think_max_tokens.value_or(total - std::min(reserve, total / 2));
  const int most = std::max(high, longest ? *longest - reserve : 2 * high);
  const std::array tiers = {high / 8, high / 2, high, (high + most) / 2, most};
  for (size_t i = 0; i < tiers.size(); ++i) {
    card.fill(options.effort_tokens[i], fmt::format("/reasoning_effort_tiers/{}", kEffortNames[i]), kTokensRange);
    options.effort_tokens[i] = options.effort_tokens[i].value_or(tiers[i]);
  }
  return options;
}

Sampling sampling_for(const Options& options, const SamplingParams& asked) {
  const Sampling& defaults = options.sampling;
  return tidepool::with_defaults({.temperature = asked.temperature,
                                  .top_k = asked.top_k,
                                  .top_p = asked.top_p,
                                  .min_p = asked.min_p,
                                  .repetition_penalty = asked.repetition_penalty,
                                  .presence_penalty = asked.presence_penalty.value_or(defaults.presence_penalty),
                                  .frequency_penalty = asked.frequency_penalty.value_or(defaults.frequency_penalty),
                                  .penalty_window = asked.penalty_window.value_or(defaults.penalty_window),
                                  .logit_bias = asked.logit_bias},
                                 defaults);
}

// A default length grows to hold the thinking that was asked for, and the reserve never takes more than half.
ReplyLimits limits_for(const Options& options, std::optional<int> max_tokens, const Thinking& thinking, int room) {
  const int reserve = thinking.reserve_tokens.value_or(options.reserve_tokens.value());
  const std::optional<int> asked = thinking.budget_tokens || !thinking.effort
                                       ? thinking.budget_tokens
                                       : options.effort_tokens[static_cast<size_t>(*thinking.effort)];
  const int usual = std::max(options.max_tokens.value_or(room), asked ? std::min(*asked, kMaxTokens) + reserve : 0);
  const int tokens = std::min(max_tokens.value_or(usual), room);
  return {tokens,
          std::min(asked.value_or(options.think_max_tokens.value_or(tokens)), tokens - std::min(reserve, tokens / 2))};
}

}  // namespace tidepool::service
