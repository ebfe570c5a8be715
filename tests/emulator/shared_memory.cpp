#include "emulator/shared_memory.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "base/error.h"
#include "emulator/card.h"

namespace tidepool::emulator {

void SharedMemory::reset(size_t dynamic_bytes) {
  constexpr size_t kLargestAlignment = 1024;
  variables_.clear();
  variable(nullptr, dynamic_bytes, kLargestAlignment);
}

void SharedMemory::forget_contents() {
  for (const Variable& each : variables_) std::memset(each.data.get(), kUnwritten, each.bytes);
}

void* SharedMemory::variable(const void* declaration, size_t bytes, size_t alignment) {
  size_t total = bytes;
  for (const Variable& each : variables_) {
    if (each.declaration == declaration) return each.data.get();
    total += each.bytes;
  }
  if (total > card().shared_bytes)
    fault(fmt::format("{} bytes of shared memory, where {} has {}", total, card().name, card().shared_bytes));
  void* data = nullptr;
  TIDEPOOL_ASSERT(posix_memalign(&data, std::max(alignment, sizeof(void*)), bytes) == 0);
  variables_.push_back({declaration, bytes, {data, std::free}});
  return std::memset(data, kUnwritten, bytes);
}

}  // namespace tidepool::emulator
