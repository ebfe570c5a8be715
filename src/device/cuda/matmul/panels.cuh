#pragma once

#include "device/cuda/matmul/weight_layout.cuh"

// The operands of a product with many rows, in the order in which shared memory holds them, so that every copy is one
// contiguous run. An entry is 16 bytes of a row, in int8 or f16. A panel is four entries of each row of a block.
namespace tidepool::cuda {

inline constexpr int kPanelEntries = 4;

// Of a row within its panel. This is the tensor cores' 64-byte swizzle: one entry of eight rows covers all banks.
constexpr int place_in_panel(int row, int entry) { return row * kPanelEntries + (entry ^ (row / 2 % kPanelEntries)); }

// Where a piece of a lane's group lies among the entries of a slice. A quad then writes whole sectors.
constexpr int entry_in_slice(int group, int piece) { return piece * kQuadLanes + group; }

template <int kBlockRows>
struct Panels {
  static constexpr int kRows = kBlockRows;
  static constexpr int kPanelSize = kRows * kPanelEntries;

  constexpr size_t size(int rows) const { return static_cast<size_t>(ceil_div(rows, kRows)) * depth * kPanelSize; }
  __device__ uint4* block(unsigned index) const { return entries + static_cast<size_t>(index) * depth * kPanelSize; }
  __device__ uint4& at(unsigned row, unsigned entry) const {
    return block(row / kRows)[entry / kPanelEntries * kPanelSize + place_in_panel(row % kRows, entry % kPanelEntries)];
  }

  uint4* entries;  // [blocks][depth][kPanelSize]. Rows past the last hold anything.
  int depth;
};

using InputPanels = Panels<128>;
using WeightPanels = Panels<256>;

// The weights of one tile of outputs take that tile's rows, or if gated those and the next 16. Their order gives each
// lane the sums of four neighbouring outputs.
constexpr int slab_row(int output, bool gated, int part) {
  const int tile = output / kTileRows;
  return (gated ? 2 * tile + part : tile) * kTileRows + output % 4 / 2 * 8 + output % kTileRows / 4 * 2 + output % 2;
}

// An output is its sum, times the scales of both rows, plus the bias.
struct alignas(8) OutputTerms {
  float scale;
  float bias;
};

// The weights of `count` outputs from `first` on, expanded.
struct Slab {
  WeightPanels weights;
  OutputTerms* terms;  // for each of their rows
  int first;
  int count;
};

struct RoundedRows {
  InputPanels values;
  float* scales;  // [rows]
};

}  // namespace tidepool::cuda
