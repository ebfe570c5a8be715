#include "model/offload.h"

#include <algorithm>
#include <type_traits>
#include <utility>

#include "base/arithmetic.h"
#include "base/log.h"
#include "device/backend.h"

namespace tidepool {
namespace {

// Calls visit(linear, its offset in a slot), and returns the end of the last. `Self` is Layer, const or not.
template <typename Self, typename Visit>
size_t lay_out_layer(const Backend& backend, Self& layer, const Visit& visit) {
  constexpr size_t kAlignment = 256;
  size_t offset = 0;
  const auto place = [&](auto& linear) {
    visit(linear, offset);
    offset += round_up(backend.matrix_bytes(linear.source), kAlignment);
  };
  for_each_weight(layer, [&]<typename Weight>(Weight& weight) {
    if constexpr (std::is_same_v<const Weight, const Linear>) {
      if (&weight != &layer.gate_up && &weight != &layer.down) place(weight);
    }
  });
  for (auto* linear : {&layer.gate_up, &layer.down}) {
    if (linear->present()) place(*linear);
  }
  return offset;
}

size_t layer_bytes(const Backend& backend, const Layer& layer) {
  return lay_out_layer(backend, layer, [](const Linear& /*linear*/, size_t /*offset*/) {});
}

size_t slot_bytes(const Backend& backend, const Model& model, std::span<const int> layers, size_t lane) {
  size_t bytes = 0;
  for (size_t index = lane; index < layers.size(); index += kPrefetchLanes)
    bytes = std::max(bytes, layer_bytes(backend, model.layers[layers[index]]));
  return bytes;
}

}  // namespace

std::vector<int> Offload::streamed_layers() const {
  std::vector<int> layers(streamed);
  for (int index = 0; index < streamed; ++index) layers[index] = first + index * (end - first) / streamed;
  return layers;
}

std::vector<int> Offload::cpu_block_layers(const Model& model) const {
  std::vector<int> able = streamed_layers();
  std::erase_if(able, [&](int layer) { return !CpuBlocks::can_hold(model.layers[layer]); });
  std::vector<int> layers(std::min<size_t>(cpu_blocks, able.size()));
  for (size_t index = 0; index < layers.size(); ++index) layers[index] = able[index * able.size() / layers.size()];
  return layers;
}

LayerStream::Bytes LayerStream::plan_memory(const Backend& backend, const Model& model, const Offload& offload) {
  const std::vector<int> layers = offload.streamed_layers();
  Bytes bytes;
  for (int lane = 0; lane < kPrefetchLanes; ++lane) bytes.device += slot_bytes(backend, model, layers, lane);
  for (const int layer : layers) bytes.host += layer_bytes(backend, model.layers[layer]);
  return bytes;
}

LayerStream::LayerStream(Device& device, Model& model, const Offload& offload,
                         const std::function<void(const Linear&)>& loaded)
    : device_(device), layers_(offload.streamed_layers()) {
  if (const std::vector<int> shared = offload.cpu_block_layers(model); !shared.empty())
    cpu_.emplace(device, model, shared, offload.cpu_threads);
  for (int lane = 0; lane < kPrefetchLanes; ++lane)
    slots_[lane].memory = device.allocate(slot_bytes(device.backend(), model, layers_, lane));
  for (int index = 0; index < std::ssize(layers_); ++index) {
    Layer& layer = model.layers[layers_[index]];
    Slot& slot = slots_[index % kPrefetchLanes];
    Backing& backing = backings_.emplace_back();
    slot.index = index;
    slot.bytes = lay_out_layer(device.backend(), layer, [&](Linear& linear, size_t offset) {
      if (&linear == &layer.gate_up) backing.block_offset = offset;
      linear.loaded = device.load_matrix(linear.source, slot.memory.data() + offset);
      loaded(linear);
    });
    backing.memory = device.allocate_host(slot.bytes);
    device.copy(backing.memory.data(), slot.memory.data(), slot.bytes);
  }
  for (int index = 0; index < std::min<int>(kPrefetchLanes, offload.streamed); ++index) request(index, /*rows=*/1);
}

LayerStream::~LayerStream() {
  try {
    for (int lane = 0; lane < kPrefetchLanes; ++lane) device_.await_prefetch(lane);
    device_.synchronize();
  } catch (const std::exception& error) {
    log_warning("a copy of weights did not end: {}", error.what());
  }
}

void LayerStream::acquire(int layer, int rows) {
  const int index = index_of(layer);
  if (index < 0) return;
  request(index, rows);  // the last step may have ended early, or needed less of it
  device_.await_prefetch(index % kPrefetchLanes);
}

// After a slot's last layer comes its first one in the next step.
void LayerStream::release(int layer, int rows) {
  const int index = index_of(layer);
  if (index >= 0)
    request(index + kPrefetchLanes < std::ssize(layers_) ? index + kPrefetchLanes : index % kPrefetchLanes, rows);
}

int LayerStream::index_of(int layer) const {
  const auto found = std::ranges::find(layers_, layer);
  return found == layers_.end() ? -1 : static_cast<int>(found - layers_.begin());
}

void LayerStream::request(int index, int rows) {
  Slot& slot = slots_[index % kPrefetchLanes];
  const Backing& backing = backings_[index];
  if (std::exchange(slot.index, index) != index) slot.bytes = 0;
  const size_t wanted = cpu_for(layers_[index], rows) != nullptr ? backing.block_offset : backing.memory.bytes();
  if (wanted <= slot.bytes) return;
  const size_t held = std::exchange(slot.bytes, wanted);
  device_.prefetch(index % kPrefetchLanes, slot.memory.data() + held, backing.memory.data() + held, wanted - held);
}

}  // namespace tidepool
