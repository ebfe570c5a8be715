#include "engine/draft/buckets.h"

#include <algorithm>

namespace tidepool {

void cut_to_bucket(std::span<Draft> drafts) {
  int rows = 0;
  for (const Draft& draft : drafts) rows += 1 + draft.candidates();
  for (; !std::ranges::binary_search(kRowBuckets, rows); --rows) {
    Draft& longest = *std::ranges::max_element(drafts, {}, &Draft::candidates);
    if (longest.candidates() == 0) return;
    longest.tokens.pop_back();
    longest.parents.pop_back();
  }
}

}  // namespace tidepool
