#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

// Cutting a text up, and putting some of it together again. No cut falls within a character.
namespace tidepool {

// Stands where text was left out.
inline constexpr std::string_view kGapMark = "\n[...]\n";

// A sentence or two each, or a few lines; together the whole text. White space goes with the passage after it, as a
// tokenizer has it.
std::vector<std::string_view> cut_passages(std::string_view text);

bool has_question_mark(std::string_view text);

// The end of a user's message that is taken for its question: the last paragraph, or the end of a very long one.
std::string_view closing_question(std::string_view message);
// The first paragraph, if it is short and asks or announces something.
std::string_view opening_question(std::string_view message);

// The passages that are kept, with a mark for each run of those that are not.
std::string join_passages(std::span<const std::string_view> passages, const std::vector<bool>& kept);

}  // namespace tidepool
