#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <utility>
#include <vector>

#include "device/arena.h"
#include "device/buffer.h"
#include "device/precision.h"

// Throws Error, naming the call, if it fails.
#define TIDEPOOL_CUDA_CHECK(call) ::tidepool::cuda::check((call), #call)

namespace tidepool::cuda {

void check(cudaError_t status, const char* call);

struct Grid {
  dim3 blocks;
  dim3 threads;
  size_t shared_bytes = 0;  // dynamic
  int cluster = 1;          // blocks
};

// What every op needs of one card. The numbers are those of the code that runs: a build for an older architecture
// keeps that architecture's limits on a newer card, which is how its paths are tested.
class Context {
 public:
  // An `sm_count` of 0 takes the card's own, and as `host_threads` one for each core.
  explicit Context(int ordinal, int sm_count = 0, Precision precision = Precision::int8, int host_threads = 0);
  ~Context();
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;

  int ordinal() const { return ordinal_; }
  cudaStream_t stream() const { return stream_; }
  int sm_count() const { return sm_count_; }
  Precision precision() const { return precision_; }
  int host_threads() const { return host_threads_; }  // that help to load weights
  bool has_warpgroups() const { return has_warpgroups_; }
  bool has_async_copies() const { return capability_ >= 80; }
  bool starts_kernels_early() const { return capability_ >= 90; }
  size_t max_shared_bytes() const { return shared_bytes_; }  // per block

  // Taken and given back in the order of the stream.
  Buffer allocate(size_t bytes) const;

  // Shared by all ops; its contents do not survive from one to the next.
  const Buffer& workspace() const { return workspace_; }
  void reserve_workspace(size_t bytes);

  // From sm_90 on, the kernel may start while earlier ones still run. So every kernel must call
  // wait_for_earlier_kernels(), and before that read nothing but weights, the batch and the chunk tables, which no
  // kernel beside it writes.
  template <typename... Parameters, typename... Arguments>
  void launch(void (*kernel)(Parameters...), const Grid& grid, Arguments&&... arguments) const {
    cudaLaunchAttribute attributes[2] = {};
    const cudaLaunchConfig_t config = prepare_launch(reinterpret_cast<const void*>(kernel), grid, attributes);
    TIDEPOOL_CUDA_CHECK(cudaLaunchKernelEx(&config, kernel, std::forward<Arguments>(arguments)...));
  }

 private:
  cudaLaunchConfig_t prepare_launch(const void* kernel, const Grid& grid, cudaLaunchAttribute (&launch)[2]) const;

  int ordinal_;
  Precision precision_;
  int host_threads_;
  cudaStream_t stream_ = nullptr;
  int sm_count_ = 0;
  int capability_ = 0;
  bool has_warpgroups_ = false;
  size_t shared_bytes_ = 0;
  bool pooled_ = false;
  Buffer workspace_;
};

// Waits for the device.
template <typename T>
std::vector<T> read_back(const Context& context, const T* from, size_t count) {
  std::vector<T> values(count);
  TIDEPOOL_CUDA_CHECK(cudaMemcpyAsync(values.data(), from, count * sizeof(T), cudaMemcpyDefault, context.stream()));
  TIDEPOOL_CUDA_CHECK(cudaStreamSynchronize(context.stream()));
  return values;
}

int device_attribute(cudaDeviceAttr attribute, int ordinal);

}  // namespace tidepool::cuda
