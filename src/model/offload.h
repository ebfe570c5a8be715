#pragma once

#include <array>
#include <functional>
#include <optional>
#include <vector>

#include "model/cpu_blocks.h"

// Weights that stay in host memory, for a model that is larger than its GPU.
namespace tidepool {

struct Offload {
  bool embedding = false;  // a step reads its rows across the bus
  int expert_slots = 0;    // how many of each layer's experts the device holds; 0 for all

  // So many layers' matrices cross the bus in every step. They are spread evenly among those from `first` to `end`,
  // so that the others compute meanwhile.
  int streamed = 0;
  int first = 0;
  int end = 0;

  // For up to so many of those, a step of few rows leaves the feed-forward block to the CPU.
  int cpu_blocks = 0;
  int cpu_threads = 0;  // 0 for one per core

  bool any() const { return embedding || expert_slots > 0 || streamed > 0; }
  std::vector<int> streamed_layers() const;
  std::vector<int> cpu_block_layers(const Model& model) const;
};

// Brings streamed layers to the device, each in good time. They take turns in one slot for each lane, always the same
// one, so that their matrices never move.
class LayerStream {
 public:
  // Of all slots, and of the backings in host memory.
  struct Bytes {
    size_t device = 0;
    size_t host = 0;
  };

  static Bytes plan_memory(const Backend& backend, const Model& model, const Offload& offload);

  // Loads the matrices of the streamed layers into `model`, and reports each.
  LayerStream(Device& device, Model& model, const Offload& offload, const std::function<void(const Linear&)>& loaded);
  LayerStream(const LayerStream&) = delete;
  LayerStream& operator=(const LayerStream&) = delete;
  ~LayerStream();

  // These two enclose a layer's ops in a step of so many rows, and do nothing for one that stays on the device.
  void acquire(int layer, int rows);
  void release(int layer, int rows);
  // Null unless the layer's feed-forward block is the CPU's in such a step. Its matrices are then not brought.
  CpuBlocks* cpu_for(int layer, int rows) { return cpu_ && cpu_->takes(layer, rows) ? &*cpu_ : nullptr; }

 private:
  struct Slot {
    Buffer memory;
    int index = -1;    // of the streamed layer that is in it, or on its way
    size_t bytes = 0;  // of that layer, from its start
  };

  struct Backing {
    Buffer memory;
    size_t block_offset = 0;  // of the dense feed-forward block, which comes last
  };

  int index_of(int layer) const;
  void request(int index, int rows);

  Device& device_;
  std::vector<int> layers_;        // the streamed ones, in order
  std::vector<Backing> backings_;  // for each of those
  std::optional<CpuBlocks> cpu_;
  std::array<Slot, kPrefetchLanes> slots_;
};

}  // namespace tidepool
