#pragma once

#include <unordered_map>
#include <vector>

#include "engine/draft/draft.h"

namespace tidepool {

// Predicts that the text goes on as it did after the longest earlier match of its end.
class Lookup final : public Drafter {
 public:
  explicit Lookup(int sequences) : indexes_(sequences) {}

  Draft propose(const Job& job, int width) override;
  bool is_ragged() const override { return true; }

 private:
  // Positions are those just after a run of kGram tokens.
  struct Index {
    uint64_t job = UINT64_MAX;
    std::unordered_map<uint64_t, int> latest;  // by run
    std::vector<int> earlier;                  // by position: the one before it with the same run, or 0
    int offset = 0;                            // from the last match to the end of the text
  };

  std::vector<Index> indexes_;  // per sequence
};

}  // namespace tidepool
