// What comes before and after a matrix product: norm and rounding of the inputs, gate and residual of the outputs.
#include <algorithm>
#include <cmath>
#include <functional>

#include "device/cpu/isa/tile.h"

namespace tidepool::cpu::TIDEPOOL_ISA {
namespace {

constexpr int kHalfColumns = kGroupColumns / 2;

// Up to kLanes groups of one row, a lane for each.
void quantise(const FloatGroup (&groups)[kLanes], int count, QuantisedGroup* out, size_t stride) {
  // Compared as integers, a NaN is the largest, and so reaches the outputs through the scale.
  Ints magnitudes[kLanes] = {};
  for (int group = 0; group < count; ++group) {
    for (int i = 0; i < kGroupColumns; i += kLanes)
      magnitudes[group] = max(magnitudes[group], Ints(abs(load(groups[group].values + i))));
  }
  const auto largest = Floats(reduce_each(magnitudes, [](Ints a, Ints b) { return max(a, b); }));
  const Floats inverses = largest > 1e-30F ? 127 / largest : Floats{};

  constexpr float kRounder = 0x1.8p23F;  // adding it leaves the nearest integer in the lowest bits
  Ints halves[2][kLanes] = {};
  for (int group = 0; group < count; ++group) {
    int32_t codes[kGroupColumns];
    for (int i = 0; i < kGroupColumns; i += kLanes) {
      const Ints rounded = Ints(load(groups[group].values + i) * inverses[group] + kRounder) << 24 >> 24;
      halves[i / kHalfColumns][group] += rounded;
      store(codes + i, rounded);
    }
#pragma GCC unroll 1  // or the compiler would not vectorise it
    for (int i = 0; i < kGroupColumns; ++i) out[group * stride].codes[i] = static_cast<int8_t>(codes[i]);
  }
  const Ints sums[] = {reduce_each(halves[0], std::plus()), reduce_each(halves[1], std::plus())};
  const Floats scales = largest / 127;
  for (int group = 0; group < count; ++group, out += stride) {
    out->scale = scales[group];
    out->sum = sums[0][group] + sums[1][group];
    for (int half = 0; half < 2; ++half) out->half_sums[half] = sums[half][group];
  }
}

}  // namespace

void prepare_row(const float* in, const float* norm, float epsilon, const Tile& tile, int row) {
  const int columns = tile.groups * kGroupColumns;
  const float scale =
      norm == nullptr ? 1 : 1 / std::sqrt(sum_of_squares(in, columns) / static_cast<float>(columns) + epsilon);
  for (int first = 0; first < tile.groups; first += kLanes) {
    const int count = std::min(kLanes, tile.groups - first);
    alignas(64) FloatGroup normed[kLanes];
    for (int group = 0; group < count; ++group) {
      for (int i = 0; i < kGroupColumns; i += kLanes) {
        const int column = (first + group) * kGroupColumns + i;
        store(normed[group].values + i,
              norm == nullptr ? load(in + column) : load(in + column) * scale * load(norm + column));
      }
      if (tile.floats != nullptr) float_group(tile, first + group, row) = normed[group];
    }
    if (tile.quantised != nullptr) quantise(normed, count, &quantised_group(tile, first, row), tile.rows);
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

void add_scaled(const float* values, float weight, size_t count, float* sums) {
  for (size_t i = 0; i < count; i += kLanes) store(sums + i, load(sums + i) + weight * load(values + i));
}

}  // namespace tidepool::cpu::TIDEPOOL_ISA
