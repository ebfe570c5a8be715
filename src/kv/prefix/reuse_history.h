#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <optional>

#include "base/digest.h"

namespace tidepool {

// How long texts have lately taken to come back, evicted ones included. Time is counted in requests.
class ReuseHistory {
 public:
  // What is remembered of an evicted text, under the name of its first chunk that no other text shares.
  struct Ghost {
    int64_t used_at = 0;
    std::optional<int64_t> interval;  // set once it has come back
  };

  void note_return(int64_t interval);
  // A text that has been idle for longer is taken to be abandoned. It follows a quantile of the latest intervals, so a
  // rare return from long ago does not move it.
  int64_t horizon() const { return horizon_; }

  void add_ghost(const Digest& name, int64_t used_at);
  Ghost* find_ghost(const Digest& name);

 private:
  std::deque<int64_t> intervals_;  // the newest last
  int64_t horizon_ = 0;
  std::map<Digest, Ghost> ghosts_;
  std::map<Digest, Ghost> older_ghosts_;  // forgotten when `ghosts_` is full and takes their place
};

}  // namespace tidepool
