#include <cuda_runtime.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>

// Each allocation comes from the heap, so the sanitizer knows its bounds.

using tidepool::emulator::enqueue;

namespace {

constexpr size_t kCardBytes = size_t{8} << 30;
constexpr size_t kAlignment = 256;
constexpr size_t kMaxSpoiltBytes = size_t{2} << 20;  // a workspace is large, and most of it is never touched

struct Region {
  size_t bytes;
  cudaMemoryType type;
};

std::mutex regions_mutex;
std::map<const std::byte*, Region> regions;  // by their first byte

cudaError_t add_region(void* data, Region region) {
  const std::lock_guard lock(regions_mutex);
  return regions.emplace(static_cast<std::byte*>(data), region).second ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t remove_region(void* data) {
  const std::lock_guard lock(regions_mutex);
  return regions.erase(static_cast<std::byte*>(data)) > 0 ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t allocate(void** data, Region region) {
  if (region.bytes > kCardBytes || posix_memalign(data, kAlignment, region.bytes) != 0)
    return cudaErrorMemoryAllocation;
  std::memset(*data, tidepool::emulator::kUnwritten, std::min(region.bytes, kMaxSpoiltBytes));
  return add_region(*data, region);
}

cudaError_t release(void* data) {
  const cudaError_t status = remove_region(data);
  std::free(data);
  return status;
}

}  // namespace

cudaError_t cudaMemGetInfo(size_t* free_bytes, size_t* total_bytes) {
  *free_bytes = *total_bytes = kCardBytes;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** data, size_t bytes) { return allocate(data, {bytes, cudaMemoryTypeDevice}); }
cudaError_t cudaMallocAsync(void** data, size_t bytes, cudaStream_t /*stream*/) { return cudaMalloc(data, bytes); }
cudaError_t cudaHostAlloc(void** data, size_t bytes, int /*flags*/) {
  return allocate(data, {bytes, cudaMemoryTypeHost});
}
cudaError_t cudaHostRegister(void* data, size_t bytes, int /*flags*/) {
  return add_region(data, {bytes, cudaMemoryTypeHost});
}

cudaError_t cudaFree(void* data) { return release(data); }
cudaError_t cudaFreeAsync(void* data, cudaStream_t /*stream*/) { return release(data); }
cudaError_t cudaFreeHost(void* data) { return release(data); }
cudaError_t cudaHostUnregister(void* data) { return remove_region(data); }

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  const std::lock_guard lock(regions_mutex);
  const auto* byte = static_cast<const std::byte*>(pointer);
  *attributes = {cudaMemoryTypeUnregistered};
  if (const auto after = regions.upper_bound(byte); after != regions.begin()) {
    const auto& [first, region] = *std::prev(after);
    if (byte < first + region.bytes) *attributes = {region.type};
  }
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* to, int byte, size_t bytes, cudaStream_t /*stream*/) {
  return enqueue([=] { std::memset(to, byte, bytes); });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream) {
  return cudaMemcpy2DAsync(to, bytes, from, bytes, bytes, 1, kind, stream);
}

cudaError_t cudaMemcpy2DAsync(void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t row_bytes,
                              size_t rows, cudaMemcpyKind /*kind*/, cudaStream_t /*stream*/) {
  if (row_bytes > std::min(to_pitch, from_pitch)) return cudaErrorInvalidValue;
  return enqueue([=] {
    for (size_t row = 0; row < rows; ++row)
      std::memcpy(static_cast<std::byte*>(to) + row * to_pitch, static_cast<const std::byte*>(from) + row * from_pitch,
                  row_bytes);
  });
}
