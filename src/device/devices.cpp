#include "device/devices.h"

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
  return kind == DeviceKind::cpu ||
         !(type == q2_k || type == q3_k || type == iq4_nl || type == iq4_xs || type == mxfp4);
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
