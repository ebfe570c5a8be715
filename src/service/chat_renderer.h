#pragma once

#include <filesystem>
#include <optional>

#include "engine/request.h"
#include "service/chat_text.h"
#include "text/reply/reply_parser.h"

namespace tidepool::service {

// Turns conversations as clients send them into tokens, such that each turn begins with the tokens of the last.
class ChatRenderer {
 public:
  struct Rendered {
    Request request;  // with the prompt, its borders, and its system and stable tokens
    ReplyParser::Start start = ReplyParser::Start::plain;
  };

  ChatRenderer(const Checkpoint& checkpoint, Tokenizer tokenizer,
               const std::optional<std::filesystem::path>& template_file, std::optional<bool> thinking);

  // Throws Refusal.
  Rendered render(const Prompt& prompt) const;
  // Makes borders of where files end in the prompt's newest text, so that a later process with another question or
  // other last files can resume from there. `request` was rendered from `prompt`.
  void mark_files(Prompt prompt, std::span<const size_t> file_ends, Request& request) const;
  // A request that prefills the conversation to the end of `reply`, as the client's next turn is likely to bring it.
  std::optional<Request> next_turn(const Chat& chat, Message reply) const;

  CallSyntax syntax() const { return traits_.syntax; }
  Tags think_tags() const { return traits_.think; }
  std::string_view spelled_end() const { return traits_.spelled_end; }
  bool can_think() const { return traits_.thinks; }
  bool can_chat() const { return traits_.chats; }

 private:
  Rendered render_chat(const Chat& chat) const;
  MarkedText render_messages(const Chat& chat, const std::vector<Message>& messages, Tail tail,
                             std::optional<bool> thinking) const;
  std::optional<bool> thinking_for(const Chat& chat) const;
  Request tokenize(const MarkedText& text) const;

  Tokenizer tokenizer_;
  ChatTemplate template_;
  std::optional<bool> thinking_;
  TemplateTraits traits_;
};

}  // namespace tidepool::service
