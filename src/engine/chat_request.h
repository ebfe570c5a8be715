#pragma once

#include <optional>
#include <span>

#include "engine/request.h"
#include "text/chat_template.h"
#include "text/tokenizer.h"

namespace tidepool {

// A request for the reply to a conversation, which ends with a user's message. It has the prompt and knows where the
// system prompt ends; the rest is left to the caller.
Request chat_request(const Tokenizer& tokenizer, const ChatTemplate& chat_template,
                     std::span<const ChatMessage> messages, std::optional<bool> thinking);

}  // namespace tidepool
