#include "model/cpu_blocks.h"

#include <algorithm>

#include "base/assert.h"
#include "base/thread_pool.h"
#include "device/backend.h"

namespace tidepool {
namespace {

// One core multiplies a row in about the time that all of them need to read the weights.
int rows_at_memory_speed(int threads) {
  constexpr int kMostRows = 16;
  return std::min(ThreadPool::resolve_size(threads), kMostRows);
}

const float* on_host(const Constants<float>& constants) {
  return constants.present() ? constants.values.data() : nullptr;
}

}  // namespace

bool CpuBlocks::can_hold(const Layer& layer) {
  return layer.gate_up.source.gated && !layer.mixture && !layer.parallel && !layer.ffn_norm_bias.present();
}

size_t CpuBlocks::bytes(const Model& model, std::span<const int> layers) {
  const Backend& cpu = DeviceOptions().backend();
  size_t total = 0;
  for (const int layer : layers)
    total += cpu.matrix_bytes(model.layers[layer].gate_up.source) + cpu.matrix_bytes(model.layers[layer].down.source);
  return total;
}

CpuBlocks::CpuBlocks(Device& device, const Model& model, std::span<const int> layers, int threads)
    : device_(device),
      model_(model),
      most_rows_(rows_at_memory_speed(threads)),
      cpu_(open_device({.threads = threads})),
      rows_(device.allocate_host(sizeof(float) * most_rows_ * model.hidden)) {
  OpLimits limits{.rows = most_rows_};
  int widest = 0;
  for (const int index : layers) {
    const MatrixSource& gate_up = model.layers[index].gate_up.source;
    const MatrixSource& down = model.layers[index].down.source;
    blocks_[index] = {.gate_up = cpu_->load_matrix(gate_up), .down = cpu_->load_matrix(down)};
    limits.matrices.insert(limits.matrices.end(), {gate_up, down});
    widest = std::max(widest, gate_up.outputs());
  }
  cpu_->reserve(limits);
  inner_ = cpu_->allocate(sizeof(float) * most_rows_ * widest);
}

void CpuBlocks::feed_forward(int layer, const MatmulArgs& gated, const MatmulArgs& down) {
  TIDEPOOL_ASSERT(takes(layer, gated.rows) && (!down.accumulate || down.out == gated.in));
  const Layer& weights = model_.layers[layer];
  const Block& block = blocks_.at(layer);
  device_.copy(rows_.data(), gated.in, sizeof(float) * gated.rows * model_.hidden);
  device_.synchronize();
  cpu_->feed_forward({.matrix = block.gate_up.get(),
                      .in = rows_.data<float>(),
                      .rows = gated.rows,
                      .norm = on_host(weights.ffn_norm),
                      .epsilon = gated.epsilon,
                      .bias = on_host(weights.gate_up.bias),
                      .out = inner_.data<float>()},
                     {.matrix = block.down.get(),
                      .in = inner_.data<float>(),
                      .rows = down.rows,
                      .bias = on_host(weights.down.bias),
                      .accumulate = down.accumulate,
                      .out = rows_.data<float>()});
  hand_back(down.out, down.rows);
}

// By a kernel where one can reach them, since a copy would queue behind the layers that are on their way.
void CpuBlocks::hand_back(float* out, int rows) {
  const int width = model_.hidden;
  if (rows_.location() == Location::pageable) return device_.copy(out, rows_.data(), sizeof(float) * rows * width);
  device_.resize_rows({.in = rows_.data<float>(), .rows = rows, .in_width = width, .out_width = width, .out = out});
}

}  // namespace tidepool
