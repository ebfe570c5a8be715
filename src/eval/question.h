#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace tidepool::eval {

enum class Match : uint8_t {
  word,     // anywhere in the reply as a whole word, in either case
  phrase,   // anywhere in it, but for white space and quotation marks
  opening,  // at its start, letter for letter
};

// One case: what a right reply holds.
struct Check {
  std::vector<std::string> answers;  // all of these
  Match match = Match::word;
  double depth = 0;  // of the oldest thing that it needs: 0 is the start and 1 the end

  bool met_by(std::string_view reply) const;
};

struct Question {
  std::string text;
  std::vector<Check> checks;
  int max_tokens = 0;
  std::string lead;                   // the reply's start, which the model is given to go on from
  std::optional<std::string> opener;  // asked and answered first

  // Whether the rest of an unfinished reply can make no difference.
  bool settled_by(std::string_view reply) const;
};

}  // namespace tidepool::eval
