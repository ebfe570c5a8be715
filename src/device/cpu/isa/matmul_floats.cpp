// Panels of F32 times f32 inputs. Each output is one chain of multiply-adds over the columns, in order.
#include "device/cpu/isa/tile.h"

namespace tidepool::cpu::TIDEPOOL_ISA {
namespace {

template <int kRows>
void multiply_band(const Panel& panel, int first_output, const FloatGroup* inputs, int groups,
                   float (*out)[kPanelRows]) {
  constexpr int kVectors = band_vectors(kRows, kPanelRows);
  constexpr size_t kColumnBytes = sizeof(float) * kStrandRows;
  const std::byte* columns = panel.strand_of(first_output) + sizeof(float) * (first_output % kStrandRows);
  Floats sums[kRows][kVectors] = {};
  for (int group = 0; group < groups; ++group, inputs += kRows) {
#pragma GCC unroll 2
    for (int column = 0; column < kGroupColumns; ++column, columns += kColumnBytes) {
      Floats weights[kVectors];
#pragma GCC unroll 8
      for (int output = 0; output < kVectors * kLanes; output += kLanes) {
        const std::byte* strand = columns + output / kStrandRows * panel.strand_stride;
        if (output % kStrandRows == 0) prefetch_ahead(strand, kColumnBytes);
        weights[output / kLanes] = load(strand + sizeof(float) * (output % kStrandRows));
      }
#pragma GCC unroll 6
      for (int row = 0; row < kRows; ++row) {
        const Floats input = broadcast(inputs[row].values[column]);
#pragma GCC unroll 8
        for (int v = 0; v < kVectors; ++v) sums[row][v] = fma(weights[v], input, sums[row][v]);
      }
    }
  }
#pragma GCC unroll 6
  for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) store(&out[row][first_output + v * kLanes], sums[row][v]);
  }
}

}  // namespace

void multiply_floats(const Panel& panel, const Tile& tile, PanelSums& sums) {
  for_each_band(tile, [&]<int kRows>(int row, int output) {
    multiply_band<kRows>(panel, output, &band_group(tile, tile.floats, 0, row), tile.groups, &sums.rows[row]);
  });
}

}  // namespace tidepool::cpu::TIDEPOOL_ISA
