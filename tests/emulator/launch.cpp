#include <cuda_runtime.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <string>

#include "emulator/card.h"

// What the card says of itself, and the limits that it puts on a launch.

using tidepool::emulator::card;

namespace {

constexpr int kThreadsPerSm = 1024;
constexpr int kUnaskedSharedBytes = 48 << 10;
constexpr dim3 kMaxBlock{1024, 1024, 64};
constexpr dim3 kMaxGrid{0x7fffffff, 0xffff, 0xffff};

std::mutex attributes_mutex;
std::map<const void*, int> asked_shared_bytes;  // by kernel

int allowed_shared_bytes(const void* kernel) {
  const std::lock_guard lock(attributes_mutex);
  return asked_shared_bytes.try_emplace(kernel, kUnaskedSharedBytes).first->second;
}

bool fits(dim3 extent, dim3 most) {
  return std::min({extent.x, extent.y, extent.z}) > 0 && extent.x <= most.x && extent.y <= most.y && extent.z <= most.z;
}

cudaError_t answer(int* to, int value) {
  *to = value;
  return cudaSuccess;
}

}  // namespace

namespace tidepool::emulator {

cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel, std::function<void()> call) {
  const dim3 threads = config.blockDim;
  if (!fits(config.gridDim, kMaxGrid) || !fits(threads, kMaxBlock) ||
      threads.x * threads.y * threads.z > kMaxBlockThreads)
    return cudaErrorInvalidConfiguration;
  if (std::cmp_greater(config.dynamicSmemBytes, allowed_shared_bytes(kernel))) return cudaErrorInvalidValue;
  return enqueue(
      [config, call = std::move(call)] { run_grid(config.gridDim, config.blockDim, config.dynamicSmemBytes, call); });
}

int resident_blocks(int threads, size_t shared_bytes) {
  return std::min(kThreadsPerSm / threads, static_cast<int>(card().shared_bytes / std::max<size_t>(shared_bytes, 1)));
}

}  // namespace tidepool::emulator

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* kernel) {
  *attributes = {.maxDynamicSharedSizeBytes = allowed_shared_bytes(kernel),
                 .maxThreadsPerBlock = tidepool::emulator::kMaxBlockThreads,
                 .ptxVersion = card().capability};
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute /*attribute*/, int value) {
  if (std::cmp_greater(value, card().shared_bytes)) return cudaErrorInvalidValue;
  const std::lock_guard lock(attributes_mutex);
  asked_shared_bytes[kernel] = value;
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaGetDeviceCount(int* count) { return answer(count, 1); }
cudaError_t cudaSetDevice(int ordinal) { return ordinal == 0 ? cudaSuccess : cudaErrorInvalidValue; }

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int /*ordinal*/) {
  switch (attribute) {
    case cudaDevAttrCanUseHostPointerForRegisteredMem:
      return answer(value, card().registers_host_memory ? 1 : 0);
    case cudaDevAttrComputeCapabilityMajor:
      return answer(value, card().capability / 10);
    case cudaDevAttrComputeCapabilityMinor:
      return answer(value, card().capability % 10);
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
      return answer(value, static_cast<int>(card().shared_bytes));
    case cudaDevAttrMaxThreadsPerMultiProcessor:
      return answer(value, kThreadsPerSm);
    case cudaDevAttrMemoryPoolsSupported:
      return answer(value, card().has_memory_pools ? 1 : 0);
    case cudaDevAttrMultiProcessorCount:
      return answer(value, card().sm_count);
  }
  return cudaErrorInvalidValue;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int /*ordinal*/) {
  *properties = {};
  ("emulated " + std::string(card().name)).copy(properties->name, sizeof properties->name - 1);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* id, int /*length*/, int /*ordinal*/) {
  *id = '\0';
  return cudaSuccess;
}

cudaError_t cudaGetLastError() { return cudaSuccess; }

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaSuccess:
      return "no error";
    case cudaErrorInvalidValue:
      return "a value is out of range";
    case cudaErrorNotReady:
      return "device not ready";
    case cudaErrorMemoryAllocation:
      return "the card's memory is full";
    case cudaErrorInvalidConfiguration:
      return "a grid or a block is empty or too large";
    case cudaErrorInsufficientDriver:
      return "the driver is too old";
    case cudaErrorStreamCaptureUnsupported:
      return "a graph cannot record this call";
  }
  return "an unknown error";
}
