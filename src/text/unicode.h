#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace tidepool {

struct Utf8Character {
  enum class State : uint8_t { whole, unfinished, invalid };

  char32_t code;  // U+FFFD unless whole
  size_t size;    // at least 1; of a broken character, the bytes that one U+FFFD replaces
  State state;
};

// `bytes` is not empty.
Utf8Character first_character(std::string_view bytes);
void append_utf8(std::string& text, char32_t code);

bool is_utf8(std::string_view bytes);
// With U+FFFD for whatever is not UTF-8.
std::string repair_utf8(std::string_view bytes);

// The rest take valid UTF-8.

std::string to_nfc(std::string_view text);

// Unicode's White_Space property.
bool is_white_space(char32_t code);

// Where the last character of a text that is not empty begins.
size_t last_character_offset(std::string_view text);

template <typename Predicate>
std::string_view trim_start(std::string_view text, Predicate drop) {
  while (!text.empty()) {
    const Utf8Character first = first_character(text);
    if (!drop(first.code)) break;
    text.remove_prefix(first.size);
  }
  return text;
}

template <typename Predicate>
std::string_view trim_end(std::string_view text, Predicate drop) {
  while (!text.empty()) {
    const size_t last = last_character_offset(text);
    if (!drop(first_character(text.substr(last)).code)) break;
    text = text.substr(0, last);
  }
  return text;
}

std::string replace_all(std::string_view text, std::string_view from, std::string_view to);
// CRLF and lone CR become LF.
std::string unify_line_ends(std::string_view text);

}  // namespace tidepool
