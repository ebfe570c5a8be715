#include "eval/question.h"

#include <algorithm>
#include <cctype>

namespace tidepool::eval {
namespace {

bool separates_thousands(std::string_view text, size_t at) {
  constexpr std::string_view kDigits = "0123456789";
  return text[at] == ',' && at > 0 && kDigits.find(text[at - 1]) != std::string_view::npos &&
         std::min(text.find_first_not_of(kDigits, at + 1), text.size()) == at + 4;
}

std::vector<std::string> words_of(std::string_view text) {
  std::vector<std::string> words(1);
  for (size_t at = 0; at < text.size(); ++at) {
    const auto c = static_cast<unsigned char>(text[at]);
    if (separates_thousands(text, at)) continue;
    if (std::isalnum(c) != 0) {
      words.back() += static_cast<char>(std::tolower(c));
    } else {
      words.emplace_back();
    }
  }
  return words;
}

std::string without_space_or_quotes(std::string_view text) {
  std::string rest(text);
  std::erase_if(rest, [](unsigned char c) { return std::isspace(c) != 0 || c == '"'; });
  return rest;
}

}  // namespace

bool Check::met_by(std::string_view reply) const {
  return std::ranges::all_of(answers, [&](const std::string& answer) {
    if (match == Match::opening) return reply.starts_with(answer);
    if (match == Match::phrase)
      return without_space_or_quotes(reply).find(without_space_or_quotes(answer)) != std::string::npos;
    return std::ranges::count(words_of(reply), answer) > 0;
  });
}

bool Question::settled_by(std::string_view reply) const {
  // The last check is the likeliest to be open, and a long reply is slow to search for all.
  return std::all_of(checks.rbegin(), checks.rend(), [&](const Check& check) {
    if (check.match == Match::opening) return check.met_by(reply) || !check.answers.front().starts_with(reply);
    return check.met_by(std::string(reply) + "x");  // since the last word may go on
  });
}

}  // namespace tidepool::eval
