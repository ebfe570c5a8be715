// Panels of quantised weights times int8 inputs. A group of weights is unpacked into registers once and meets every
// row of the tile there, so one row and many take the same steps in the same order.
#include "device/cpu/isa/byte_dot.h"
#include "device/cpu/isa/gather.h"
#include "device/cpu/isa/tile.h"
#include "format/lattice.h"

namespace tidepool::cpu::TIDEPOOL_ISA {
namespace {

using enum TensorType;

constexpr int kGroupWords = kGroupColumns / 4;

constexpr NibbleLevels raised(NibbleLevels levels, int by) {
  for (int8_t& level : levels) level = static_cast<int8_t>(level + by);
  return levels;
}

// As byte_dot takes them.
constexpr NibbleLevels kIq4Codes = raised(kIq4Levels, kSignedBytes ? 0 : 128);
constexpr int kFp4Middle = 12;
constexpr NibbleLevels kFp4Codes = raised(kFp4Levels, kFp4Middle);

// kGroupColumns weights of kLanes rows: scale * code + offset, with kScales of each.
template <int kBits, int kScales = 1>
struct Weights {
  Ints codes[kGroupWords];
  Floats scales[kScales];
  Floats offsets[kScales];

  struct Dots {
    Ints of[kScales];
  };

  Dots dots(const QuantisedGroup& inputs) const {
    constexpr size_t kWords = kGroupWords / kScales;
    Dots result;
    for (size_t i = 0; i < kScales; ++i)
      result.of[i] = byte_dot<kBits, kWords>(codes + i * kWords, inputs.codes + 4 * i * kWords);
    return result;
  }

  void add(const Dots& dots, const QuantisedGroup& inputs, float* sums) const {
    Floats sum = load(sums);
    for (size_t i = 0; i < kScales; ++i) {
      if (kBits < 8 || !kSignedBytes)
        sum = fma(offsets[i], broadcast(kScales == 1 ? inputs.sum : inputs.half_sums[i]), sum);
      sum = fma(to_floats(dots.of[i]), scales[i] * inputs.scale, sum);
    }
    store(sums, sum);
  }
};

// One block of kLanes rows, and how each type's groups come out of it. format/tensor.cpp defines the fields.
template <TensorType kType>
struct Block {
  static constexpr BlockLayout kLayout = block_layout(kType);

  const std::byte* data;
  int first_row;
  const int32_t* points;  // the codebook, if the type has one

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

  auto unpack(int group) const requires(kType == q3_k) {
    Weights<3, 2> weights;
    for (int i = 0; i < 2; ++i) {
      const int run = 2 * group + i;
      const Ints four = bits(24 + run % 8 / 4, run / 8 * 4, 4) | bits(26, run / 4 * 2, 2, 4);
      weights.scales[i] = half(0) * to_floats((four >> (run % 4 * 8) & 255) - 32);
      weights.offsets[i] = weights.scales[i] * -4.0F;
    }
    for (int i = 0; i < kGroupWords; ++i)
      weights.codes[i] = bits(8 + group / 4 * kGroupWords + i, group % 4 * 2, 2) | bits(i, group, 1, 2);
    return weights;
  }

  auto unpack(int group) const requires(kType == q2_k) {
    Weights<2, 2> weights;
    for (int i = 0; i < 2; ++i) {
      const Ints fields = word(group / 2) >> (group % 2 * 16 + i * 8);
      weights.scales[i] = half(0) * to_floats(fields & 15);
      weights.offsets[i] = -half(1) * to_floats(fields >> 4 & 15);
    }
    for (int i = 0; i < kGroupWords; ++i) weights.codes[i] = bits(4 + group / 4 * kGroupWords + i, group % 4 * 2, 2);
    return weights;
  }

  auto unpack(int group) const requires(kType == iq4_nl || kType == iq4_xs) {
    Floats scale = half(0);
    if constexpr (kType == iq4_xs) {
      const Ints high = load_u16(data + kLayout.half_offset(1, first_row)) >> 2 * group & 3;
      scale *= to_floats(((word(0) >> 4 * group & 15) | high << 4) - 32);
    }
    Weights<8> weights{.scales = {scale}, .offsets = {scale * -128.0F}};
    const int first = kType == iq4_xs ? 1 + 4 * group : 0;
    for (int i = 0; i < kGroupWords; ++i) weights.codes[i] = look_up(kIq4Codes, bits(first + i % 4, i / 4 * 4, 4));
    return weights;
  }

