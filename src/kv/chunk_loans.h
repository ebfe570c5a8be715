#pragma once

#include <atomic>
#include <memory>
#include <set>
#include <vector>

#include "kv/chunk_allocator.h"

namespace tidepool {

// Holds sealed chunks for other threads, which copy their bytes. A lent chunk neither moves nor goes to another text.
class ChunkLoans {
 public:
  ChunkLoans(ChunkAllocator& allocator, int chunks) : allocator_(allocator), loans_(chunks) {}

  // Any thread may drop the result.
  std::shared_ptr<void> lend(int chunk);
  // Lets go of the chunks whose loans have all been dropped.
  void collect();
  bool any_to_collect() const;

  const std::set<int>& chunks() const { return lent_; }
  // Those that nothing else holds, and that will thus be free.
  int coming_free() const;

 private:
  ChunkAllocator& allocator_;
  std::vector<std::atomic<int>> loans_;  // per chunk
  std::set<int> lent_;
};

}  // namespace tidepool
