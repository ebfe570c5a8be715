#include "engine/cache/index_loader.h"

#include <algorithm>

namespace tidepool {
namespace {

// On a slow bus of 12 GB/s, copies take a tenth of the time, and at most 11 ms between two steps.
constexpr double kBytesPerSecond = 1.2e9;
constexpr double kMostBytes = 128 << 20;
constexpr double kLeastBytes = 4 << 20;
constexpr double kBytesPerCall = 128 << 10;  // that would cross in the time that it takes to enqueue a chunk's copies

}  // namespace

bool IndexLoader::advance(int sequence) {
  ChunkAllocator& allocator = kv_.allocator();
  if (allocator.has_index(sequence)) return true;
  const double bytes = std::clamp(since_copies_.seconds() * kBytesPerSecond, kLeastBytes, kMostBytes);
  const double chunk_cost = static_cast<double>(kv_.index_bytes()) + kBytesPerCall;
  allocator.load_index(sequence, std::max(1, static_cast<int>(bytes / chunk_cost)));
  since_copies_ = {};
  if (allocator.has_index(sequence)) return true;
  wakeup_.signal();  // there may be no step to keep the engine awake
  return false;
}

}  // namespace tidepool
