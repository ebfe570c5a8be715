#pragma once

#include <map>
#include <memory>
#include <span>

#include "model/model.h"

namespace tidepool {

// The feed-forward blocks of some streamed layers, once more in the CPU's layout. In a step of few rows, the CPU reads
// them sooner than the bus could carry them, while the bus carries the rest. Keys, values and state stay on the device.
class CpuBlocks {
 public:
  static bool can_hold(const Layer& layer);
  static size_t bytes(const Model& model, std::span<const int> layers);

  // `model` must outlive it. Zero threads are one for each core.
  CpuBlocks(Device& device, const Model& model, std::span<const int> layers, int threads);

  bool takes(int layer, int rows) const { return rows <= most_rows_ && blocks_.contains(layer); }

  // Does what Device::feed_forward would with that layer's arguments, after waiting for the device.
  void feed_forward(int layer, const MatmulArgs& gated, const MatmulArgs& down);

 private:
  struct Block {
    std::unique_ptr<Matrix> gate_up;
    std::unique_ptr<Matrix> down;
  };

  void hand_back(float* out, int rows);

  Device& device_;
  const Model& model_;
  int most_rows_;
  std::unique_ptr<Device> cpu_;
  Buffer rows_;  // [most_rows][hidden] in host memory: a block's input, and then its output
  Buffer inner_;
  std::map<int, Block> blocks_;  // by layer
};

}  // namespace tidepool
