#include "engine/draft/width_chooser.h"

#include <algorithm>
#include <array>

#include "engine/draft/buckets.h"

namespace tidepool {
namespace {

constexpr std::array kTrialsFromNone = {3, 7, 1};
constexpr double kTrialShare = 0.015;
constexpr double kNewestWeight = 0.1;

}  // namespace

WidthChooser::WidthChooser(int most) : acceptance_(most) {
  for (const int rows : kRowBuckets) {
    if (rows <= most) levels_.push_back({rows - 1});
  }
  levels_.push_back({most});
}

size_t WidthChooser::level_of(int candidates) const {
  return std::min<size_t>(std::ranges::lower_bound(levels_, candidates, {}, &Level::width) - levels_.begin(),
                          levels_.size() - 1);
}

double WidthChooser::rate(size_t level) const {
  double tokens = 1;
  for (int i = 0; i < levels_[level].width; ++i) tokens += acceptance_[i].share;
  return levels_[level].seconds > 0 ? tokens / levels_[level].seconds : 0;
}

size_t WidthChooser::best() const {
  size_t best = 0;
  for (size_t level = 1; level < levels_.size(); ++level) best = rate(level) > rate(best) ? level : best;
  return best;
}

int WidthChooser::next() {
  if (levels_.front().seconds == 0) return 0;
  const size_t usual = best();
  if (!trial_ && credit_seconds_ >= 0) {
    const bool wider = failed_trials_ % 2 == 0 && usual + 1 < levels_.size();
    trial_ = usual == 0 ? level_of(kTrialsFromNone[failed_trials_ % kTrialsFromNone.size()])
             : wider    ? usual + 1
                        : usual - 1;
  }
  return levels_[trial_.value_or(usual)].width;
}

void WidthChooser::note_draft(int candidates, uint64_t accepted) {
  for (int i = 0; i < candidates; ++i) {
    Acceptance& own = acceptance_[i];
    own.share += (static_cast<double>(accepted >> i & 1) - own.share) * std::max(1.0 / ++own.offers, kNewestWeight);
  }
}

// A level's first step records its graph, and others may be held up; no step is quicker than it should be. So times
// fall at once and rise slowly.
void WidthChooser::charge(int candidates, double tokens, double seconds) {
  Level& level = levels_[level_of(candidates)];
  if (level.steps++ == 0) return;
  const double usual_rate = rate(best());
  level.seconds =
      level.seconds > 0 ? std::min(seconds, level.seconds + (seconds - level.seconds) * kNewestWeight) : seconds;
  credit_seconds_ = std::min(credit_seconds_ + kTrialShare * seconds, levels_.front().seconds);
  if (!trial_ || (candidates == 0 && *trial_ > 0)) return;

  // A trial goes on for as long as it pays, until its level has become the usual one.
  if (const double lost = seconds - tokens / usual_rate; lost >= 0) {
    credit_seconds_ -= lost;
    ++failed_trials_;
    trial_.reset();
  } else if (best() == *trial_ || level_of(candidates) != *trial_) {
    failed_trials_ = 0;
    trial_.reset();
  }
}

}  // namespace tidepool
