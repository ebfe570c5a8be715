#include "kv/prefix/reuse_history.h"

#include <algorithm>
#include <utility>
#include <vector>

namespace tidepool {
namespace {

constexpr size_t kIntervalsKept = 16;
constexpr size_t kGhostsPerGeneration = 2048;

}  // namespace

// The upper quartile, and a quarter more for those that are a little late.
void ReuseHistory::note_return(int64_t interval) {
  intervals_.push_back(interval);
  if (intervals_.size() > kIntervalsKept) intervals_.pop_front();
  std::vector sorted(intervals_.begin(), intervals_.end());
  std::ranges::sort(sorted);
  horizon_ = sorted[sorted.size() * 3 / 4] * 5 / 4;
}

void ReuseHistory::add_ghost(const Digest& name, int64_t used_at) {
  if (ghosts_.size() >= kGhostsPerGeneration) older_ghosts_ = std::exchange(ghosts_, {});
  ghosts_[name] = {.used_at = used_at};
}

ReuseHistory::Ghost* ReuseHistory::find_ghost(const Digest& name) {
  for (auto* generation : {&ghosts_, &older_ghosts_}) {
    if (const auto found = generation->find(name); found != generation->end()) return &found->second;
  }
  return nullptr;
}

}  // namespace tidepool
