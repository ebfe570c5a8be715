#include "engine/chat_request.h"

#include <vector>

namespace tidepool {

Request chat_request(const Tokenizer& tokenizer, const ChatTemplate& chat_template,
                     std::span<const ChatMessage> messages, std::optional<bool> thinking) {
  Request request{.prompt = chat_prompt(tokenizer, chat_template, messages, {true, thinking})};
  // Templates may add a system prompt of their own, so it is found as whatever precedes the first user's words.
  std::vector<ChatMessage> opening;
  if (messages.front().role == "system") opening.push_back(messages.front());
  opening.push_back({"user", ""});
  request.system_tokens =
      shared_prefix(request.prompt, chat_prompt(tokenizer, chat_template, opening, {true, thinking}));
  return request;
}

}  // namespace tidepool
