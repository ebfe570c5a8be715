#include "device/cuda/runtime/host_memory.cuh"

#include <sys/mman.h>

#include "base/error.h"
#include "device/cuda/runtime/context.cuh"

namespace tidepool::cuda {
namespace {

void* map_pages(size_t bytes) {
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) fail("cannot take {} MiB of host memory; lower --max-ctx or free some", bytes >> 20);
  madvise(data, bytes, MADV_HUGEPAGE);
  return data;
}

// Faulting pages in is the slow part of pinning. Done here, it holds no lock of the driver's, so launches go on.
void* map_and_register(size_t bytes) {
  constexpr size_t kPageBytes = 4096;
  void* data = map_pages(bytes);
  for (size_t i = 0; i < bytes; i += kPageBytes) static_cast<volatile char*>(data)[i] = 0;
  if (cudaHostRegister(data, bytes, cudaHostRegisterMapped | cudaHostRegisterPortable) == cudaSuccess) return data;
  munmap(data, bytes);
  return nullptr;
}

void* allocate_from_driver(size_t bytes) {
  void* data = nullptr;
  return cudaHostAlloc(&data, bytes, cudaHostAllocMapped | cudaHostAllocPortable) == cudaSuccess ? data : nullptr;
}

}  // namespace

HostMemory::HostMemory(int ordinal, size_t max_pinned_bytes)
    : ordinal_(ordinal),
      max_pinned_bytes_(max_pinned_bytes),
      can_register_(device_attribute(cudaDevAttrCanUseHostPointerForRegisteredMem, ordinal) != 0) {}

Buffer HostMemory::allocate(size_t bytes) {
  if (bytes == 0) return {};
  if (Buffer pinned = try_pinned(bytes); pinned.data() != nullptr) return pinned;
  return {map_pages(bytes), bytes, Location::pageable, [bytes](void* data) { munmap(data, bytes); }};
}

Buffer HostMemory::try_pinned(size_t bytes) {
  size_t pinned = pinned_bytes_;
  do {
    if (bytes > max_pinned_bytes_ - pinned) return {};
  } while (!pinned_bytes_.compare_exchange_weak(pinned, pinned + bytes));

  TIDEPOOL_CUDA_CHECK(cudaSetDevice(ordinal_));
  void* data = can_register_ ? map_and_register(bytes) : allocate_from_driver(bytes);
  if (data == nullptr) {
    cudaGetLastError();
    pinned_bytes_ -= bytes;
    return {};
  }
  return {data, bytes, Location::pinned, [this, bytes](void* p) {
            can_register_ ? cudaHostUnregister(p) : cudaFreeHost(p);
            if (can_register_) munmap(p, bytes);
            pinned_bytes_ -= bytes;
          }};
}

}  // namespace tidepool::cuda
