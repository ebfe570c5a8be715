#include "service/validation.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/json_parser.h"
#include "base/printable.h"
#include "engine/sampling.h"
#include "service/ranges.h"
#include "service/refusal.h"
#include "text/reply/call_reader.h"

namespace tidepool::service {
namespace {

constexpr size_t kMostStops = 64;
constexpr size_t kLongestStop = 1024;
constexpr size_t kLongestToolName = 200;
constexpr size_t kLongestSalt = 64 << 10;  // each choice keeps a copy

[[noreturn]] void refuse(const char* field, std::string_view complaint, std::string_view quoted = {}) {
  throw Refusal::because(fmt::format("{} {}", field, complaint), field, printable(quoted));
}

template <typename T>
void expect_within(const char* field, std::type_identity_t<std::optional<T>> value, Range<T> range) {
  if (value && !range.contains(*value)) refuse(field, "must be " + range.describe());
}

void validate_sampling(const SamplingParams& sampling) {
  expect_within("temperature", sampling.temperature, kTemperatureRange);
  expect_within("top_k", sampling.top_k, kCountRange);
  expect_within("top_p", sampling.top_p, kShareRange);
  expect_within("min_p", sampling.min_p, kShareRange);
  expect_within("repetition_penalty", sampling.repetition_penalty, kRepetitionPenaltyRange);
  expect_within("presence_penalty", sampling.presence_penalty, kLogitShiftRange);
  expect_within("frequency_penalty", sampling.frequency_penalty, kLogitShiftRange);
  expect_within("rep_window", sampling.penalty_window, kPenaltyWindowRange);
  if (sampling.logit_bias.size() > kMaxLogitBiases)
    refuse("logit_bias", fmt::format("may name at most {} tokens", kMaxLogitBiases));
  for (const auto& [token, bias] : sampling.logit_bias) expect_within("logit_bias", bias, kLogitShiftRange);
}

void validate_stops(const std::vector<std::string>& stops) {
  if (stops.size() > kMostStops) refuse("stop", fmt::format("may have at most {} items", kMostStops));
  for (const std::string& stop : stops) {
    if (stop.size() > kLongestStop) refuse("stop", fmt::format("may have at most {} bytes in an item", kLongestStop));
  }
}

void validate_tools(const Chat& chat) {
  for (const Tool& tool : chat.tools) {
    if (const auto complaint = complaint_about_tool_name(tool.name))
      refuse("tools", "has a name that " + *complaint, tool.name);
    parse_object("tools", tool.parameters);
  }
  if (!chat.allowed_tools) return;
  for (const std::string& name : *chat.allowed_tools) {
    if (std::ranges::find(chat.tools, name, &Tool::name) == chat.tools.end())
      refuse("tool_choice", "names a tool that is not among the tools", name);
  }
}

}  // namespace

void validate(const Query& query) {
  validate(query.prompt);
  validate_sampling(query.sampling);
  validate_stops(query.stops);
  if (query.cache_salt.size() > kLongestSalt)
    refuse("cache_salt", fmt::format("may have at most {} KiB", kLongestSalt >> 10));
  expect_within("max_tokens", query.max_tokens, kCountRange);
  expect_within("n", query.choices, kChoicesRange);
  expect_within("top_logprobs", query.top_logprobs, kTopLogprobsRange);
  expect_within("prefill_keep_ratio", query.keep_ratio, kKeepRatioRange);
  if (query.schema) parse_object("response_format", *query.schema);
}

void validate(const Prompt& prompt) {
  const auto* chat = std::get_if<Chat>(&prompt);
  if (chat == nullptr) return;
  validate_tools(*chat);
  expect_within("thinking.budget_tokens", chat->thinking.budget_tokens, kCountRange);
  expect_within("thinking.reply_budget", chat->thinking.reserve_tokens, kTokensRange);
}

nlohmann::json parse_object(const char* field, std::string_view text) {
  try {
    auto value = parse_json<nlohmann::json>(text, {.keys = kMostOrderedKeys});
    if (!value.is_object()) refuse(field, "holds JSON that is not an object");
    return value;
  } catch (const JsonError& error) {
    refuse(field, fmt::format("holds JSON that {}", error.what()));
  }
}

std::optional<std::string> complaint_about_tool_name(std::string_view name) {
  if (!name.empty() && name.size() <= kLongestToolName && name_size(name) == name.size()) return {};
  return fmt::format("must be 1 to {} bytes of letters, digits and _-.:/", kLongestToolName);
}

}  // namespace tidepool::service
