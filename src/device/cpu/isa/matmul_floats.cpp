// Panels of F32, F16 or BF16 times f32 inputs. Each output is one chain of multiply-adds over the columns, in order.
#include "device/cpu/isa/tile.h"

namespace tidepool::cpu::TIDEPOOL_ISA {
namespace {

using enum TensorType;

template <TensorType kType>
constexpr size_t weight_offset(int column, int row) {
  constexpr BlockLayout kLayout = block_layout(kType);
  return kType == f16 ? kLayout.half_offset(column, row) : kLayout.word_offset(kType == f32 ? column : column / 2, row);
}

// A word of BF16 holds two columns, either of which one instruction turns into a float.
template <TensorType kType>
Floats widen_weights(const std::byte* from, int column) {
  if (kType == bf16) return Floats(column % 2 == 0 ? load<Ints>(from) << 16 : load<Ints>(from) & ~0xffff);
  return kType == f16 ? load_f16(from) : load(from);
}

template <TensorType kType, int kRows>
void multiply_band(const Panel& panel, int first_output, const FloatGroup* inputs, int groups,
                   float (*out)[kPanelRows]) {
  constexpr int kVectors = band_vectors(kRows, kPanelRows);
  constexpr size_t kPairBytes = 2 * block_layout(kType).bytes() / kGroupColumns;
  const std::byte* pairs = panel.strand_of(first_output) + weight_offset<kType>(0, first_output % kStrandRows);
  const size_t stride = panel.strand_stride;
  Floats sums[kRows][kVectors] = {};
  for (int group = 0; group < groups; ++group, inputs += kRows) {
#pragma GCC unroll 1
    for (int pair = 0; pair < kGroupColumns; pair += 2, pairs += kPairBytes) {
      for (int output = 0; output < kVectors * kLanes; output += kStrandRows)
        prefetch_ahead(pairs + output / kStrandRows * stride, kPairBytes);
#pragma GCC unroll 2
      for (int column = 0; column < 2; ++column) {
        Floats weights[kVectors];
#pragma GCC unroll 8
        for (int output = 0; output < kVectors * kLanes; output += kLanes) {
          const size_t offset = output / kStrandRows * stride + weight_offset<kType>(column, output % kStrandRows);
          weights[output / kLanes] = widen_weights<kType>(pairs + offset, column);
        }
#pragma GCC unroll 6
        for (int row = 0; row < kRows; ++row) {
          const Floats input = broadcast(inputs[row].values[pair + column]);
#pragma GCC unroll 8
          for (int v = 0; v < kVectors; ++v) sums[row][v] = fma(weights[v], input, sums[row][v]);
        }
      }
    }
  }
#pragma GCC unroll 6
  for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) store(&out[row][first_output + v * kLanes], sums[row][v]);
  }
}

// Takes whole bands of kRows from `first_row` on, and leaves the rest to the instance of that size.
template <TensorType kType, int kRows = kBandRows>
void multiply(const Panel& panel, const Tile& tile, PanelSums& sums, int first_row) {
  const int end = tile.rows - (tile.rows - first_row) % kRows;
  for (int output = 0; output < kPanelRows; output += band_vectors(kRows, kPanelRows) * kLanes) {
    for (int row = first_row; row < end; row += kRows)
      multiply_band<kType, kRows>(panel, output, &float_group(tile, 0, row), tile.groups, &sums.rows[row]);
  }
  if constexpr (kRows > 1) multiply<kType, kRows - 1>(panel, tile, sums, end);
}

}  // namespace

void multiply_floats(const Panel& panel, const Tile& tile, PanelSums& sums) {
  (panel.type == f32 ? multiply<f32> : panel.type == f16 ? multiply<f16> : multiply<bf16>)(panel, tile, sums, 0);
}

}  // namespace tidepool::cpu::TIDEPOOL_ISA
