// Panels of F32, F16 or BF16 times f32 inputs. Each output is one chain of multiply-adds over the columns, in order.
#include "device/cpu/isa/tile.h"

namespace tidepool::cpu::TIDEPOOL_ISA {
namespace {

using enum TensorType;

template <TensorType kType>
Floats weights_at(const std::byte* block, int column, int first_row) {
  constexpr BlockLayout kLayout = block_layout(kType);
  if constexpr (kType == f32) {
    return load(block + kLayout.word_offset(column, first_row));
  } else if constexpr (kType == f16) {
    return load_f16(block + kLayout.half_offset(column, first_row));
  } else {
    const Ints pair = load<Ints>(block + kLayout.word_offset(column / 2, first_row));
    return Floats(column % 2 == 0 ? pair << 16 : pair & ~0xffff);
  }
}

template <TensorType kType, int kRows>
void multiply_band(const std::byte* block, const FloatGroup* inputs, int groups, float (*out)[kPanelRows]) {
  constexpr size_t kBlockBytes = block_layout(kType).bytes();
  constexpr size_t kPairBytes = 2 * kBlockBytes / kGroupColumns;
  Floats sums[kRows][kPanelVectors] = {};
  for (int group = 0; group < groups; ++group, inputs += kRows) {
#pragma GCC unroll 1
    for (int pair = 0; pair < kGroupColumns; pair += 2, block += kPairBytes) {
      prefetch_ahead(block, kPairBytes);
#pragma GCC unroll 2
      for (int column = 0; column < 2; ++column) {
        Floats weights[kPanelVectors];
        for (int v = 0; v < kPanelVectors; ++v) weights[v] = weights_at<kType>(block, column, v * kLanes);
#pragma GCC unroll 12
        for (int row = 0; row < kRows; ++row) {
          const Floats input = broadcast(inputs[row].values[pair + column]);
          for (int v = 0; v < kPanelVectors; ++v) sums[row][v] = fma(weights[v], input, sums[row][v]);
        }
      }
    }
  }
#pragma GCC unroll 12
  for (int row = 0; row < kRows; ++row) {
    for (size_t v = 0; v < kPanelVectors; ++v) store(&out[row][v * kLanes], sums[row][v]);
  }
}

// Takes whole bands of kRows, and leaves the rest to the instance of that size.
template <TensorType kType, int kRows = kBandRows>
void multiply(const std::byte* panel, const Tile& tile, PanelSums& sums, int row = 0) {
  for (; row + kRows <= tile.rows; row += kRows)
    multiply_band<kType, kRows>(panel, &float_group(tile, 0, row), tile.groups, &sums.rows[row]);
  if constexpr (kRows > 1) multiply<kType, kRows - 1>(panel, tile, sums, row);
}

}  // namespace

void multiply_floats(TensorType type, const std::byte* panel, const Tile& tile, PanelSums& sums) {
  (type == f32 ? multiply<f32> : type == f16 ? multiply<f16> : multiply<bf16>)(panel, tile, sums, 0);
}

}  // namespace tidepool::cpu::TIDEPOOL_ISA
