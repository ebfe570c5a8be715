#include "cli/conversation.h"

#include <algorithm>
#include <utility>

#include "engine/chat_request.h"

namespace tidepool::cli {
namespace {

constexpr size_t kMostMarkedFiles = 32;  // each costs a pass of the tokenizer

}  // namespace

Conversation::Conversation(const Arguments& arguments, const Checkpoint& checkpoint)
    : arguments_(arguments),
      sampling_(with_defaults(arguments.sampling, recommended_sampling(checkpoint))),
      tokenizer_(checkpoint),
      template_(checkpoint) {
  clear();
}

Request Conversation::request_for(const std::string& message) const { return request_for(ending_with(message)); }

Request Conversation::request_for(std::string message, Compressor& compressor, CompressionRequest asked) const {
  const Input& input = arguments_.input;
  if (input.text && message.size() > input.text->size()) asked.question_bytes = input.text->size();
  std::vector<ChatMessage> messages = ending_with(std::move(message));
  const Compressed compressed = input.raw ? compressor.compress_raw(messages.back().content, tokenizer_, asked)
                                          : compressor.compress(std::span(messages), asked);
  Request request = request_for(messages);
  request.compressed = compressed;
  return request;
}

void Conversation::mark_files(const std::string& text, std::span<const size_t> file_ends, Request& request) const {
  for (const size_t end : file_ends.last(std::min(file_ends.size(), kMostMarkedFiles))) {
    // Less two, as what follows may change how the file's last characters are cut.
    request.stable_tokens = std::max(0, shared_prefix(request.prompt, request_for(text.substr(0, end)).prompt) - 2);
    request.borders.push_back(request.stable_tokens);
  }
}

void Conversation::add_turn(std::string message, std::string answer) {
  messages_.push_back({"user", std::move(message)});
  messages_.push_back({"assistant", std::move(answer)});
}

void Conversation::clear() {
  messages_.clear();
  if (arguments_.system) messages_.push_back({"system", *arguments_.system});
}

std::vector<ChatMessage> Conversation::ending_with(std::string message) const {
  std::vector<ChatMessage> messages = messages_;
  messages.push_back({"user", std::move(message)});
  return messages;
}

Request Conversation::request_for(std::span<const ChatMessage> messages) const {
  Request request = arguments_.input.raw
                        ? Request{tokenizer_.with_bos(tokenizer_.encode(messages.back().content, Specials::parse))}
                        : chat_request(tokenizer_, template_, messages, arguments_.thinking);
  // Templates may write an earlier turn's opening differently, as when they drop its reasoning.
  if (!arguments_.input.given()) {
    request.stable_tokens =
        shared_prefix(request.prompt, chat_prompt(tokenizer_, template_, messages, {false, arguments_.thinking}));
  }
  request.max_tokens = arguments_.max_tokens;
  request.sampling = sampling_;
  return request;
}

}  // namespace tidepool::cli
