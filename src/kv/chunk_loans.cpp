#include "kv/chunk_loans.h"

#include <algorithm>

namespace tidepool {

std::shared_ptr<void> ChunkLoans::lend(int chunk) {
  if (lent_.insert(chunk).second) allocator_.retain(chunk);
  ++loans_[chunk];
  return {nullptr, [&loans = loans_[chunk]](void* /*nothing*/) { --loans; }};
}

void ChunkLoans::collect() {
  for (auto next = lent_.begin(); next != lent_.end();) {
    if (const auto each = next++; loans_[*each] == 0) allocator_.release(lent_.extract(each).value());
  }
}

bool ChunkLoans::any_to_collect() const {
  return std::ranges::any_of(lent_, [&](int chunk) { return loans_[chunk] == 0; });
}

int ChunkLoans::coming_free() const {
  return static_cast<int>(std::ranges::count_if(lent_, [&](int chunk) { return !allocator_.shared(chunk); }));
}

}  // namespace tidepool
