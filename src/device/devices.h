#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "device/device.h"

// Finding and opening devices.
namespace tidepool {

enum class CpuIsa : uint8_t { portable, neon, avx2, avx512, amx };  // NEON with its dot products

struct DeviceOptions {
  DeviceKind kind = DeviceKind::cpu;
  int ordinal = 0;
  int threads = 0;               // 0 for one per core
  CpuIsa max_isa = CpuIsa::amx;  // the best that the processor has, up to this, is used
  // Host memory beyond this stays pageable.
  size_t max_pinned_bytes = std::numeric_limits<size_t>::max();
  int sm_count = 0;            // 0 for the card's own. More shows what happens when others hold some of them.
  std::optional<bool> chains;  // whether a GPU joins ops in a persistent kernel; by default, where that is quicker
};

std::unique_ptr<Device> open_device(const DeviceOptions& options);

// What a device would take, known without opening it.
size_t matrix_bytes(DeviceKind kind, const MatrixSource& source);
size_t experts_bytes(DeviceKind kind, const ExpertsShape& shape);
size_t experts_host_bytes(DeviceKind kind, const ExpertsShape& shape);
size_t workspace_bytes(const DeviceOptions& options, const OpLimits& limits);

bool cpu_has(CpuIsa isa);

bool has_cuda_back_end();

// Zero without a card, a driver or the CUDA back end.
int gpu_count();

struct GpuMemory {
  size_t free_bytes;     // once this process has its context
  size_t context_bytes;  // what that context, the kernels and the libraries take, beside our own buffers
};

GpuMemory gpu_memory(int ordinal);

}  // namespace tidepool
