#pragma once

#include <type_traits>

#include "device/cpu/dense_kernels.h"
#include "device/cpu/isa/byte_dot.h"
#include "device/cpu/isa/gather.h"
#include "device/cpu/matmul/lattice_panel.h"
#include "format/lattice_grids.h"

// How each quantised type comes out of a panel, a group at a time.
namespace tidepool::cpu::TIDEPOOL_ISA {

inline constexpr int kGroupWords = kGroupColumns / 4;

constexpr NibbleLevels raised(NibbleLevels levels, int by) {
  for (int8_t& level : levels) level = static_cast<int8_t>(level + by);
  return levels;
}

// As byte_dot takes them.
inline constexpr int kByteMiddle = kSignedBytes ? 0 : 128;
inline constexpr NibbleLevels kIq4Codes = raised(kIq4Levels, kByteMiddle);
inline constexpr int kFp4Middle = 12;
inline constexpr NibbleLevels kFp4Codes = raised(kFp4Levels, kFp4Middle);

// By the nibbles of lattice_panel.h. In the IQ1 types the sign shifts a level down.
template <TensorType kType, typename Lattice>
inline constexpr NibbleLevels kLatticeCodes = [] {
  NibbleLevels codes{};
  for (int i = 0; i < 16; ++i) {
    const int level = lattice::grid_of(kType).levels[i % 8];
    codes[i] =
        static_cast<int8_t>(Lattice::kTernary ? level + (i < 8 ? 2 : 0) : Lattice::kMiddle + (i < 8 ? level : -level));
  }
  return codes;
}();

// kGroupColumns weights of kLanes rows: scale * (code - kMiddle), with kScales scales. The multiplier bounds a product
// of many rows, so the middle is taken off in integers, and the inputs' scale comes last.
template <int kBits, int kMiddle, int kScales = 1>
struct Weights {
  Ints codes[kGroupWords];
  Floats scales[kScales];

  struct Dots {
    Ints of[kScales];
  };

  static Ints code_sum(const QuantisedGroup& inputs, size_t part) {
    return broadcast(kScales == 1 ? inputs.sum : inputs.half_sums[part]);
  }

  static Ints first_dot(const QuantisedGroup& inputs, size_t part) { return code_sum(inputs, part) * -kMiddle; }

  Dots dots(const QuantisedGroup& inputs) const {
    constexpr size_t kWords = kGroupWords / kScales;
    Dots result;
    for (size_t i = 0; i < kScales; ++i)
      result.of[i] = byte_dot<kBits, kWords>(codes + i * kWords, inputs.codes + 4 * i * kWords, first_dot(inputs, i));
    return result;
  }

  // In units of the inputs' scale.
  Floats product(const Dots& dots, const QuantisedGroup& /*inputs*/) const {
    Floats sum = to_floats(dots.of[0]) * scales[0];
    for (size_t i = 1; i < kScales; ++i) sum = fma(to_floats(dots.of[i]), scales[i], sum);
    return sum;
  }
};

// scale * code + offset
template <int kBits, int kScales = 1>
struct OffsetWeights : Weights<kBits, 0, kScales> {
  Floats offsets[kScales];

  Floats product(const auto& dots, const QuantisedGroup& inputs) const {
    Floats sum = to_floats(this->code_sum(inputs, 0)) * offsets[0];  // while the dots are under way
    for (size_t i = 1; i < kScales; ++i) sum = fma(to_floats(this->code_sum(inputs, i)), offsets[i], sum);
    for (size_t i = 0; i < kScales; ++i) sum = fma(to_floats(dots.of[i]), this->scales[i], sum);
    return sum;
  }
};

// One block of kLanes rows, and how each type's groups come out of it. format/tensor.cpp defines the fields.
template <TensorType kType>
struct Block {
  using enum TensorType;
  static constexpr BlockLayout kLayout = block_layout(kType);
  static constexpr int kRunPoints = kType == iq3_xxs || kType == iq3_s ? 2 : 1;  // in eight values of a lattice
  static constexpr bool kPointsInBytes = kType == iq2_xxs || kType == iq3_xxs;

  const std::byte* data;
  int first_row;
  const int32_t* points;  // the codebook, if the type has one
  const Ints* listed;     // by list_points(), for the group to be unpacked

  Floats half(int index) const { return load_f16(data + kLayout.half_offset(index, first_row)); }
  Ints word(int index) const { return load<Ints>(data + kLayout.word_offset(index, first_row)); }

  // From each byte of a word, `count` bits that start at bit `from`, moved to bit `to`.
  Ints bits(int index, int from, int count, int to = 0) const {
    const Ints moved = from >= to ? word(index) >> (from - to) : word(index) << (to - from);
    return moved & (((1 << count) - 1) << to) * 0x01010101;
  }

  auto unpack(int /*group*/) const requires(kType == q8_0) {
    Weights<8, kByteMiddle> weights{.scales = {half(0)}};
    for (int i = 0; i < kGroupWords; ++i) weights.codes[i] = kSignedBytes ? word(i) : word(i) ^ ~0x7f7f7f7f;
    return weights;
  }

  auto unpack(int /*group*/) const requires(kType == q4_0 || kType == q4_1 || kType == q5_0 || kType == q5_1) {
    constexpr int kBits = kLayout.words;
    std::conditional_t<kLayout.halves == 2, OffsetWeights<kBits>, Weights<kBits, 1 << (kBits - 1)>> weights;
    weights.scales[0] = half(0);
    if constexpr (kLayout.halves == 2) weights.offsets[0] = half(1);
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
    OffsetWeights<kBits> weights;
    weights.scales[0] = half(0) * six_bits(0);
    weights.offsets[0] = -half(1) * six_bits(1);
    for (int i = 0; i < kGroupWords; ++i) {
      weights.codes[i] = bits(kNibbles + group / 2 * kGroupWords + i, group % 2 * 4, 4);
      if (kBits == 5) weights.codes[i] |= bits(3 + i, group, 1, 4);
    }
    return weights;
  }

