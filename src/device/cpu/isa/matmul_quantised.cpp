// Panels of quantised weights times int8 inputs. A group of weights is unpacked into registers once and meets every
// row of the tile there, so one row and many take the same steps in the same order.
#include "base/assert.h"
#include "device/cpu/isa/byte_dot.h"
#include "device/cpu/isa/tile.h"

namespace tidepool::cpu::TIDEPOOL_ISA {
namespace {

using enum TensorType;

constexpr int kGroupWords = kGroupColumns / 4;

// kGroupColumns weights of kLanes rows: scale * code + offset, with kScales of each.
template <int kBits, int kScales = 1>
struct Weights {
  Ints codes[kGroupWords];
  Floats scales[kScales];
  Floats offsets[kScales];

  Floats add_product(const QuantisedGroup& inputs, Floats sum) const {
    constexpr size_t kWords = kGroupWords / kScales;
    for (size_t i = 0; i < kScales; ++i) {
      const Ints dot = byte_dot<kBits, kWords>(codes + i * kWords, inputs.codes + 4 * i * kWords);
      if (kBits < 8 || !kSignedBytes)
        sum = fma(offsets[i], broadcast(kScales == 1 ? inputs.sum : inputs.half_sums[i]), sum);
      sum = fma(to_floats(dot), scales[i] * inputs.scale, sum);
    }
    return sum;
  }
};

// One block of kLanes rows, and how each type's groups come out of it. format/tensor.cpp defines the fields.
template <TensorType kType>
struct Block {
  static constexpr BlockLayout kLayout = block_layout(kType);

  const std::byte* data;
  int first_row;

  Floats half(int index) const { return load_f16(data + kLayout.half_offset(index, first_row)); }
  Ints word(int index) const { return load<Ints>(data + kLayout.word_offset(index, first_row)); }

  // From each byte of a word, `count` bits that start at bit `from`, moved to bit `to`.
  Ints bits(int index, int from, int count, int to = 0) const {
    const Ints moved = from >= to ? word(index) >> (from - to) : word(index) << (to - from);
    return moved & (((1 << count) - 1) << to) * 0x01010101;
  }

  auto unpack(int /*group*/) const requires(kType == q8_0) {
    Weights<8> weights{.scales = {half(0)}, .offsets = {half(0) * -128.0F}};
    for (int i = 0; i < kGroupWords; ++i) weights.codes[i] = kSignedBytes ? word(i) : word(i) ^ ~0x7f7f7f7f;
    return weights;
  }

  auto unpack(int /*group*/) const requires(kType == q4_0 || kType == q4_1 || kType == q5_0 || kType == q5_1) {
    constexpr int kBits = kLayout.words;
    constexpr float kMiddle = 1 << (kBits - 1);
    Weights<kBits> weights{.scales = {half(0)}, .offsets = {kLayout.halves == 2 ? half(1) : half(0) * -kMiddle}};
    for (int i = 0; i < kGroupWords; ++i) {
      weights.codes[i] = bits(kBits - 4 + i % 4, i / 4 * 4, 4);
      if (kBits == 5) weights.codes[i] |= bits(0, i, 1, 4);
    }
    return weights;
  }

  auto unpack(int group) const requires(kType == q4_k || kType == q5_k) {
    constexpr int kBits = kType == q4_k ? 4 : 5;
    constexpr int kNibbles = kLayout.words - 32;
    // Field 0 is the scales and field 1 the minima.
    const auto six_bits = [&](int field) {
      const Ints four = group < 4 ? bits(field, 0, 6) : bits(2, 4 * field, 4) | bits(field, 6, 2, 4);
      return to_floats(four >> (group % 4 * 8) & 255);
    };
    Weights<kBits> weights{.scales = {half(0) * six_bits(0)}, .offsets = {-half(1) * six_bits(1)}};
    for (int i = 0; i < kGroupWords; ++i) {
      weights.codes[i] = bits(kNibbles + group / 2 * kGroupWords + i, group % 2 * 4, 4);
      if (kBits == 5) weights.codes[i] |= bits(3 + i, group, 1, 4);
    }
    return weights;
  }

  auto unpack(int group) const requires(kType == q6_k) {
    Weights<6, 2> weights;
    for (int i = 0; i < 2; ++i) {
      weights.scales[i] = half(0) * to_floats(word(48 + group / 2) << (24 - group % 2 * 16 - i * 8) >> 24);
      weights.offsets[i] = weights.scales[i] * -32.0F;
    }
    for (int i = 0; i < kGroupWords; ++i) {
      weights.codes[i] = bits(group / 4 * 16 + group % 2 * kGroupWords + i, group / 2 % 2 * 4, 4) |
                         bits(32 + group / 4 * kGroupWords + i, group % 4 * 2, 2, 4);
    }
    return weights;
  }
};

// With kOneRow the sums stay in registers.
template <TensorType kType, bool kOneRow>
[[gnu::flatten]] void multiply_rows(const std::byte* block, const Tile& tile, PanelSums& out) {
  constexpr BlockLayout kLayout = block_layout(kType);
  constexpr int kGroups = kLayout.columns / kGroupColumns;
  const size_t rows = kOneRow ? 1 : tile.rows;
  Floats sums[kOneRow ? 1 : kTileRows][kPanelVectors];
  for (size_t row = 0; row < rows; ++row) {
    for (Floats& sum : sums[row]) sum = Floats{};
  }
  const QuantisedGroup* inputs = tile.quantised;
  for (const QuantisedGroup* end = inputs + rows * tile.groups; inputs < end; block += kLayout.bytes()) {
#pragma GCC unroll 8
    for (int group = 0; group < kGroups; ++group, inputs += rows) {
      prefetch_ahead(block + group * kLayout.bytes() / kGroups, kLayout.bytes() / kGroups);
      for (int v = 0; v < kPanelVectors; ++v) {
        const auto weights = Block<kType>{block, v * kLanes}.unpack(group);
        for (size_t row = 0; row < rows; ++row) sums[row][v] = weights.add_product(inputs[row], sums[row][v]);
      }
    }
  }
  for (size_t row = 0; row < rows; ++row) {
    for (size_t v = 0; v < kPanelVectors; ++v) store(&out.rows[row][v * kLanes], sums[row][v]);
  }
}

template <TensorType... kTypes>
void multiply(TensorType type, const std::byte* panel, const Tile& tile, PanelSums& sums) {
  void (*kernel)(const std::byte*, const Tile&, PanelSums&) = nullptr;
  ((kernel = type != kTypes   ? kernel
             : tile.rows == 1 ? multiply_rows<kTypes, true>
                              : multiply_rows<kTypes, false>),
   ...);
  TIDEPOOL_ASSERT(kernel != nullptr);
  kernel(panel, tile, sums);
}

}  // namespace

void multiply_quantised(TensorType type, const std::byte* panel, const Tile& tile, PanelSums& sums) {
  multiply<q8_0, q6_k, q5_k, q4_k, q5_0, q5_1, q4_0, q4_1>(type, panel, tile, sums);
}

}  // namespace tidepool::cpu::TIDEPOOL_ISA
