#include "text/unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <vector>

#include "base/assert.h"

namespace tidepool {
namespace {

using State = Utf8Character::State;

constexpr char32_t kReplacement = 0xFFFD;

int combining_class(int32_t code) { return utf8proc_get_property(code)->combining_class; }

// Such a character is in NFC and never joins what comes before it. U+11A7 is named because utf8proc up to 2.10 takes
// it for a final consonant and swallows it after a Hangul syllable.
bool starts_nfc_segment(char32_t code) { return code < 0x300 || code == 0x11A7; }

// utf8proc_map() would do, but it orders combining marks in quadratic time.
void append_nfc(std::string& out, std::string_view segment) {
  constexpr auto kOptions = static_cast<utf8proc_option_t>(UTF8PROC_STABLE | UTF8PROC_COMPOSE);
  std::vector<int32_t> codes;
  while (!segment.empty()) {
    const Utf8Character character = first_character(segment);
    segment.remove_prefix(character.size);
    std::array<int32_t, 4> parts{};  // the longest canonical decomposition
    const auto count =
        utf8proc_decompose_char(static_cast<int32_t>(character.code), parts.data(), parts.size(), kOptions, nullptr);
    TIDEPOOL_ASSERT(count >= 0 && count <= std::ssize(parts));
    codes.insert(codes.end(), parts.begin(), parts.begin() + count);
  }
  for (auto marks = codes.begin(); marks != codes.end();) {
    const auto end = std::find_if(marks, codes.end(), [](int32_t code) { return combining_class(code) == 0; });
    if (end - marks > 1) {
      std::stable_sort(marks, end, [](int32_t a, int32_t b) { return combining_class(a) < combining_class(b); });
    }
    marks = end == codes.end() ? end : end + 1;
  }
  codes.resize(utf8proc_normalize_utf32(codes.data(), std::ssize(codes), kOptions));
  for (const int32_t code : codes) append_utf8(out, code);
}

// The size of the character that `bytes` begin with, or a negative error.
utf8proc_ssize_t decode_character(std::string_view bytes, int32_t& code) {
  return utf8proc_iterate(reinterpret_cast<const uint8_t*>(bytes.data()), std::ssize(bytes), &code);
}

// Whether more bytes could make these one character. Some lead bytes want a low byte next, and some a high one.
bool can_be_completed(std::string_view start) {
  return std::ranges::any_of(std::array{'\x80', '\xBF'}, [&](char filler) {
    std::array padded = {filler, filler, filler, filler};
    start.copy(padded.data(), padded.size());
    int32_t code = 0;
    return decode_character({padded.data(), padded.size()}, code) > std::ssize(start);
  });
}

Utf8Character broken_character(std::string_view bytes) {
  size_t size = 0;
  while (size < bytes.size() && can_be_completed(bytes.substr(0, size + 1))) ++size;
  return {.code = kReplacement,
          .size = std::max<size_t>(size, 1),
          .state = size == bytes.size() ? State::unfinished : State::invalid};
}

// Inlined, this would make first_character() save registers for every ASCII byte.
[[gnu::noinline]] Utf8Character non_ascii_character(std::string_view bytes) {
  int32_t code = 0;
  const utf8proc_ssize_t size = decode_character(bytes, code);
  if (size < 0) return broken_character(bytes);
  return {.code = static_cast<char32_t>(code), .size = static_cast<size_t>(size), .state = State::whole};
}

}  // namespace

Utf8Character first_character(std::string_view bytes) {
  const auto byte = static_cast<uint8_t>(bytes[0]);
  return byte < 0x80 ? Utf8Character{.code = byte, .size = 1, .state = State::whole} : non_ascii_character(bytes);
}

void append_utf8(std::string& text, char32_t code) {
  std::array<uint8_t, 4> bytes{};
  const auto size = utf8proc_encode_char(static_cast<int32_t>(code), bytes.data());
  text.append(reinterpret_cast<const char*>(bytes.data()), size);
}

bool is_utf8(std::string_view bytes) {
  for (size_t at = 0; at < bytes.size();) {
    int32_t code = 0;
    const utf8proc_ssize_t size = static_cast<uint8_t>(bytes[at]) < 0x80 ? 1 : decode_character(bytes.substr(at), code);
    if (size < 0) return false;
    at += size;
  }
  return true;
}

std::string repair_utf8(std::string_view bytes) {
  if (is_utf8(bytes)) return std::string(bytes);
  std::string text;
  while (!bytes.empty()) {
    const Utf8Character character = first_character(bytes);
    append_utf8(text, character.code);
    bytes.remove_prefix(character.size);
  }
  return text;
}

std::string to_nfc(std::string_view text) {
  std::string out;
  out.reserve(text.size());
  while (!text.empty()) {
    const std::string_view unstable = trim_start(text, starts_nfc_segment);
    size_t begin = text.size() - unstable.size();
    if (begin > 0 && !unstable.empty()) begin = last_character_offset(text.substr(0, begin));
    const std::string_view rest = trim_start(unstable, [](char32_t code) { return !starts_nfc_segment(code); });
    out += text.substr(0, begin);
    append_nfc(out, text.substr(begin, text.size() - rest.size() - begin));
    text = rest;
  }
  return out;
}

bool is_white_space(char32_t code) {
  if ((code >= '\t' && code <= '\r') || code == 0x85) return true;
  const utf8proc_category_t category = utf8proc_category(static_cast<int32_t>(code));
  return category == UTF8PROC_CATEGORY_ZS || category == UTF8PROC_CATEGORY_ZL || category == UTF8PROC_CATEGORY_ZP;
}

size_t last_character_offset(std::string_view text) {
  size_t offset = text.size() - 1;
  while (offset > 0 && (text[offset] & 0xC0) == 0x80) --offset;
  return offset;
}

std::string replace_all(std::string_view text, std::string_view from, std::string_view to) {
  std::string out;
  out.reserve(text.size());
  for (size_t at = text.find(from); at != std::string_view::npos; at = text.find(from)) {
    out.append(text.substr(0, at)).append(to);
    text.remove_prefix(at + from.size());
  }
  out += text;
  return out;
}

std::string unify_line_ends(std::string_view text) { return replace_all(replace_all(text, "\r\n", "\n"), "\r", "\n"); }

}  // namespace tidepool
