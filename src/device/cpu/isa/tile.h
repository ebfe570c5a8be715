#pragma once

#include "device/cpu/dense_kernels.h"
#include "device/cpu/isa/simd.h"

// The order of a tile's groups, which is the order in which the products read them.
namespace tidepool::cpu::TIDEPOOL_ISA {

inline int band_rows(const Tile& tile, int first_row) {
  return tile.rows - first_row < kBandRows ? tile.rows - first_row : kBandRows;
}

// [band][group][row of the band]
template <typename Group>
Group& band_group(const Tile& tile, Group* groups, int group, int row) {
  const int first_row = row - row % kBandRows;
  return groups[first_row * tile.groups + group * band_rows(tile, first_row) + row % kBandRows];
}

// Calls visit<rows of the band>(first row, first output) for as many outputs at a time as band_vectors() says.
template <int kRows = kBandRows>
void for_each_band(const Tile& tile, const auto& visit, int first_row = 0) {
  const int end = tile.rows - (tile.rows - first_row) % kRows;
  for (int output = 0; output < kPanelRows; output += band_vectors(kRows, kPanelRows) * kLanes) {
    for (int row = first_row; row < end; row += kRows) visit.template operator()<kRows>(row, output);
  }
  if constexpr (kRows > 1) for_each_band<kRows - 1>(tile, visit, end);
}

// [group][row]
inline QuantisedGroup& quantised_group(const Tile& tile, int group, int row) {
  return tile.quantised[group * tile.rows + row];
}

}  // namespace tidepool::cpu::TIDEPOOL_ISA
