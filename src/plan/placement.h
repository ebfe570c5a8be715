#pragma once

#include <span>
#include <string>
#include <vector>

#include "model/step.h"
#include "plan/settings.h"

// What the devices have room for, and which holds which layers.
namespace tidepool {

struct DeviceRoom {
  DeviceOptions device;
  size_t bytes = 0;                  // on the CPU, all of the host memory that is available
  size_t context_bytes = 0;          // what a GPU's driver takes beside those
  size_t uncapped_bytes = SIZE_MAX;  // if the user's cap were lifted

  const DeviceTraits& traits() const { return device.backend().traits(); }
};

DeviceRoom find_room(const DeviceName& name, const Settings& settings);

// The memory that a plan may use.
struct Resources {
  std::vector<DeviceRoom> rooms;  // each device once, that of the first layers first
  size_t host_kv_bytes = 0;
  size_t uncapped_host_bytes = SIZE_MAX;  // the same if the user's cap were lifted
};

// Looks at this machine. Under a gpu_memory cap, a plan can be made for a GPU that is not there.
Resources find_resources(const Settings& settings);

// A drafter runs beside the first part, unless there is a last one without layers.
struct ModelPart {
  DeviceOptions device;
  LayerRange layers;
  bool has_drafter = false;
  MemoryUse memory;

  const DeviceTraits& traits() const { return device.backend().traits(); }
  bool on_gpu() const { return traits().own_memory; }
};

// Without shares in the settings, GPUs get layers by their memory, and the CPU gets `cpu_layers` if there are GPUs too:
// at least one, and fewer than all.
// `rooms` has each device once, the first part's first. The parts' memory is left to fill in.
std::vector<ModelPart> divide_layers(const Model& model, const SplitSettings& split, std::span<const DeviceRoom> rooms,
                                     int cpu_layers);

}  // namespace tidepool
