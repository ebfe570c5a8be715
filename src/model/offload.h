#pragma once

#include <array>
#include <functional>
#include <vector>

#include "model/model.h"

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

  bool any() const { return embedding || expert_slots > 0 || streamed > 0; }
  std::vector<int> streamed_layers() const;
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

  // These two enclose a layer's ops, and do nothing for one that stays on the device.
  void acquire(int layer);
  void release(int layer);

 private:
  struct Slot {
    Buffer memory;
    int index = -1;  // of the streamed layer that is in it, or on its way
  };

  int index_of(int layer) const;
  void request(int index);

  Device& device_;
  std::vector<int> layers_;       // the streamed ones, in order
  std::vector<Buffer> backings_;  // for each of those
  std::array<Slot, kPrefetchLanes> slots_;
};

}  // namespace tidepool
