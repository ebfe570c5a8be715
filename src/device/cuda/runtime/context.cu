#include "device/cuda/runtime/context.cuh"

#include <algorithm>
#include <mutex>

#include "base/error.h"
#include "device/cuda/runtime/warpgroup.cuh"

namespace tidepool::cuda {
namespace {

constexpr int kOldestCapability = 75;

// Its attributes tell which architecture's code the driver picked.
__global__ void __launch_bounds__(kHasWarpgroups ? kWarpgroupThreads : kWarpSize) probe_kernel() {}

void select_card(int ordinal) {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  int driver = 0;
  cudaDriverGetVersion(&driver);
  if (status == cudaErrorInsufficientDriver && driver > 0)
    fail("the NVIDIA driver is for CUDA {}.{} and this build needs {}; update the driver or use --device cpu",
         driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000);
  if (status != cudaSuccess || count == 0) fail("no NVIDIA GPU or driver was found; install one or use --device cpu");
  if (ordinal < 0 || ordinal >= count) fail("there is no GPU {}; use --device cuda:0 to cuda:{}", ordinal, count - 1);
  TIDEPOOL_CUDA_CHECK(cudaSetDevice(ordinal));
}

cudaFuncAttributes running_code(int ordinal) {
  const int card = 10 * device_attribute(cudaDevAttrComputeCapabilityMajor, ordinal) +
                   device_attribute(cudaDevAttrComputeCapabilityMinor, ordinal);
  if (card < kOldestCapability)
    fail("GPU {} is sm_{} and the oldest that works is sm_{}; use --device cpu", ordinal, card, kOldestCapability);
  cudaFuncAttributes attributes{};
  if (cudaFuncGetAttributes(&attributes, probe_kernel) != cudaSuccess)
    fail("this build has no code that the driver can run on sm_{0}; build with -DCMAKE_CUDA_ARCHITECTURES={0}", card);
  return attributes;
}

}  // namespace

void check(cudaError_t status, const char* call) {
  if (status != cudaSuccess) fail("CUDA failed in {}: {}; --device cpu avoids it", call, cudaGetErrorString(status));
}

int device_attribute(cudaDeviceAttr attribute, int ordinal) {
  int value = 0;
  TIDEPOOL_CUDA_CHECK(cudaDeviceGetAttribute(&value, attribute, ordinal));
  return value;
}

Context::Context(int ordinal, int sm_count, Precision precision, int host_threads)
    : ordinal_(ordinal), precision_(precision), host_threads_(host_threads) {
  select_card(ordinal);
  const cudaFuncAttributes code = running_code(ordinal);
  capability_ = code.ptxVersion;
  has_warpgroups_ = code.maxThreadsPerBlock == kWarpgroupThreads;
  sm_count_ = sm_count > 0 ? sm_count : device_attribute(cudaDevAttrMultiProcessorCount, ordinal);
  shared_bytes_ = device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, ordinal);
  if (capability_ < 90) shared_bytes_ = std::min<size_t>(shared_bytes_, (capability_ < 80 ? 64 : 99) << 10);
  pooled_ = device_attribute(cudaDevAttrMemoryPoolsSupported, ordinal) != 0;
  TIDEPOOL_CUDA_CHECK(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking));
}

Context::~Context() {
  workspace_ = {};
  cudaStreamSynchronize(stream_);
  cudaStreamDestroy(stream_);
}

// The driver's pool packs buffers, where cudaMalloc would round each up to 2 MiB.
Buffer Context::allocate(size_t bytes) const {
  if (bytes == 0) return {};
  void* data = nullptr;
  const cudaError_t status = pooled_ ? cudaMallocAsync(&data, bytes, stream_) : cudaMalloc(&data, bytes);
  if (status == cudaErrorMemoryAllocation) {
    cudaGetLastError();
    fail("cannot take {} MiB more of GPU memory; lower --gpu-memory or --max-ctx, or free some", (bytes >> 20) + 1);
  }
  check(status, "an allocation");
  return {data, bytes, Location::device,
          [pooled = pooled_, stream = stream_](void* p) { pooled ? cudaFreeAsync(p, stream) : cudaFree(p); }};
}

void Context::reserve_workspace(size_t bytes) {
  workspace_ = {};
  workspace_ = allocate(bytes);
}

cudaLaunchConfig_t Context::prepare_launch(const void* kernel, const Grid& grid,
                                           cudaLaunchAttribute (&launch)[2]) const {
  // Static and dynamic shared memory may together pass 48 KB only on request. That limit belongs to the kernel, which
  // the scorer's thread launches too, and it must never fall.
  if (grid.shared_bytes > 0) {
    static std::mutex limits_mutex;
    const std::lock_guard lock(limits_mutex);
    cudaFuncAttributes attributes{};
    TIDEPOOL_CUDA_CHECK(cudaFuncGetAttributes(&attributes, kernel));
    const auto wanted = static_cast<int>(grid.shared_bytes);
    TIDEPOOL_ASSERT(attributes.sharedSizeBytes + grid.shared_bytes <= shared_bytes_);
    if (wanted > attributes.maxDynamicSharedSizeBytes)
      TIDEPOOL_CUDA_CHECK(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, wanted));
  }
  launch[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  launch[0].val.programmaticStreamSerializationAllowed = 1;
  launch[1].id = cudaLaunchAttributeClusterDimension;
  launch[1].val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  const unsigned count = !starts_kernels_early() ? 0 : grid.cluster == 1 ? 1 : 2;
  return {grid.blocks, grid.threads, grid.shared_bytes, stream_, launch, count};
}

}  // namespace tidepool::cuda
