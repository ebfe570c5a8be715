#pragma once

#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "text/marked_text.h"
#include "text/tokenizer.h"

namespace tidepool {

struct ChatMessage {
  std::string role;
  std::string content;
};

struct ChatOptions {
  bool add_generation_prompt = true;
  std::optional<bool> enable_thinking;  // unset: the template's own default
};

// A model's Jinja chat template, rendered as transformers renders it. Immutable, like Tokenizer.
class ChatTemplate {
 public:
  // A template that is missing or does not parse is reported by render(), so that such a model still takes raw text.
  explicit ChatTemplate(const Checkpoint& checkpoint, const std::optional<std::string>& other_source = {});
  // `constants` is an object of variables that belong to the model, such as bos_token.
  ChatTemplate(const std::string& source, const nlohmann::ordered_json& constants);

  MarkedText render(std::span<const ChatMessage> messages, const ChatOptions& options = {}) const;

  // The variable that turns thinking on and off: enable_thinking, or `thinking` if only that has an effect.
  const char* thinking_switch() const;

  // `variables` is an object with `messages` and anything else that the template may read, such as `tools` and
  // `add_generation_prompt`. Its strings are marked as the user's, except for roles that are plain words.
  MarkedText render_variables(const nlohmann::ordered_json& variables,
                              std::string_view way_round = "use --raw to give the prompt as it is") const;

 private:
  struct Contents;

  std::shared_ptr<const Contents> contents_;
};

// The tokens that the model reads for a conversation, with one BOS if it wants one.
std::vector<Token> chat_prompt(const Tokenizer& tokenizer, const ChatTemplate& chat_template,
                               std::span<const ChatMessage> messages, const ChatOptions& options = {});

}  // namespace tidepool
