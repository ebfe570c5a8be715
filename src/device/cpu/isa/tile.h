#pragma once

#include "device/cpu/dense_kernels.h"
#include "device/cpu/isa/simd.h"

// The order of a tile's groups, which is the order in which the products read them.
namespace tidepool::cpu::TIDEPOOL_ISA {

inline int band_rows(const Tile& tile, int first_row) {
  return tile.rows - first_row < kBandRows ? tile.rows - first_row : kBandRows;
}

// [band][group][row of the band]
inline FloatGroup& float_group(const Tile& tile, int group, int row) {
  const int first_row = row - row % kBandRows;
  return tile.floats[first_row * tile.groups + group * band_rows(tile, first_row) + row % kBandRows];
}

// [group][row]
inline QuantisedGroup& quantised_group(const Tile& tile, int group, int row) {
  return tile.quantised[group * tile.rows + row];
}

}  // namespace tidepool::cpu::TIDEPOOL_ISA
