#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/token.h"

namespace tidepool {

class Checkpoint;

// What a model's files say about its tokenizer, in one form for GGUF and tokenizer.json.
struct TokenizerSpec {
  enum class Alphabet : uint8_t {
    bytes,       // GPT-2's: every byte is spelled as one printable character
    characters,  // SentencePiece's: a space is spelled U+2581, and unknown characters fall back to <0xXX> tokens
  };

  // Which stretches of text between special tokens get a space put before them.
  enum class LeadingSpace : uint8_t { none, all, all_without_one, first_without_one };

  enum class Kind : uint8_t { unused, normal, byte, control, user_defined };

  struct Entry {
    std::string spelling;
    Kind kind = Kind::unused;
    bool eats_space_before = false;
    bool eats_space_after = false;

    bool is_special() const { return kind == Kind::control || kind == Kind::user_defined; }
  };

  struct Merge {
    std::string joined;
    size_t left_size;
  };

  Alphabet alphabet = Alphabet::bytes;
  std::vector<Entry> vocabulary;
  std::vector<Merge> merges;  // best first
  std::vector<float> scores;  // per token, in place of merges: any two tokens may join, the best-scored result first
  bool whole_words = false;   // a word that is in the vocabulary skips merging
  bool nfc = false;
  LeadingSpace leading_space = LeadingSpace::none;
  std::vector<std::string> split_patterns;  // applied in turn
  std::optional<Token> bos_to_add;
  std::vector<Token> stops;
};

inline constexpr std::string_view kSpaceMark = "\u2581";

TokenizerSpec read_tokenizer_spec(const Checkpoint& checkpoint);

[[noreturn]] void fail_corrupt_tokenizer(std::string_view cause);

}  // namespace tidepool
