#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "text/schema/automaton.h"

namespace tidepool::schema {

// Puts characters together from UTF-8 and from JSON's escapes, and knows what an unfinished one may still become.
class CharacterReader {
 public:
  // Returns false if no character goes on with this byte.
  bool take(uint8_t byte, bool escapes);

  bool idle() const { return phase_ == Phase::idle; }
  bool in_escape() const { return phase_ > Phase::utf8; }
  char32_t code() const { return code_; }  // once it is idle again
  // Until then. A range whose last is below its first is empty.
  std::array<CodeRange, 3> candidates() const;

 private:
  enum class Phase : uint8_t { idle, utf8, backslash, hex, second_backslash, second_u, second_hex };

  bool take_hex(uint8_t byte);

  char32_t code_ = 0;  // the bits so far
  char16_t high_ = 0;  // the first half of a surrogate pair, or the size of a UTF-8 sequence
  Phase phase_ = Phase::idle;
  uint8_t left_ = 0;  // bytes or digits
};

// How far a string has come under a TextRule.
struct TextState {
  CharacterReader reader;
  uint32_t length = 0;  // in whole characters
  int state = 0;        // of the automaton
  int first_word = 0;   // the words that begin so
  int end_word = 0;
};

// What a string or a key may be: one of some words, or else any text of some length that an automaton accepts.
struct TextRule {
  std::optional<std::vector<std::u32string>> words;  // sorted
  const Automaton* automaton = nullptr;
  Counts length;

  bool empty() const { return words ? words->empty() : !can_finish(0, 0); }
  TextState start() const { return {.end_word = words ? static_cast<int>(words->size()) : 0}; }
  // Returns false unless the string can still be finished after this byte.
  bool advance(TextState& text, uint8_t byte, bool escapes) const;
  // If there are words, it is then the first of those that are left.
  bool can_end(const TextState& text) const;

 private:
  bool can_finish(int state, size_t characters) const;
  bool narrow_words(TextState& text) const;
};

}  // namespace tidepool::schema
