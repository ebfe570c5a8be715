#pragma once

#include <array>
#include <optional>
#include <span>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "text/marked_text.h"
#include "text/tokenizer_spec.h"

namespace tidepool {

// Finds the spellings of control and user-defined tokens, which are cut out of a text before anything else is done.
class SpecialTokens {
 public:
  struct Match {
    Token token;
    size_t begin;  // with the white space that the token eats
    size_t end;
  };

  // Keeps pointers into the vocabulary.
  explicit SpecialTokens(std::span<const TokenizerSpec::Entry> vocabulary);

  // The leftmost, longest spelling at or after `from` that has no byte from the user. Tokens that are mere white space
  // give no power over the conversation, so they match anywhere.
  std::optional<Match> next(const MarkedText& text, size_t from) const;

  std::optional<Token> find(std::string_view spelling) const;

 private:
  std::span<const TokenizerSpec::Entry> vocabulary_;
  std::unordered_map<std::string_view, Token> ids_;
  std::array<std::vector<size_t>, 256> sizes_;  // of the spellings that start with each byte, longest first
};

}  // namespace tidepool
