#pragma once

#include <cstdint>

#include "format/tensor.h"

// The IQ1, IQ2 and IQ3 types. A block of 256 stores, for each run of 8 or 4 values, the number of a point in a
// codebook.
namespace tidepool {

constexpr bool is_lattice(TensorType type) {
  using enum TensorType;
  return type == iq1_s || type == iq1_m || type == iq2_xxs || type == iq2_xs || type == iq2_s || type == iq3_xxs ||
         type == iq3_s;
}

constexpr float lattice_unit(TensorType type) {
  return type == TensorType::iq3_s ? 1 : type == TensorType::iq3_xxs ? 0.25F : 0.125F;
}

// The points in order, a byte to a coordinate.
const int32_t* codebook(TensorType type);

// Decodes one block, or a vector of them. words(i) gives the i-th 32-bit word after the block's f16 factor;
// points.word(i) and points.pair(i) read the codebook. A value is factor * kUnit * scale(run of 16) * (code - kMiddle).
template <TensorType kType, typename Words, typename Points>
class LatticeBlock {
  using enum TensorType;

 public:
  static constexpr bool kTernary = kType == iq1_s || kType == iq1_m;
  static constexpr int kBits = kTernary ? 5 : 7;  // of a code
  static constexpr int kMiddle = kTernary ? 9 : 64;
  static constexpr float kUnit = lattice_unit(kType);
  static constexpr int kScaleValues = kType == iq1_m || kType == iq2_xs || kType == iq2_s ? 16 : 32;

  constexpr LatticeBlock(Words words, Points points) : words_(words), points_(points) {}

  // IQ1_M alone has no factor in front. Its bits are spread over the scales.
  constexpr auto spread_factor() const {
    return field(396, 4) | field(412, 4) << 4 | field(428, 4) << 8 | field(444, 4) << 12;
  }

  constexpr auto scale(int run) const {
    const int group = run / 2;
    if constexpr (kType == iq1_s) return 2 * field(268 + 16 * group, 3) + 1;
    if constexpr (kType == iq1_m) return 2 * field(384 + run / 4 * 16 + run % 4 * 3, 3) + 1;
    if constexpr (kType == iq2_xxs) return 2 * field(60 + 64 * group, 4) + 1;
    if constexpr (kType == iq2_xs) return 2 * field(512 + 4 * run, 4) + 1;
    if constexpr (kType == iq2_s) return 2 * field(576 + 4 * run, 4) + 1;
    if constexpr (kType == iq3_xxs) return 2 * field(540 + 32 * group, 4) + 1;
    if constexpr (kType == iq3_s) return 2 * field(832 + 4 * group, 4) + 1;
  }

  // Those of the eight values from 8 * octet on, a byte each, in two words.
  auto codes(int octet) const {
    const auto [low, high] = point_words(octet);
    if constexpr (kTernary) {
      const auto down = shifted_down(octet);
      return std::array{low + ((down - 1) & 0x02020202), high + ((down - 1) & 0x02020202)};
    } else {
      const auto eight = signs(octet);
      return std::array{with_signs(low, eight & 15), with_signs(high, eight >> 4)};
    }
  }

  // The number in the codebook of the block's i-th point.
  constexpr auto point(int i) const {
    if constexpr (kType == iq1_s) return field(8 * i, 8) | field(256 + i / 4 * 16 + i % 4 * 3, 3) << 8;
    if constexpr (kType == iq1_m) return field(8 * i, 8) | field(256 + 4 * i, 3) << 8;
    if constexpr (kType == iq2_xxs) return field(i / 4 * 64 + i % 4 * 8, 8);
    if constexpr (kType == iq2_xs) return field(16 * i, 9);
    if constexpr (kType == iq2_s) return field(8 * i, 8) | field(512 + 2 * i, 2) << 8;
    if constexpr (kType == iq3_xxs) return field(8 * i, 8);
    if constexpr (kType == iq3_s) return field(8 * i, 8) | field(512 + i, 1) << 8;
  }

  // In the IQ1 types a whole point is shifted by an eighth of a step, up or down.
  constexpr auto shifted_down(int octet) const {
    return kType == iq1_s ? field(271 + octet / 4 * 16, 1) : field(259 + 4 * octet, 1);
  }

  // In the others, a bit for each value that is negative.
  constexpr auto signs(int octet) const {
    if constexpr (kType == iq2_xxs) return with_parity(field(32 + octet / 4 * 64 + octet % 4 * 7, 7));
    if constexpr (kType == iq2_xs) return with_parity(field(9 + 16 * octet, 7));
    if constexpr (kType == iq2_s) return field(256 + 8 * octet, 8);
    if constexpr (kType == iq3_xxs) return with_parity(field(512 + octet / 4 * 32 + octet % 4 * 7, 7));
    if constexpr (kType == iq3_s) return field(576 + 8 * octet, 8);
  }

 private:
  constexpr auto field(int first_bit, int bits) const {
    return words_(first_bit / 32) >> first_bit % 32 & ((1 << bits) - 1);
  }

  auto point_words(int octet) const {
    if constexpr (kType == iq3_xxs || kType == iq3_s) {
      return std::array{points_.word(point(2 * octet)), points_.word(point(2 * octet + 1))};
    } else {
      return points_.pair(point(octet));
    }
  }

  // Puts each byte's magnitude above the middle, or below it if its bit is set.
  static auto with_signs(auto magnitudes, auto four) {
    const auto doubled = four | four << 7;
    const auto negative = (doubled | doubled << 14) & 0x01010101;
    return ((magnitudes + 0x40404040) ^ negative * 127) + negative;
  }

  // An eighth sign makes the number of negative values even.
  static constexpr auto with_parity(auto seven) {
    auto folded = seven ^ seven << 4;
    folded ^= folded << 2;
    return seven | ((folded ^ folded << 1) & 128);
  }

  Words words_;
  Points points_;
};

template <TensorType kType, typename Words, typename Points>
constexpr LatticeBlock<kType, Words, Points> lattice_block(Words words, Points points) {
  return {words, points};
}

// As dequantize(), for one block.
void dequantize_lattice(TensorType type, const std::byte* block, float* out);

}  // namespace tidepool
