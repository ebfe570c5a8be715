#include "device/devices.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "device/cpu/cpu_device.h"
#include "device/cuda/cuda_device.h"

namespace tidepool {

#ifdef TIDEPOOL_CUDA
bool has_cuda_back_end() { return true; }
int gpu_count() { return cuda::device_count(); }
#else
bool has_cuda_back_end() { return false; }
int gpu_count() { return 0; }

namespace cuda {
[[noreturn]] static void not_built() {
  fail("this build has no CUDA back end; install the CUDA toolkit and build again, or use --device cpu");
}
std::unique_ptr<Device> open_device(const DeviceOptions& /*options*/) { not_built(); }
size_t matrix_bytes(const MatrixSource& /*source*/) { not_built(); }
size_t workspace_bytes(const OpLimits& /*limits*/) { not_built(); }
GpuMemory memory(int /*ordinal*/) { not_built(); }
}  // namespace cuda
#endif

std::unique_ptr<Device> open_device(const DeviceOptions& options) {
  return options.kind == DeviceKind::cuda ? cuda::open_device(options) : cpu::open_device(options);
}

bool has_kernels(DeviceKind kind, TensorType type) {
  using enum TensorType;
  constexpr std::array kOnGpus = {f32, f16, bf16, q8_0, q6_k, q5_k, q4_k, q5_0, q5_1, q4_0, q4_1};
  return kind == DeviceKind::cpu || std::ranges::count(kOnGpus, type) > 0;
}

void check_kernels(DeviceKind kind, const OpLimits& limits) {
  if (kind == DeviceKind::cpu) return;
  if (limits.experts.width > 0) fail("mixtures of experts run only on the CPU; use --device cpu");
  for (const AttentionShape& shape : limits.attention) {
    if (shape.head_size > 256) fail("attention heads of {} run only on the CPU; use --device cpu", shape.head_size);
    if (shape.score_cap > 0) fail("capped attention scores run only on the CPU; use --device cpu");
  }
  for (const MatrixSource& matrix : limits.matrices) {
    for (const TensorView& part : matrix.parts) {
      if (!has_kernels(kind, part.type))
        fail("{} weights run only on the CPU; use --device cpu, or a file such as Q4_K_M", type_info(part.type).name);
    }
  }
}

size_t matrix_bytes(DeviceKind kind, const MatrixSource& source) {
  return kind == DeviceKind::cuda ? cuda::matrix_bytes(source) : cpu::matrix_bytes(source);
}

size_t workspace_bytes(const DeviceOptions& options, const OpLimits& limits) {
  return options.kind == DeviceKind::cuda ? cuda::workspace_bytes(limits)
                                          : cpu::workspace_bytes(limits, options.threads);
}

GpuMemory gpu_memory(int ordinal) { return cuda::memory(ordinal); }

}  // namespace tidepool
