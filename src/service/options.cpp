#include "service/options.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/printable.h"
#include "format/json_file.h"
#include "text/text_file.h"
#include "text/unicode.h"

namespace tidepool::service {
namespace {

constexpr int kUsualReplyTokens = 32768;
constexpr int kUsualReserve = 4096;
constexpr int kMostTokens = 1 << 24;

class Card {
 public:
  explicit Card(const std::optional<std::filesystem::path>& path) {
    if (!path) return;
    name_ = printable_path(*path);
    root_ = parse_json_object(read_text_file(*path), "the model card " + name_, "correct it or leave out --model-card");
  }

  // Fills an option that is unset.
  template <typename T>
  void fill(std::optional<T>& option, const std::string& pointer, double low = 0, double high = kMostTokens) const {
    const nlohmann::json::json_pointer place(pointer);
    if (option || !root_.contains(place) || root_[place].is_null()) return;
    const nlohmann::json& value = root_[place];
    if constexpr (std::is_arithmetic_v<T>) {
      if (!value.is_number() || value < low || value > high)
        fail("{} in the model card {} must be a number from {} to {}; correct it", pointer.substr(1), name_, low, high);
    } else if (!value.is_string()) {
      fail("{} in the model card {} must be text; correct it", pointer.substr(1), name_);
    }
    option = value.get<T>();
  }

 private:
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
  card.fill(options.max_tokens, "/max_tokens", 1);
  card.fill(options.reserve_tokens, "/hard_limit_reply_budget");
  card.fill(options.closing_words, "/thinking_terminator_hint");
  Sampling& sampling = options.sampling;
  card.fill(sampling.temperature, "/sampling/temperature", 0, 100);
  card.fill(sampling.top_k, "/sampling/top_k");
  card.fill(sampling.top_p, "/sampling/top_p", 0, 1);
  card.fill(sampling.min_p, "/sampling/min_p", 0, 1);
  card.fill(sampling.repetition_penalty, "/sampling/repetition_penalty", 0.01, 100);
  std::optional<float> presence;
  card.fill(presence, "/sampling/presence_penalty", -100, 100);
  if (sampling.presence_penalty == 0) sampling.presence_penalty = presence.value_or(0);
  std::optional<int> longest;
  card.fill(longest, "/complex_problem_max_tokens", 1);

  options.model_name = repair_utf8(options.model_name ? *options.model_name : name_of_model(checkpoint));
  sampling = tidepool::with_defaults(sampling, recommended_sampling(checkpoint));
  const int reserve = *(options.reserve_tokens = options.reserve_tokens.value_or(kUsualReserve));
  const int total = options.max_tokens.value_or(kUsualReplyTokens);
  const int high = options.think_max_tokens.value_or(total - std::min(reserve, total / 2));
  const int most = std::max(high, longest ? *longest - reserve : 2 * high);
  const std::array tiers = {high / 8, high / 2, high, (high + most) / 2, most};
  for (size_t i = 0; i < tiers.size(); ++i) {
    card.fill(options.effort_tokens[i], fmt::format("/reasoning_effort_tiers/{}", kEffortNames[i]));
    options.effort_tokens[i] = options.effort_tokens[i].value_or(tiers[i]);
  }
  return options;
}

// A default length grows to hold the thinking that was asked for, and the reserve never takes more than half.
ReplyLimits limits_for(const Options& options, std::optional<int> max_tokens, const Thinking& thinking, int room) {
  const int reserve = thinking.reserve_tokens.value_or(options.reserve_tokens.value());
  const std::optional<int> asked = thinking.budget_tokens || !thinking.effort
                                       ? thinking.budget_tokens
                                       : options.effort_tokens[static_cast<size_t>(*thinking.effort)];
  const int usual = std::max(options.max_tokens.value_or(room), asked ? *asked + reserve : 0);
  const int tokens = std::min(max_tokens.value_or(usual), room);
  return {tokens,
          std::min(asked.value_or(options.think_max_tokens.value_or(tokens)), tokens - std::min(reserve, tokens / 2))};
}

}  // namespace tidepool::service
