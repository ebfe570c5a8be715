#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "device/device.h"
#include "device/precision.h"

// A back end is one implementation of the op interface. It says what its devices can do, and what they would take,
// without opening one. Nothing above this layer asks which back end it has.
namespace tidepool {

// As users write it: cpu, cuda:1.
struct DeviceName {
  std::string backend = "cpu";
  int ordinal = 0;

  // Empty unless it names a back end of the project, which this build may lack.
  static std::optional<DeviceName> parse(std::string_view text);
  std::string spelling() const;

  bool operator==(const DeviceName&) const = default;
};

enum class CpuIsa : uint8_t { portable, neon, avx2, avx_vnni, avx512, amx };  // NEON with its dot products

struct DeviceOptions {
  DeviceName name;
  int threads = 0;               // 0 for one per core
  CpuIsa max_isa = CpuIsa::amx;  // the best that the processor has, up to this, is used
  // Host memory beyond this stays pageable.
  size_t max_pinned_bytes = std::numeric_limits<size_t>::max();
  Precision precision = Precision::int8;
  int sm_count = 0;  // 0 for the card's own. More shows what happens when others hold some of them.
  std::optional<bool> persistent_kernel;  // whether a GPU joins ops in one; by default, where that is quicker

  // Throws if this build lacks it.
  const Backend& backend() const;
};

struct DeviceTraits {
  std::string_view name;  // of the back end
  std::string_view noun;  // for a device, in messages
  // Disk caches are named after it, since each back end lays out recurrent state in its own way. It never changes.
  int id;
  bool own_memory;    // apart from the host's, so that paging and offloading make room there
  bool asynchronous;  // ops return before they have run, so the host can prepare one step during another
  int prefill_rows;   // the size of step at which it prefills best
};

struct DeviceMemory {
  size_t free_bytes;     // once this process has opened the device
  size_t context_bytes;  // what the driver, the kernels and the libraries take, beside our own buffers
};

class Backend {
 public:
  // Throws if this build lacks it.
  static const Backend& named(std::string_view name);
  // Those of this build, by id. The first is the host's.
  static std::span<const Backend* const> all();

  const DeviceTraits& traits() const { return traits_; }

  // Zero without a card or a driver.
  virtual int device_count() const = 0;
  virtual DeviceMemory read_memory(int ordinal) const = 0;
  virtual std::unique_ptr<Device> open(const DeviceOptions& options) const = 0;

  virtual size_t matrix_bytes(const MatrixSource& source) const = 0;
  virtual size_t expert_bytes(const ExpertSource& expert) const;
  virtual size_t workspace_bytes(const DeviceOptions& options, const OpLimits& limits) const = 0;
  // On the device, and of the experts that it leaves in host memory.
  size_t experts_bytes(const ExpertsShape& shape) const;
  size_t experts_host_bytes(const ExpertsShape& shape) const;

 protected:
  // Registers it. A back end defines one static instance, which its CMake target tells the linker to keep.
  explicit Backend(const DeviceTraits& traits);
  ~Backend() = default;

 private:
  DeviceTraits traits_;
};

inline std::unique_ptr<Device> open_device(const DeviceOptions& options) { return options.backend().open(options); }

// The first GPU that there is, or else the CPU.
DeviceName default_device();

bool cpu_has(CpuIsa isa);

}  // namespace tidepool
