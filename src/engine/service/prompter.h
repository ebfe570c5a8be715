#pragma once

#include <filesystem>
#include <optional>

#include "engine/request.h"
#include "engine/service/query.h"
#include "text/chat_template.h"
#include "text/reply/reply_parser.h"

namespace tidepool::service {

// Turns conversations as clients send them into tokens, such that each turn begins with the tokens of the last.
class Prompter {
 public:
  struct Rendered {
    Request request;  // with the prompt, its borders, and its system and stable tokens
    ReplyParser::Start start = ReplyParser::Start::plain;
  };

  Prompter(const Checkpoint& checkpoint, Tokenizer tokenizer, const std::optional<std::filesystem::path>& template_file,
           std::optional<bool> thinking);

  // Throws Refusal.
  Rendered render(const Prompt& prompt) const;
  // A request that reads the conversation to the end of `reply`, as the client's next turn is likely to bring it.
  std::optional<Request> read_ahead(const Chat& chat, Message reply) const;

  CallSyntax syntax() const { return abilities_.syntax; }
  Tags think_tags() const { return abilities_.think; }
  std::string_view spelled_end() const { return abilities_.spelled_end; }
  bool can_think() const { return abilities_.thinks; }
  bool can_chat() const { return abilities_.chats; }

 private:
  // What the template does, found by trying it. What it leaves out is written into the messages' text.
  struct Abilities {
    bool chats = false;
    bool shows_system = false;
    bool shows_tools = false;
    bool shows_calls = false;
    bool shows_results = false;
    bool thinks = false;
    CallSyntax syntax = CallSyntax::tagged_json;
    Tags think = kThinkTags.front();
    std::string_view spelled_end;  // as in ReplyParser
  };

  Abilities probe();
  Rendered render_chat(const Chat& chat) const;
  MarkedText render_messages(const Chat& chat, std::vector<Message> messages, bool open_reply,
                             std::optional<bool> thinking) const;
  std::optional<bool> thinking_for(const Chat& chat) const;
  Request tokenize(const MarkedText& text) const;

  Tokenizer tokenizer_;
  ChatTemplate template_;
  std::optional<bool> thinking_;
  Abilities abilities_;
};

}  // namespace tidepool::service
