#pragma once

#include <cstdint>
#include <string_view>

#include "text/jinja/context.h"

// Python's operations on strings. They count in characters and keep the marks.
namespace tidepool::jinja {

enum class Ends : uint8_t { start, end, both };
enum class Case : uint8_t { lower, upper, capitalized };

// As str.isspace() has it.
bool is_space(char32_t code);

int64_t count_characters(std::string_view text);
// The byte at which character `index` begins, or the size.
size_t character_offset(std::string_view text, int64_t index);
// In linear time.
size_t find_text(std::string_view text, std::string_view part, size_t from = 0);

MarkedText copy_range(Context& context, const MarkedText& text, size_t begin, size_t end);
List characters(Context& context, const MarkedText& text);

inline constexpr int64_t kNoLimit = -1;  // templates spell it so too

// An absent `set` or `separator` means white space, and a negative `limit` none.
MarkedText strip(Context& context, const MarkedText& text, const Value& set, Ends ends);
List split(Context& context, const MarkedText& text, const Value& separator, int64_t limit);

MarkedText join(Context& context, const List& texts, const MarkedText& separator);
MarkedText change_case(Context& context, const MarkedText& text, Case wanted);

}  // namespace tidepool::jinja
