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

size_t matrix_bytes(DeviceKind kind, const MatrixSource& source) {
  return kind == DeviceKind::cuda ? cuda::matrix_bytes(source) : cpu::matrix_bytes(source);
}

size_t experts_bytes(DeviceKind kind, const ExpertsShape& shape) {
  const auto& [routing, each] = *shape.source;
  const auto bytes_of = [kind](const ExpertSource& one) {
    return matrix_bytes(kind, one.gate_up) + matrix_bytes(kind, one.down);
  };
  const int held = experts_host_bytes(kind, shape) > 0 ? shape.slots : routing.experts;
  return held * bytes_of(each.front()) + (routing.shared != SharedExpert::none ? bytes_of(each.back()) : 0);
}

size_t experts_host_bytes(DeviceKind kind, const ExpertsShape& shape) {
  const auto& [routing, each] = *shape.source;
  if (kind == DeviceKind::cpu || ExpertSlots{shape.slots}.hold_all(routing)) return 0;
  return routing.experts * (matrix_bytes(kind, each.front().gate_up) + matrix_bytes(kind, each.front().down));
}

size_t workspace_bytes(const DeviceOptions& options, const OpLimits& limits) {
  return options.kind == DeviceKind::cuda ? cuda::workspace_bytes(limits)
                                          : cpu::workspace_bytes(limits, options.threads);
}

GpuMemory gpu_memory(int ordinal) { return cuda::memory(ordinal); }

}  // namespace tidepool
