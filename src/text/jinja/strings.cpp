#include "text/jinja/strings.h"

#include <utf8proc.h>

#include <algorithm>
#include <cstring>

#include "text/unicode.h"

namespace tidepool::jinja {
namespace {

constexpr size_t kNowhere = std::string_view::npos;

bool starts_character(char byte) { return (byte & 0xC0) != 0x80; }

List split_at_spaces(Context& context, const MarkedText& text, int64_t limit) {
  List words;
  std::string_view rest = trim_start(text.text(), is_space);
  while (!rest.empty()) {
    const size_t begin = text.size() - rest.size();
    const bool is_last = std::ssize(words.items) == limit;
    rest = trim_start(rest, [&](char32_t code) { return is_last || !is_space(code); });
    words.items.emplace_back(copy_range(context, text, begin, text.size() - rest.size()));
    rest = trim_start(rest, is_space);
  }
  return words;
}

}  // namespace

bool is_space(char32_t code) { return is_white_space(code) || (code >= 0x1C && code <= 0x1F); }

int64_t count_characters(std::string_view text) { return std::ranges::count_if(text, starts_character); }

size_t character_offset(std::string_view text, int64_t index) {
  size_t offset = 0;
  for (; index > 0 && offset < text.size(); --index) offset += first_character(text.substr(offset)).size;
  return offset;
}

size_t find_text(std::string_view text, std::string_view part, size_t from) {
  const void* found = memmem(text.data() + from, text.size() - from, part.data(), part.size());
  return found == nullptr ? kNowhere : static_cast<const char*>(found) - text.data();
}

MarkedText copy_range(Context& context, const MarkedText& text, size_t begin, size_t end) {
  MarkedText part = text.slice(begin, end);
  context.spend(kValueWork);
  context.spend_on(part);
  return part;
}

List characters(Context& context, const MarkedText& text) {
  List list;
  for (size_t begin = 0, end = 0; begin < text.size(); begin = end) {
    end += first_character(std::string_view(text.text()).substr(begin)).size;
    list.items.emplace_back(copy_range(context, text, begin, end));
  }
  return list;
}

MarkedText strip(Context& context, const MarkedText& text, const Value& set, Ends ends) {
  context.spend_on(text);
  std::vector<char32_t> codes;
  if (!set.is_absent()) {
    for (const Value& one : characters(context, set.text()).items)
      codes.push_back(first_character(one.text().text()).code);
    std::ranges::sort(codes);
  }
  const auto drop = [&](char32_t code) {
    return set.is_absent() ? is_space(code) : std::ranges::binary_search(codes, code);
  };
  std::string_view kept = text.text();
  if (ends != Ends::end) kept = trim_start(kept, drop);
  const size_t begin = text.size() - kept.size();
  if (ends != Ends::start) kept = trim_end(kept, drop);
  return copy_range(context, text, begin, begin + kept.size());
}

List split(Context& context, const MarkedText& text, const Value& separator, int64_t limit) {
  context.spend_on(text);
  if (separator.is_absent()) return split_at_spaces(context, text, limit);
  const std::string& gap = separator.text().text();
  if (gap.empty()) fail("a separator is empty");
  List parts;
  size_t begin = 0;
  while (std::ssize(parts.items) != limit) {
    const size_t end = find_text(text.text(), gap, begin);
    if (end == kNowhere) break;
    parts.items.emplace_back(copy_range(context, text, begin, end));
    begin = end + gap.size();
  }
  parts.items.emplace_back(copy_range(context, text, begin, text.size()));
  return parts;
}

MarkedText join(Context& context, const List& texts, const MarkedText& separator) {
  TextBuilder out(context);
  for (const Value& item : texts.items) {
    if (&item != texts.items.data()) out.append(separator);
    out.append(item.text());
  }
  return out.take();
}

MarkedText change_case(Context& context, const MarkedText& text, Case wanted) {
  TextBuilder out(context);
  bool is_first = true;
  out.append_rewritten(text, [&](char32_t code, std::string& changed) {
    const bool raise = wanted == Case::upper || (wanted == Case::capitalized && std::exchange(is_first, false));
    const auto letter = static_cast<int32_t>(code);
    append_utf8(changed, raise ? utf8proc_toupper(letter) : utf8proc_tolower(letter));
  });
  return out.take();
}

}  // namespace tidepool::jinja
