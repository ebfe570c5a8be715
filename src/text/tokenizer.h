#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "base/token.h"
#include "text/marked_text.h"

namespace tidepool {

class Checkpoint;
struct TokenizerSpec;

// What the spelling of a special token, such as <|im_end|> or <think>, becomes.
enum class Specials : uint8_t { as_text, parse };

// A model's own tokenizer. Immutable: copies share it, and any number of threads may use it.
class Tokenizer {
 public:
  explicit Tokenizer(const Checkpoint& checkpoint);
  explicit Tokenizer(TokenizerSpec spec);

  // Neither adds BOS. Bytes that are not UTF-8 are read as U+FFFD.
  std::vector<Token> encode(std::string_view text, Specials specials) const;
  std::vector<Token> encode(const MarkedText& text) const;

  // The token that must open a prompt, if the model wants one.
  std::optional<Token> bos_to_add() const;
  // Puts bos_to_add() first, unless it is there already.
  std::vector<Token> with_bos(std::vector<Token> tokens) const;

  // Bytes, which need not be whole characters. Empty for ids beyond the vocabulary.
  std::string_view piece(Token token) const;
  // Structure that a reader is not shown, such as <|im_start|>. Tags such as <think> are not control tokens.
  bool is_control(Token token) const;
  bool ends_generation(Token token) const;
  const std::vector<Token>& stops() const;
  // Whether encoding puts a space before the text, as SentencePiece does.
  bool adds_leading_space() const;
  // May be less than the model's number of logits.
  int32_t size() const;

 private:
  class Pipeline;

  std::shared_ptr<const Pipeline> pipeline_;
};

}  // namespace tidepool
