// What comes before and after a matrix product: norm and rounding of the inputs, gate and residual of the outputs.
#include <bit>
#include <cmath>

#include "device/cpu/isa/tile.h"

namespace tidepool::cpu::TIDEPOOL_ISA {
namespace {

// The compiler vectorises these loops, provided that it does not unroll them first.
void quantise(const FloatGroup& group, QuantisedGroup& out) {
  // Compared as integers, a NaN is the largest, and so reaches the outputs through the scale.
  int32_t largest_bits = 0;
#pragma GCC unroll 1
  for (const float value : group.values) {
    const int32_t bits = std::bit_cast<int32_t>(value) & 0x7fffffff;
    largest_bits = bits > largest_bits ? bits : largest_bits;
  }
  const auto largest = std::bit_cast<float>(largest_bits);
  const float inverse = largest > 1e-30F ? 127 / largest : 0;
  constexpr float kRounder = 0x1.8p23F;  // adding it leaves the nearest integer in the lowest bits
#pragma GCC unroll 1
  for (int i = 0; i < kGroupColumns; ++i)
    out.codes[i] = static_cast<int8_t>(std::bit_cast<int32_t>(group.values[i] * inverse + kRounder));
  int16_t sums[2] = {};
  for (int half = 0; half < 2; ++half) {
#pragma GCC unroll 1
    for (int i = 0; i < kGroupColumns / 2; ++i)
      sums[half] = static_cast<int16_t>(sums[half] + out.codes[half * kGroupColumns / 2 + i]);
  }
  out.scale = largest / 127;
  out.sum = out.scale * static_cast<float>(sums[0] + sums[1]);
  for (int half = 0; half < 2; ++half) out.half_sums[half] = out.scale * static_cast<float>(sums[half]);
}

}  // namespace

void prepare_row(const float* in, const float* norm, float epsilon, const Tile& tile, int row) {
  const int columns = tile.groups * kGroupColumns;
  const float scale =
      norm == nullptr ? 1 : 1 / std::sqrt(sum_of_squares(in, columns) / static_cast<float>(columns) + epsilon);
  for (int group = 0; group < tile.groups; ++group) {
    alignas(64) FloatGroup normed;
    FloatGroup& to = tile.floats != nullptr ? float_group(tile, group, row) : normed;
    for (int i = 0; i < kGroupColumns; i += kLanes) {
      const int column = group * kGroupColumns + i;
      store(to.values + i, norm == nullptr ? load(in + column) : load(in + column) * scale * load(norm + column));
    }
    if (tile.quantised != nullptr) quantise(to, quantised_group(tile, group, row));
  }
}

void store_sums(const PanelSums& sums, const PanelSums* gate, const PanelOutput& output) {
  for (int row = 0; row < output.rows; ++row) {
    for (int first = 0; first < output.columns; first += kLanes) {
      Floats values = load(&sums.rows[row][first]);
      if (gate != nullptr) {
        const Floats x = load(&gate->rows[row][first]);
        values *= x / (1.0F + exp(-sigmoid_argument(output.activation, x)));
      }
      float* out = output.out + row * output.stride + first;
      if (first + kLanes <= output.columns) {
        store(out, output.accumulate ? load(out) + values : values);
        continue;
      }
      for (int i = 0; first + i < output.columns; ++i) out[i] = output.accumulate ? out[i] + values[i] : values[i];
    }
  }
}

}  // namespace tidepool::cpu::TIDEPOOL_ISA
