#include "service/prompt_limits.h"

#include <algorithm>

#include "service/refusal.h"

namespace tidepool::service {
namespace {

constexpr size_t kUsualTokenBytes = 4;
constexpr size_t kMostTokenBytes = 16;
constexpr size_t kAlwaysTokenizedBytes = 1 << 20;

// The bytes that any template would show.
size_t text_bytes(const Prompt& prompt) {
  if (const auto* raw = std::get_if<RawText>(&prompt)) return raw->text.size();
  size_t bytes = 0;
  if (const auto* chat = std::get_if<Chat>(&prompt)) {
    for (const Message& message : chat->messages) bytes += message.content.size();
  }
  return bytes;
}

}  // namespace

PromptLimits::PromptLimits(const Model& model, const Plan& plan, const Settings& settings)
    : context_length_(plan.limits.kv.context),
      trained_context_(model.trained_context),
      short_of_memory_(!settings.context && context_length_ < trained_context_),
      vocabulary_(model.vocabulary) {}

void PromptLimits::check_text(const Prompt& prompt) const {
  const size_t bytes = text_bytes(prompt);
  if (bytes > std::max(kAlwaysTokenizedBytes, kMostTokenBytes * context_length_))
    refuse_as_too_long(bytes / kUsualTokenBytes);
}

void PromptLimits::check_tokens(std::span<const Token> prompt) const {
  if (std::ssize(prompt) >= context_length_) refuse_as_too_long(prompt.size());
  if (prompt.empty()) throw Refusal::because("the prompt is empty", "prompt");
  for (const Token token : prompt) check_token(token, "prompt");
}

void PromptLimits::check_token(Token token, const char* field) const {
  if (token < 0 || token >= vocabulary_)
    throw Refusal::because(fmt::format("{} holds a token beyond the model's {}", field, vocabulary_), field,
                           std::to_string(token));
}

void PromptLimits::refuse_as_too_long(size_t tokens) const {
  const std::string reason =
      fmt::format("the prompt has {} tokens and the context length is {}, the reply included", tokens, context_length_);
  const std::string remedy = short_of_memory_
                                 ? fmt::format("allow more memory (--max-ctx {} says which is short)", tokens + 1)
                                 : fmt::format("raise --max-ctx (the model was trained for {})", trained_context_);
  Refusal refusal(Refusal::Kind::prompt_too_long, fmt::format("{}; shorten it, or {}", reason, remedy));
  refusal.reason = reason;
  refusal.prompt_tokens = static_cast<int>(tokens);
  refusal.context_length = context_length_;
  throw Refusal(refusal);
}

}  // namespace tidepool::service
