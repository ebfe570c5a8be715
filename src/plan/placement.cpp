#include "plan/placement.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/error.h"
#include "base/log.h"
#include "base/memory_size.h"

namespace tidepool {
namespace {

// Kernels and graphs load on first use, after free memory was measured.
constexpr size_t kLateDriverBytes = size_t{256} << 20;
constexpr size_t kTypicalContextBytes = size_t{640} << 20;

const DeviceRoom& room_of(std::span<const DeviceRoom> rooms, const DeviceName& name) {
  return *std::ranges::find(rooms, name, [](const DeviceRoom& room) { return room.device.name; });
}

std::vector<double> shares_by_memory(std::span<const DeviceName> devices, std::span<const DeviceRoom> rooms,
                                     double cpu_share) {
  const auto part_of_room = [&](const DeviceName& name) {
    return static_cast<double>(room_of(rooms, name).bytes + 1) / static_cast<double>(std::ranges::count(devices, name));
  };
  double of_gpus = 0;
  double of_host = 0;
  const auto is_gpu = [&](const DeviceName& name) { return room_of(rooms, name).traits().own_memory; };
  for (const DeviceName& name : devices) (is_gpu(name) ? of_gpus : of_host) += part_of_room(name);
  std::vector<double> shares;
  for (const DeviceName& name : devices)
    shares.push_back(is_gpu(name) ? (1 - cpu_share) * part_of_room(name) / of_gpus
                                  : cpu_share * part_of_room(name) / of_host);
  return shares;
}

// Layers that share keys and values stay together.
int last_border(const Model& model) {
  int border = static_cast<int>(model.layers.size()) - 1;
  for (const Layer& layer : model.layers) {
    if (layer.attention() != nullptr) border = std::min(border, layer.attention()->kv_layer.value_or(border));
  }
  return border;
}

void place_drafter(const Model& model, const SplitSettings& split, std::span<const DeviceRoom> rooms,
                   std::vector<ModelPart>& parts) {
  if (!model.drafter) return;
  const bool apart = split.drafter && split.drafter != parts.front().device.name;
  if (model.drafter->feature_taps && (apart || parts.size() > 1)) {
    fail(
        "this drafter reads the model's layers as they run, so both need one device; leave out --target-devices and "
        "--draft-device, or draft with lookup or a small model");
  }
  const int end = parts.back().layers.end;
  (apart ? parts.emplace_back(ModelPart{room_of(rooms, *split.drafter).device, {end, end}}) : parts.front())
      .has_drafter = true;
}

}  // namespace

DeviceRoom find_room(const DeviceName& name, const Settings& settings) {
  DeviceRoom room{
      .device = {.name = name, .threads = settings.threads, .precision = settings.precision.value_or(Precision::int8)}};
  if (settings.pinned_memory) room.device.max_pinned_bytes = *settings.pinned_memory;
  const Backend& backend = room.device.backend();
  if (!backend.traits().own_memory) {
    room.bytes = backend.read_memory(name.ordinal).free_bytes;
    return room;
  }

  const bool imagined = settings.gpu_memory && backend.device_count() == 0;
  const DeviceMemory gpu = imagined ? DeviceMemory{.free_bytes = SIZE_MAX / 2, .context_bytes = kTypicalContextBytes}
                                    : backend.read_memory(name.ordinal);
  room.uncapped_bytes = gpu.free_bytes - std::min(gpu.free_bytes, kLateDriverBytes);
  const size_t whole = std::min(room.uncapped_bytes + gpu.context_bytes, settings.gpu_memory.value_or(SIZE_MAX));
  room.context_bytes = std::min(whole, gpu.context_bytes);
  room.bytes = whole - room.context_bytes;
  return room;
}

Resources find_resources(const Settings& settings) {
  std::vector<DeviceName> names = settings.split.devices;
  if (names.empty()) {
    names.push_back(settings.device ? *settings.device : default_device());
    if (names.front() == DeviceName() && settings.gpu_memory && !settings.device)
      log_warning("there is no GPU, so --gpu-memory does not apply; inspect --device cuda:0 plans for one");
  }
  if (settings.split.drafter) names.push_back(*settings.split.drafter);
  const size_t host = available_host_memory();
  Resources resources{.host_kv_bytes = std::min(host, settings.host_memory.value_or(host / 2)),
                      .uncapped_host_bytes = host};
  for (auto name = names.begin(); name != names.end(); ++name) {
    if (std::find(names.begin(), name, *name) == name) resources.rooms.push_back(find_room(*name, settings));
  }
  return resources;
}

std::vector<ModelPart> divide_layers(const Model& model, const SplitSettings& split, std::span<const DeviceRoom> rooms,
                                     int cpu_layers) {
  const std::vector<DeviceName> devices =
      split.devices.empty() ? std::vector{rooms.front().device.name} : split.devices;
  const auto count = static_cast<int>(devices.size());
  const auto layers = static_cast<int>(model.layers.size());
  if (!split.shares.empty() && split.shares.size() != devices.size())
    fail("--target-layer-split has {} shares for {} devices; give one for each of --target-devices",
         split.shares.size(), count);
  const int latest = last_border(model);
  if (count > latest + 1)
    fail("this model cannot be cut into {} parts; name at most {} in --target-devices", count, latest + 1);

  const std::vector<double> shares = split.shares.empty()
                                         ? shares_by_memory(devices, rooms, static_cast<double>(cpu_layers) / layers)
                                         : std::vector<double>(split.shares.begin(), split.shares.end());
  const double total = std::reduce(shares.begin(), shares.end());
  std::vector<ModelPart> parts;
  double so_far = 0;
  for (int i = 0, first = 0; i < count; first = parts[i++].layers.end) {
    so_far += shares[i];
    const auto wanted = static_cast<int>(std::lround(so_far / total * layers));
    const int end = i + 1 == count ? layers : std::clamp(wanted, first + 1, latest - (count - 2 - i));
    parts.push_back({room_of(rooms, devices[i]).device, {first, end}});
  }
  place_drafter(model, split, rooms, parts);
  return parts;
}

}  // namespace tidepool