  // A byte is an f32's exponent. The smallest, which stands for 2^-127, gives zero.
  auto unpack(int /*group*/) const requires(kType == mxfp4) {
    const Floats scale = Floats((load_i8(data + kLayout.half_offset(0, first_row)) & 255) << 23) * 0.5F;
    Weights<5> weights{.scales = {scale}, .offsets = {scale * -float{kFp4Middle}}};
    for (int i = 0; i < kGroupWords; ++i) weights.codes[i] = look_up(kFp4Codes, bits(i % 4, i / 4 * 4, 4));
    return weights;
  }

  auto unpack(int group) const requires(is_lattice(kType)) {
    const auto block = lattice_block<kType>([this](int index) { return word(index); }, Gather{points});
    using Lattice = decltype(block);
    constexpr int kScales = kGroupColumns / Lattice::kScaleValues;
    const Floats factor = (kType == iq1_m ? high_f16(block.spread_factor() << 16) : half(0)) * Lattice::kUnit;
    Weights<Lattice::kBits, kScales> weights;
    for (int i = 0; i < kScales; ++i) {
      weights.scales[i] = factor * to_floats(block.scale(2 * group + i));
      weights.offsets[i] = weights.scales[i] * -float{Lattice::kMiddle};
    }
#pragma GCC unroll 4
    for (int i = 0; i < kGroupWords; i += 2) {
      const auto [low, high] = block.codes(4 * group + i / 2);
      weights.codes[i] = low;
      weights.codes[i + 1] = high;
    }
    return weights;
  }
};

// One group of kLanes outputs against that group of every row.
template <typename Weights>
void add_products(const Weights& weights, const QuantisedGroup* inputs, size_t rows, float* sums) {
  // Each row's dots are scaled while the next row's are under way, which keeps the multiplier busy.
  auto dots = weights.dots(*inputs);
  for (const QuantisedGroup* last = inputs + rows - 1; inputs != last; ++inputs, sums += kPanelRows) {
    const auto next = weights.dots(inputs[1]);
    weights.add(dots, *inputs, sums);
    dots = next;
  }
  weights.add(dots, *inputs, sums);
}

template <TensorType kType, bool kOneRow>
[[gnu::flatten]] void multiply_rows(const Panel& panel, const Tile& tile, PanelSums& sums) {
  constexpr BlockLayout kLayout = block_layout(kType);
  constexpr int kGroups = kLayout.columns / kGroupColumns;
  const size_t rows = kOneRow ? 1 : tile.rows;
  const size_t stride = panel.strand_stride;
  std::memset(sums.rows, 0, rows * sizeof sums.rows[0]);
  const QuantisedGroup* inputs = tile.quantised;
  const QuantisedGroup* end = inputs + rows * tile.groups;
  const int32_t* points = is_lattice(kType) ? codebook(kType) : nullptr;
  const auto add_group = [&](const std::byte* first_block, size_t group) {
#pragma GCC unroll 1
    for (int strand = 0; strand < kStrands; ++strand) {
      const std::byte* block = first_block + strand * stride;
      prefetch_ahead(block + group * kLayout.bytes() / kGroups, kLayout.bytes() / kGroups);
      for (int row = 0; row < kStrandRows; row += kLanes) {
        add_products(Block<kType>{block, row, points}.unpack(static_cast<int>(group % kGroups)), inputs, rows,
                     &sums.rows[0][strand * kStrandRows + row]);
      }
    }
    inputs += rows;
  };
  for (const std::byte* first_block = panel.data; inputs < end; first_block += kLayout.bytes()) {
    if constexpr (is_lattice(kType)) {
      // Their time goes to the codebook, so unrolling would only cost code.
#pragma GCC unroll 1
      for (int group = 0; group < kGroups; ++group) add_group(first_block, group);
    } else {
#pragma GCC unroll 8
      for (int group = 0; group < kGroups; ++group) add_group(first_block, group);
    }
  }
}

template <TensorType kType, TensorType... kOthers>
void multiply(const Panel& panel, const Tile& tile, PanelSums& sums) {
  if (panel.type == kType) {
    (tile.rows == 1 ? multiply_rows<kType, !is_lattice(kType)> : multiply_rows<kType, false>)(panel, tile, sums);
  } else if constexpr (sizeof...(kOthers) > 0) {
    multiply<kOthers...>(panel, tile, sums);
  }
}

}  // namespace

void multiply_quantised(const Panel& panel, const Tile& tile, PanelSums& sums) {
  multiply<q8_0, q6_k, q5_k, q4_k, q5_0, q5_1, q4_0, q4_1, q3_k, q2_k, iq4_nl, iq4_xs, mxfp4, iq3_s, iq3_xxs, iq2_s,
           iq2_xs, iq2_xxs, iq1_m, iq1_s>(panel, tile, sums);
}

}  // namespace tidepool::cpu::TIDEPOOL_ISA
