#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "text/schema/bounds.h"
#include "text/schema/regex.h"

namespace tidepool::schema {

// A DFA over characters, for the strings in which each of some patterns finds a match. It starts in state 0. Immutable.
class Automaton {
 public:
  // The work is taken from `steps`.
  Automaton(std::span<const std::string_view> patterns, int64_t& steps);

  // If not, it accepts other strings too, because a pattern is not regular or needs too many states.
  bool exact() const { return exact_; }
  // A limit on the whole string, which takes the place of a state for each character of a pattern like ^.{1,255}$.
  const Counts& length() const { return length_; }

  int next(int state, char32_t code) const { return next_[state * classes_ + class_of(code)]; }
  // How many more characters lead from here to a match. Empty if none do.
  const Counts& to_go(int state) const { return to_go_[state]; }
  // The most that to_go().least can be after a character, where a match is still possible.
  size_t farthest() const { return farthest_; }
  // Whether a string that may still match can always go on.
  bool endless() const { return endless_; }

  // Whether a character of `codes` leads to a state that is `wanted`.
  template <typename Wanted>
  bool any_next(int state, CodeRange codes, const Wanted& wanted) const {
    for (size_t at = stretch_of(codes.first); at < starts_.size() && starts_[at] <= codes.last; ++at) {
      if (wanted(next_[state * classes_ + stretch_class_[at]])) return true;
    }
    return false;
  }

 private:
  class Nfa;

  size_t stretch_of(char32_t code) const { return std::ranges::upper_bound(starts_, code) - starts_.begin() - 1; }
  int class_of(char32_t code) const { return code < ascii_.size() ? ascii_[code] : stretch_class_[stretch_of(code)]; }

  bool determinize(Nfa& nfa);
  void measure_distances();

  // Characters that no pattern tells apart form a class, which is made of stretches of codes.
  std::vector<char32_t> starts_;
  std::vector<int> stretch_class_;
  std::array<int, 128> ascii_{};
  int classes_ = 0;

  std::vector<int> next_;  // [state][class]
  std::vector<Counts> to_go_;
  size_t farthest_ = 0;
  bool endless_ = true;
  Counts length_;
  bool exact_ = true;
};

}  // namespace tidepool::schema
