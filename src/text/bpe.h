#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "text/tokenizer_spec.h"

namespace tidepool {

// Byte-pair encoding of words, in O(n log n) for a word of n bytes. It never yields a special token.
class Bpe {
 public:
  // Keeps pointers into the spec's vocabulary.
  explicit Bpe(const TokenizerSpec& spec);

  void encode(std::span<const std::string_view> words, std::vector<Token>& out) const;

 private:
  struct Merge {
    float rank;  // lowest first
    Token result;
  };
  class Word;

  Token find(std::string_view spelling) const;
  Token find_normal(std::string_view spelling) const;
  void add_listed_merges(std::span<const TokenizerSpec::Merge> merges);
  void add_scored_merges(std::span<const float> scores);
  void encode_word(std::string_view text, Word& word, std::vector<Token>& out) const;
  void spell_out(std::string_view text, Word& word) const;

  std::span<const TokenizerSpec::Entry> vocabulary_;
  TokenizerSpec::Alphabet alphabet_;
  bool whole_words_;
  std::unordered_map<std::string_view, Token> ids_;
  std::unordered_map<uint64_t, Merge> merges_;  // by the pair of ids
  std::array<Token, 256> byte_tokens_{};
};

// The bytes that a vocabulary entry stands for.
std::string piece_of(const TokenizerSpec::Entry& entry, TokenizerSpec::Alphabet alphabet);

}  // namespace tidepool
