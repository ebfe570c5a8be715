#include "engine/compress/passages.h"

#include <algorithm>

#include "text/reply/markers.h"

namespace tidepool {
namespace {

// In bytes.
constexpr size_t kShortestPassage = 96;
constexpr size_t kLongestPassage = 352;
constexpr size_t kMaxQuestionBytes = 4000;
constexpr size_t kLongestOpening = 600;

constexpr size_t kNowhere = std::string_view::npos;

size_t character_start(std::string_view text, size_t at) {
  for (int back = 0; back < 3 && (text[at] & 0xc0) == 0x80; ++back) --at;
  return at;
}

bool starts_blank_line(std::string_view text) { return text.starts_with("\n\n") || text.starts_with("\r\n\r\n"); }

bool ends_sentence(std::string_view text, size_t at) {
  const std::string_view before = text.substr(0, at);
  if (before.ends_with("。") || before.ends_with("？") || before.ends_with("！")) return true;
  return std::string_view(".?!").find(before.back()) != kNowhere && kBlanks.find(text[at]) != kNowhere;
}

size_t first_passage_size(std::string_view text) {
  for (size_t at = kShortestPassage; at < std::min(text.size(), kLongestPassage); ++at) {
    if (ends_sentence(text, at) || starts_blank_line(text.substr(at))) return at;
  }
  if (text.size() <= kLongestPassage) return text.size();
  for (const char* separators : {"\r\n", " \t"}) {
    const size_t at = text.find_first_of(separators, kLongestPassage / 2);
    if (at < kLongestPassage) return at;
  }
  return character_start(text, kLongestPassage);
}

}  // namespace

std::vector<std::string_view> cut_passages(std::string_view text) {
  std::vector<std::string_view> passages;
  while (!text.empty()) {
    passages.push_back(text.substr(0, first_passage_size(text.substr(0, kLongestPassage + 4))));
    text.remove_prefix(passages.back().size());
  }
  return passages;
}

bool has_question_mark(std::string_view text) { return text.find('?') != kNowhere || text.find("？") != kNowhere; }

std::string_view closing_question(std::string_view message) {
  const size_t last = message.find_last_not_of(kBlanks);
  const size_t earliest = message.size() - std::min(message.size(), kMaxQuestionBytes);
  for (size_t at = last; at != kNowhere && at > earliest; --at) {
    if (starts_blank_line(message.substr(at))) return message.substr(at);
  }
  if (earliest == 0) return message;
  const std::vector<std::string_view> ending = cut_passages(message.substr(character_start(message, earliest)));
  return message.substr(ending[ending.size() - 2].data() - message.data());
}

std::string_view opening_question(std::string_view message) {
  for (size_t at = 1; at < std::min(message.size(), kLongestOpening); ++at) {
    if (!starts_blank_line(message.substr(at))) continue;
    const std::string_view paragraph = message.substr(0, at);
    const bool asks = has_question_mark(paragraph) || paragraph.ends_with(':');
    return asks ? paragraph : std::string_view();
  }
  return {};
}

std::string join_passages(std::span<const std::string_view> passages, const std::vector<bool>& kept) {
  std::string text;
  for (size_t i = 0; i < passages.size(); ++i) {
    if (kept[i]) {
      text += passages[i];
    } else if (i == 0 || kept[i - 1]) {
      text += kGapMark;
    }
  }
  return text;
}

}  // namespace tidepool
