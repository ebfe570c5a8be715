// Panels of F16 or BF16, held as int16, times int16 inputs: twice the rate of f32, with errors of about 2^-14.
// A group's dot product cannot overflow, since it is at most the product of the two norms.
#include "device/cpu/isa/short_dot.h"
#include "device/cpu/isa/tile.h"

namespace tidepool::cpu::TIDEPOOL_ISA {
namespace {

constexpr int kGroupWords = kGroupColumns / 2;
constexpr size_t kWordBytes = sizeof(int32_t) * kStrandRows;  // of all rows of a strand

// The upper half of each word. Those that are not finite stay so.
Floats high_half(TensorType type, Ints words) {
  if (type == TensorType::bf16) return Floats(words & ~0xffff);
  return Floats(Ints(high_f16(words)) | (((words & 0x7c000000) == 0x7c000000) & 0x7f800000));
}

// Of kLanes rows, from `words` on. It is a power of two, so only their smallest weights lose bits.
Floats choose_scale(TensorType type, const std::byte* words, int groups) {
  constexpr float kLeast = 0x1p-100F;
  auto largest = Ints(broadcast(kLeast));  // as integers, so that a NaN reaches the outputs through the scale
  for (int word = 0; word < groups * kGroupWords; ++word) {
    const auto pair = load<Ints>(words + word * kWordBytes);
    largest = max(largest, max(Ints(abs(high_half(type, pair << 16))), Ints(abs(high_half(type, pair)))));
  }
  const Floats finest = Floats(largest & 0x7f800000) * 0x1p-14F;
  const Floats inverse = 1 / finest;
  Floats most_squares{};
  for (int group = 0; group < groups; ++group) {
    Floats squares{};
    for (int word = 0; word < kGroupWords; ++word, words += kWordBytes) {
      const Floats even = high_half(type, load<Ints>(words) << 16) * inverse;
      const Floats odd = high_half(type, load<Ints>(words)) * inverse;
      squares += fma(even, even, odd * odd);
    }
    most_squares = max(most_squares, squares);
  }
  constexpr float kMost = kMostWeightNorm * kMostWeightNorm;  // a norm is under sqrt(32) times the largest code
  return most_squares > 4 * kMost ? 4 * finest : most_squares > kMost ? 2 * finest : finest;
}

template <int kRows>
void multiply_band(const Panel& panel, int first_output, const ShortGroup* inputs, int groups,
                   float (*out)[kPanelRows]) {
  constexpr int kVectors = band_vectors(kRows, kPanelRows);
  const std::byte* words = panel.strand_of(first_output) + sizeof(int32_t) * (first_output % kStrandRows);
  const size_t stride = panel.strand_stride;
  const auto own = [&](int v) {
    return words + v * kLanes / kStrandRows * stride + sizeof(int32_t) * (v * kLanes % kStrandRows);
  };
  Floats sums[kRows][kVectors] = {};
  for (int group = 0; group < groups; ++group, inputs += kRows) {
    PairSums dots[kRows][kVectors] = {};
#pragma GCC unroll 1
    for (int word = 0; word < kGroupWords; ++word, words += kWordBytes) {
      Ints weights[kVectors];
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
        if (v * kLanes % kStrandRows == 0) prefetch_ahead(own(v), kWordBytes);
        weights[v] = load<Ints>(own(v));
      }
#pragma GCC unroll 6
      for (int row = 0; row < kRows; ++row) {
        const Ints pair = broadcast(load<int32_t>(inputs[row].codes + 2 * word));
#pragma GCC unroll 8
        for (int v = 0; v < kVectors; ++v) dots[row][v].add(weights[v], pair);
      }
    }
#pragma GCC unroll 6
    for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v)
        sums[row][v] = fma(to_floats(dots[row][v].total()), broadcast(inputs[row].scale), sums[row][v]);
    }
  }
#pragma GCC unroll 6
  for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) store(&out[row][first_output + v * kLanes], sums[row][v] * load(own(v)));
  }
}

}  // namespace

void fix_points(const Panel& panel, int groups) {
  for (int row = 0; row < kPanelRows; row += kLanes) {
    std::byte* words = panel.strand_of(row) + sizeof(int32_t) * (row % kStrandRows);
    const Floats scale = choose_scale(panel.type, words, groups);
    const auto code = [type = panel.type, inverse = 1 / scale](Ints pair) {
      return nearest(high_half(type, pair) * inverse);
    };
    for (int word = 0; word < groups * kGroupWords; ++word, words += kWordBytes)
      store(words, (code(load<Ints>(words) << 16) & 0xffff) | code(load<Ints>(words)) << 16);
    store(words, scale);
  }
}

void multiply_shorts(const Panel& panel, const Tile& tile, PanelSums& sums) {
  for_each_band(tile, [&]<int kRows>(int row, int output) {
    multiply_band<kRows>(panel, output, &band_group(tile, tile.shorts, 0, row), tile.groups, &sums.rows[row]);
  });
}

}  // namespace tidepool::cpu::TIDEPOOL_ISA
