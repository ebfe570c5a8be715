#pragma once

#include <vector_types.h>

#include <vector>

namespace tidepool::emulator {

// One thread's copies to shared memory. Each lands as late as it may.
class AsyncCopies {
 public:
  void start(uint4* to, const uint4& bytes) { pending_.push_back({bytes, to, groups_}); }
  void commit() { ++groups_; }

  void wait(int unfinished_groups) {
    auto next = pending_.begin();
    for (; next != pending_.end() && next->group < groups_ - unfinished_groups; ++next) *next->to = next->bytes;
    pending_.erase(pending_.begin(), next);
  }

  void clear() {
    pending_.clear();
    groups_ = 0;
  }

 private:
  struct Copy {
    uint4 bytes;
    uint4* to;
    int group;
  };

  std::vector<Copy> pending_;
  int groups_ = 0;  // committed so far
};

}  // namespace tidepool::emulator
