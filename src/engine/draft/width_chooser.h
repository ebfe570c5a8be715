#pragma once

#include <cstdint>
#include <optional>
#include <vector>

namespace tidepool {

// Chooses how many tokens to draft, down to none: the width that has been giving the most tokens a second. It tries
// other widths too, and lets that cost only a small share of the time.
class WidthChooser {
 public:
  explicit WidthChooser(int most);

  int next();
  // Of the usual width, in tokens a second against drafting none.
  double gain() const { return rate(0) > 0 ? rate(best()) / rate(0) : 1; }

  // After each step. First, for each draft: its candidates, of which bit i of `accepted` says that the i-th was right.
  void note_draft(int candidates, uint64_t accepted);
  // Then for the step: its widest draft, the tokens that a request got on average, and its time with drafting.
  void charge(int candidates, double tokens, double seconds);

 private:
  struct Level {
    int width;
    int steps = 0;
    double seconds = 0;
  };

  struct Acceptance {
    int offers = 0;
    double share = 0;
  };

  size_t level_of(int candidates) const;
  double rate(size_t level) const;
  size_t best() const;

  std::vector<Level> levels_;
  std::vector<Acceptance> acceptance_;  // by a candidate's place in its draft
  std::optional<size_t> trial_;         // the level that is being tried
  int failed_trials_ = 0;               // in a row
  double credit_seconds_ = 0;           // that trials may lose
};

}  // namespace tidepool