  auto unpack(int group) const requires(kType == q6_k) {
    Weights<6, 32, 2> weights;
    for (int i = 0; i < 2; ++i)
      weights.scales[i] = half(0) * to_floats(word(48 + group / 2) << (24 - group % 2 * 16 - i * 8) >> 24);
    for (int i = 0; i < kGroupWords; ++i) {
      weights.codes[i] = bits(group / 4 * 16 + group % 2 * kGroupWords + i, group / 2 % 2 * 4, 4) |
                         bits(32 + group / 4 * kGroupWords + i, group % 4 * 2, 2, 4);
    }
    return weights;
  }

  auto unpack(int group) const requires(kType == q3_k) {
    Weights<3, 4, 2> weights;
    for (int i = 0; i < 2; ++i) {
      const int run = 2 * group + i;
      const Ints four = bits(24 + run % 8 / 4, run / 8 * 4, 4) | bits(26, run / 4 * 2, 2, 4);
      weights.scales[i] = half(0) * to_floats((four >> (run % 4 * 8) & 255) - 32);
    }
    for (int i = 0; i < kGroupWords; ++i)
      weights.codes[i] = bits(8 + group / 4 * kGroupWords + i, group % 4 * 2, 2) | bits(i, group, 1, 2);
    return weights;
  }

  auto unpack(int group) const requires(kType == q2_k) {
    OffsetWeights<2, 2> weights;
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
    Weights<8, kByteMiddle> weights{.scales = {scale}};
    const int first = kType == iq4_xs ? 1 + 4 * group : 0;
    for (int i = 0; i < kGroupWords; ++i) weights.codes[i] = look_up(kIq4Codes, bits(first + i % 4, i / 4 * 4, 4));
    return weights;
  }

  // A byte is an f32's exponent. The smallest, which stands for 2^-127, gives zero.
  auto unpack(int /*group*/) const requires(kType == mxfp4) {
    const Floats scale = Floats((load_i8(data + kLayout.half_offset(0, first_row)) & 255) << 23) * 0.5F;
    Weights<5, kFp4Middle> weights{.scales = {scale}};
    for (int i = 0; i < kGroupWords; ++i) weights.codes[i] = look_up(kFp4Codes, bits(i % 4, i / 4 * 4, 4));
    return weights;
  }

  // Writes the numbers of a group's points, where they are no plain bytes. A lane is cheaper to take from memory than
  // from a register, if the store is well ahead.
  void list_points(int group, Ints (&numbers)[kGroupWords]) const {
    if constexpr (is_lattice(kType) && !kPointsInBytes) {
      const auto block = lattice();
#pragma GCC unroll 8
      for (int i = 0; i < 4 * kRunPoints; ++i) {
        numbers[i] = kType == iq2_xs ? (word(2 * group) >> 8 * i & 255) | (word(2 * group + 1) >> (20 + i) & 256)
                                     : block.point(4 * kRunPoints * group + i);
      }
      asm("" : "+m"(numbers));
    }
  }

  auto lattice() const {
    return lattice_block<kType>([this](int index) { return word(index); }, nullptr);
  }

  auto unpack(int group) const requires(is_lattice(kType)) {
    auto block = lattice();
    using Lattice = decltype(block);
    constexpr int kScales = kGroupColumns / Lattice::kScaleValues;
    const Floats factor = (kType == iq1_m ? high_f16(block.spread_factor() << 16) : half(0)) * Lattice::kUnit;
    Weights<Lattice::kBits, Lattice::kMiddle, kScales> weights;
    for (int i = 0; i < kScales; ++i) weights.scales[i] = factor * to_floats(block.scale(2 * group + i));
    const Ints signs = Lattice::kTernary ? Ints{} : group_signs(group);
    const auto levels = [&](int i) {
      return kPointsInBytes ? gather<uint8_t>(points, data + kLayout.word_offset(2 * group + i / 4, first_row) + i % 4)
                            : gather<uint32_t>(points, listed + i);
    };
#pragma GCC unroll 4
    for (int run = 0; run < 4; ++run) {
      Ints nibbles = levels(kRunPoints * run);
      if constexpr (kRunPoints == 2) nibbles |= levels(2 * run + 1) << 4;
      if constexpr (Lattice::kTernary)
        nibbles |= -block.shifted_down(4 * group + run) & ~0x77777777;
      else
        nibbles |= signs << (3 - run) & ~0x77777777;
      weights.codes[2 * run] = look_up(kLatticeCodes<kType, Lattice>, nibbles & 0x0f0f0f0f);
      weights.codes[2 * run + 1] = look_up(kLatticeCodes<kType, Lattice>, nibbles >> 4 & 0x0f0f0f0f);
    }
    return weights;
  }

  // An eighth sign makes the number of negative values even.
  Ints group_signs(int group) const {
    const Ints stored = word(sign_word(kType, group));
    if constexpr (stores_eighth_sign(kType)) return stored;
    Ints parity = stored << 4;
    for (int distance = 4; distance < 32; distance *= 2) parity ^= parity << distance;
    return (stored & 0x0fffffff) | (parity & ~0x0fffffff);
  }
};

}  // namespace tidepool::cpu::TIDEPOOL_ISA
