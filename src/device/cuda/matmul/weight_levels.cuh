#pragma once

#include "device/cuda/matmul/weight_layout.cuh"
#include "format/lattice.h"
#include "format/lattice_grids.h"

// The types whose values are a few uneven levels. A run becomes eight nibbles, each the number of a level, and the
// byte permutation instruction looks those up four at a time.
namespace tidepool::cuda {

// The bit of a lattice's nibble that makes its level negative, or in the IQ1 types shifts it down.
constexpr int sign_bit(TensorType type) { return layout_of(type).lattice.points == 8 ? 3 : 2; }

constexpr int level_of(TensorType type, int nibble) {
  if (!is_lattice(type)) return (type == TensorType::mxfp4 ? kFp4Levels : kIq4Levels)[nibble];
  const int level = lattice::grid_of(type).levels[nibble % (1 << sign_bit(type))];
  const bool lower = (nibble >> sign_bit(type) & 1) != 0;
  if (layout_of(type).lattice.shifts > 0) return level - (lower ? 9 : 7);
  return lower ? -level : level;
}

// Four levels, each plus the layout's zero.
template <TensorType kType, int kFirst>
inline constexpr uint32_t kLevelCodes = [] {
  uint32_t word = 0;
  for (int i = 0; i < 4; ++i)
    word |= static_cast<uint32_t>(level_of(kType, kFirst + i) + layout_of(kType).zero) << 8 * i;
  return word;
}();

// The codes that the low four nibbles name, or if `odd` the high four.
template <TensorType kType>
__device__ uint32_t level_codes(uint32_t nibbles, int odd) {
  constexpr WeightLayout kLayout = layout_of(kType);
  const uint32_t lower = permute(kLevelCodes<kType, 0>, kLevelCodes<kType, 4>, nibbles >> 16 * odd);
  if constexpr (kLayout.lattice.points == 4) return lower;
  const uint32_t upper = permute(kLevelCodes<kType, 8>, kLevelCodes<kType, 12>, nibbles >> 16 * odd ^ 0x8888);
  if constexpr (kLayout.zero < 128) return lower | upper;  // with no top bits, the wrong half gave zero
  return permute(lower, upper, and_or(nibbles >> 1, 0x44444444, 0x32103210) >> 16 * odd);
}

// Each point of a lattice as the numbers of its levels, placed as at the start of a run.
template <TensorType kType>
struct Codebook {
  static constexpr int kPoints = lattice::grid_of(kType).points;

  static constexpr Codebook make() {
    Codebook book{};
    lattice::grid_of(kType).for_each_coordinate(
        [&book](int point, int coordinate, int level) { book.points[point] |= level << 4 * place_in_run(coordinate); });
    return book;
  }

  uint32_t points[kPoints];
};

template <TensorType kType>
static __device__ const Codebook<kType> kCodebook = Codebook<kType>::make();

template <TensorType kType>
__device__ const uint32_t* codebook_of() {
  if constexpr (is_lattice(kType)) return kCodebook<kType>.points;
  return nullptr;
}

// One group in a lane's registers.
template <TensorType kType>
class LatticeGroup {
 public:
  static constexpr LatticeLayout kLayout = layout_of(kType).lattice;

  // Its spare bits are in this byte of each of the last words.
  __device__ LatticeGroup(const uint32_t* words, const uint32_t* last_words, int byte) : words_(words) {
    constexpr int kSpareBytes = kLayout.spare_bytes();
    if constexpr (kSpareBytes > 0) spare_ = last_words[0] >> 8 * byte;
    if constexpr (kSpareBytes > 1) spare_ = __byte_perm(last_words[0], last_words[1], 0x40 + 0x11 * byte);
    if constexpr (kSpareBytes > 2) spare_ = __byte_perm(spare_, last_words[2], 0x410 + 0x100 * byte);
    if constexpr (kLayout.signs > 0) signs_ = words[kLayout.points / 4];
    if constexpr (kLayout.signs == 7) {
      spare_ = __funnelshift_l(signs_, spare_, 4);
      uint32_t parity = signs_ << 4;
      for (int distance = 4; distance < 32; distance *= 2) parity ^= parity << distance;
      signs_ = and_or(signs_, 0x0fffffff, parity & 0xf0000000);
    }
  }

  __device__ uint32_t nibbles(int run, const uint32_t* book) const {
    constexpr int kSignBit = sign_bit(kType);
    const uint32_t levels =
        kLayout.points == 4 ? book[point(run)] : book[point(2 * run)] + 16 * book[point(2 * run + 1)];
    if constexpr (kLayout.shifts > 0) {
      constexpr int kFirst = kLayout.first_shift();
      return levels + field(kFirst + run % kLayout.shifts, 1) * (0x11111111U << kSignBit);
    } else {
      return and_or(__funnelshift_r(signs_, signs_, run - kSignBit), 0x11111111U << kSignBit, levels);
    }
  }

  // The run's scale is twice this, plus one.
  __device__ uint32_t scale_code(int run) const {
    constexpr int kFirst = kLayout.first_scale();
    return field(kFirst + run * kLayout.scales / kGroupRuns * kLayout.scale_bits, kLayout.scale_bits);
  }

 private:
  __device__ uint32_t field(int first, int bits) const { return spare_ >> first & ((1 << bits) - 1); }
  __device__ uint32_t point(int i) const {
    return __byte_perm(words_[i / 4], field(i * kLayout.high_bits, kLayout.high_bits), 0x5540 + i % 4);
  }

  const uint32_t* words_;
  uint32_t spare_ = 0;
  uint32_t signs_ = 0;
};

}  // namespace tidepool::cuda
