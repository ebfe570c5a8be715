// What comes before and after a matrix product: norm and rounding of the inputs, gate and residual of the outputs.
#include <algorithm>
#include <cmath>
#include <functional>

#include "device/cpu/isa/tile.h"

namespace tidepool::cpu::TIDEPOOL_ISA {
namespace {

// These take some groups of one row, with a lane for each. The lanes past `count` repeat the last.

// Compared as integers, a NaN is the largest, and so reaches the outputs through the scale.
Floats largest_of_each(const FloatGroup* groups, int count) {
  Ints magnitudes[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) {
    const float* values = groups[std::min(lane, count - 1)].values;
    Ints magnitude{};
    for (int i = 0; i < kGroupColumns; i += kLanes) magnitude = max(magnitude, Ints(abs(load(values + i))));
    magnitudes[lane] = magnitude;
  }
  return Floats(reduce_each(magnitudes, [](Ints a, Ints b) { return max(a, b); }));
}

void round_to_shorts(const FloatGroup* groups, int count, ShortGroup* out, size_t stride) {
  const Floats largest = largest_of_each(groups, count);
  const Floats inverses = largest > 1e-30F ? 1 / largest : Floats{};
  Floats squares[kLanes] = {};
  for (int group = 0; group < count; ++group) {
    for (int i = 0; i < kGroupColumns; i += kLanes) {
      const Floats share = load(groups[group].values + i) * inverses[group];
      squares[group] += share * share;
    }
  }
  const Floats sums = max(reduce_each(squares, std::plus()), broadcast(1.0F));
  for (int group = 0; group < count; ++group, out += stride) {
    const float largest_code = kMostInputNorm / std::sqrt(sums[group]);
    out->scale = largest[group] / largest_code;
    for (int i = 0; i < kGroupColumns; i += kLanes) {
      using Shorts = int16_t __attribute__((vector_size(kLanes * 2)));
      const Ints codes = nearest(load(groups[group].values + i) * (inverses[group] * largest_code));
      store(out->codes + i, __builtin_convertvector(codes, Shorts));
    }
  }
}

void quantise(const FloatGroup* groups, int count, QuantisedGroup* out, size_t stride) {
  const Floats largest = largest_of_each(groups, count);
  const Floats inverses = largest > 1e-30F ? 127 / largest : Floats{};

  constexpr float kRounder = 0x1.8p23F;  // adding it leaves the nearest integer in the lowest bits
  Ints sums[kLanes];                     // of the first half, and in the upper 16 bits of the second
  for (int lane = 0; lane < kLanes; ++lane) {
    const int group = std::min(lane, count - 1);
    int32_t codes[kGroupColumns];
    Ints sum{};
    for (int i = 0; i < kGroupColumns; i += kLanes) {
      const Ints rounded = Ints(load(groups[group].values + i) * inverses[lane] + kRounder) << 24 >> 24;
      sum += rounded << (i < kGroupColumns / 2 ? 0 : 16);
      store(codes + i, rounded);
    }
    sums[lane] = sum;
#pragma GCC unroll 1  // or the compiler would not vectorise it
    for (int i = 0; i < kGroupColumns; ++i) out[group * stride].codes[i] = static_cast<int8_t>(codes[i]);
  }
  const Ints both = reduce_each(sums, std::plus());
  const Ints first = both << 16 >> 16;
  const Ints second = (both - first) >> 16;
  const Floats scales = largest / 127;
  for (int group = 0; group < count; ++group, out += stride) {
    out->scale = scales[group];
    out->sum = first[group] + second[group];
    out->half_sums[0] = first[group];
    out->half_sums[1] = second[group];
  }
}

template <bool kGated, bool kAccumulate>
void store_rows(const PanelSums& sums, const PanelSums* gate, PanelOutput output) {
  constexpr int kRowsAhead = 6;
  const int whole = output.columns / kLanes * kLanes;
  for (int row = 0; row < output.rows; ++row, output.out += output.stride) {
    if (row + kRowsAhead < output.rows) prefetch(output.out + kRowsAhead * output.stride, sizeof sums.rows[0]);
    const auto results = [&](int first) {
      if (!kGated) return load(&sums.rows[row][first]);
      const Floats x = load(&gate->rows[row][first]);
      return load(&sums.rows[row][first]) * (x / (1.0F + exp(-sigmoid_argument(output.activation, x))));
    };
    for (int i = 0; i < whole; i += kLanes)
      store(output.out + i, kAccumulate ? load(output.out + i) + results(i) : results(i));
    if (whole == output.columns) continue;
    const Floats rest = results(whole);
    for (int i = whole; i < output.columns; ++i)
      output.out[i] = kAccumulate ? output.out[i] + rest[i - whole] : rest[i - whole];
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
      if (tile.floats != nullptr) band_group(tile, tile.floats, first + group, row) = normed[group];
    }
    if (tile.shorts != nullptr) {
      round_to_shorts(normed, count, &band_group(tile, tile.shorts, first, row),
                      band_rows(tile, row - row % kBandRows));
    }
    if (tile.quantised != nullptr) quantise(normed, count, &quantised_group(tile, first, row), tile.rows);
  }
}

void store_sums(const PanelSums& sums, const PanelSums* gate, const PanelOutput& output) {
  constexpr decltype(&store_rows<false, false>) kKinds[2][2] = {{store_rows<false, false>, store_rows<false, true>},
                                                                {store_rows<true, false>, store_rows<true, true>}};
  kKinds[gate != nullptr ? 1 : 0][output.accumulate ? 1 : 0](sums, gate, output);
}

void add_scaled(const float* values, float weight, size_t count, float* sums) {
  for (size_t i = 0; i < count; i += kLanes) store(sums + i, load(sums + i) + weight * load(values + i));
}

}  // namespace tidepool::cpu::TIDEPOOL_ISA
