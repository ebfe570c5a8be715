#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "base/arithmetic.h"
#include "device/cuda/intrinsics.cuh"
#include "format/tensor.h"

// How weights lie on the GPU: at the file's bits per weight, in the order in which a warp feeds them to mma.
//
// A tile is 16 rows and a slice is 128 columns. Lane 4g + t holds rows g (side 0) and g + 8 (side 1), and of each
// slice the 32 columns from 32t on: one quantisation group, so that a lane unpacks few scales. It decodes them as four
// runs of 8. Inputs are reordered to match. A step is what a warp loads at once, one or two slices of a tile, and a
// tile's steps are contiguous.
namespace tidepool::cuda {

inline constexpr int kTileRows = 16;
inline constexpr int kSliceColumns = 128;
inline constexpr int kGroupColumns = 32;
inline constexpr int kRunColumns = 8;
inline constexpr int kGroupRuns = kGroupColumns / kRunColumns;
inline constexpr int kQuadLanes = 4;
inline constexpr int kQuads = kWarpSize / kQuadLanes;

__device__ inline int quad_index() { return lane_index() / kQuadLanes; }
__device__ inline int quad_lane() { return lane_index() % kQuadLanes; }

// Every word of scales holds side 0 in its low half and side 1 in its high one.
enum class Scaling : uint8_t {
  none,      // the values are floats
  factor,    // lane: an f16 factor
  affine,    // lane: an f16 factor, then an f16 offset
  k_affine,  // quad: f16 factors of scales and of minima, then a byte per lane and side with the second minimum and
             // the top of the second scale. Lane: the first scale, the first minimum, the rest of the second scale.
  k_signed,  // quad: an f16 factor. Lane: per slice, a byte for each 16 columns with the scale + 128.
};

struct WeightLayout {
  int bits;
  int zero;  // the code that stands for 0
  Scaling scaling;

  constexpr int slices() const { return scaling == Scaling::k_affine || scaling == Scaling::k_signed ? 2 : 1; }
  constexpr int columns() const { return slices() * kSliceColumns; }
  constexpr bool has_offset() const { return scaling == Scaling::affine || scaling == Scaling::k_affine; }

  // A lane's words are `bits` of codes for each slice and side, then its scales.
  constexpr int code_words() const { return 2 * slices() * bits; }
  constexpr int lane_words() const {
    const bool two = scaling == Scaling::affine || scaling == Scaling::k_signed;
    return code_words() + (scaling == Scaling::none ? 0 : two ? 2 : 1);
  }
  constexpr int quad_words() const { return scaling == Scaling::k_affine ? 4 : scaling == Scaling::k_signed ? 1 : 0; }

  constexpr int step_bytes() const { return 4 * (kWarpSize * lane_words() + kQuads * quad_words()); }
  constexpr int steps(int inputs) const { return ceil_div(inputs, columns()); }
  constexpr size_t tile_bytes(int inputs) const { return static_cast<size_t>(steps(inputs)) * step_bytes(); }

  // Below 8 bits, a group's first four words hold a run each, as nibbles: pair p at bits 4p and 16 + 4p. Fifth and
  // sixth bits follow, rotated so that one rotation back puts those of two pairs just above their nibbles.
  constexpr int high_bits() const { return bits - 4; }
  constexpr int high_word(int run) const { return kGroupRuns + run * high_bits() / 4; }
  constexpr int high_rotation(int run, int pair) const { return run * high_bits() % 4 + pair / 2 * 8; }
};

constexpr WeightLayout layout_of(TensorType type) {
  switch (type) {
    case TensorType::f32:
      return {32, 0, Scaling::none};
    case TensorType::f16:
    case TensorType::bf16:
      return {16, 0, Scaling::none};
    case TensorType::q8_0:
      return {8, 128, Scaling::factor};
    case TensorType::q6_k:
      return {6, 32, Scaling::k_signed};
    case TensorType::q5_k:
      return {5, 0, Scaling::k_affine};
    case TensorType::q4_k:
      return {4, 0, Scaling::k_affine};
    case TensorType::q5_0:
      return {5, 16, Scaling::factor};
    case TensorType::q5_1:
      return {5, 0, Scaling::affine};
    case TensorType::q4_0:
      return {4, 8, Scaling::factor};
    case TensorType::q4_1:
      return {4, 0, Scaling::affine};
  }
  return {};
}

// A weight is factor * scale * code + offset * minimum. Each member holds both sides.
struct Scales {
  half2 factor, scale, offset, minimum;
};

// One lane's share of a step. Index it with constants only, or it leaves the registers.
template <TensorType kType>
struct Step {
  static constexpr WeightLayout kLayout = layout_of(kType);
  static constexpr int kRuns = kLayout.slices() * kGroupRuns;

  uint32_t lane[kLayout.lane_words()] = {};
  uint32_t quad[4] = {};

  __device__ void load(const std::byte* step) {
    visit_words(step, [](auto& words, const auto* stored) { words = load_once(stored); });
  }
  __device__ void store(std::byte* step) {
    visit_words(step, [](const auto& words, auto* stored) { *stored = words; });
  }

  // A run of one side, as four pairs of halves.
  __device__ uint4 halves(int run, int side) const {
    uint32_t pairs[4];
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      if constexpr (kType == TensorType::f16) {
        pairs[pair] = group(run, side)[4 * run + pair];
      } else if constexpr (kLayout.scaling == Scaling::none) {
        const float2 values = floats(run, side, pair);
        pairs[pair] = pack_halves_saturating(values.x, values.y);
      } else {
        const Scales s = scales(run);
        const half2 values = codes(run, side, pair);
        const half2 factor = both(kLayout.slices() == 1 ? s.factor : __hmul2(s.factor, s.scale), side);
        const half2 offset = both(kLayout.slices() == 1 ? s.offset : __hmul2(s.offset, s.minimum), side);
        pairs[pair] = as_bits(kLayout.has_offset() ? __hfma2(values, factor, offset) : __hmul2(values, factor));
      }
    }
    return {pairs[0], pairs[1], pairs[2], pairs[3]};
  }

  // A pair with no rounding to f16.
  __device__ float2 floats(int run, int side, int pair) const {
    const uint32_t* words = group(run, side);
    if constexpr (kType == TensorType::f32) {
      return {__uint_as_float(words[8 * run + 2 * pair]), __uint_as_float(words[8 * run + 2 * pair + 1])};
    } else if constexpr (kType == TensorType::f16) {
      return __half22float2(as_half2(words[4 * run + pair]));
    } else if constexpr (kType == TensorType::bf16) {
      return {__uint_as_float(words[4 * run + pair] << 16), __uint_as_float(words[4 * run + pair] & 0xffff0000)};
    } else {
      const Scales s = scales(run);
      const float factor = __low2float(both(s.factor, side)) * __low2float(both(s.scale, side));
      const float offset = __low2float(both(s.offset, side)) * __low2float(both(s.minimum, side));
      const float2 values = __half22float2(codes(run, side, pair));
      return {factor * values.x + offset, factor * values.y + offset};
    }
  }

 private:
  // As halves these are 1024 and 64, at which bit 0 and bit 4 are worth one.
  static constexpr uint32_t kUnitAtBit0 = 0x64006400;
  static constexpr uint32_t kUnitAtBit4 = 0x54005400;

  __device__ static half2 both(half2 sides, int side) { return side == 0 ? __low2half2(sides) : __high2half2(sides); }
  __device__ static half2 minus(uint32_t biased, uint32_t unit, int zero) {
    return __hsub2(as_half2(biased), as_half2(unit + zero * (unit == kUnitAtBit0 ? 0x00010001 : 0x00100010)));
  }
  __device__ static half2 signed_bytes(uint32_t word, int selector) {
    return minus(__byte_perm(word, 0x64, selector), kUnitAtBit0, 128);
  }
  __device__ static half2 six_bits(uint32_t word) {
    return minus(and_or(word, 0x003f003f, kUnitAtBit0), kUnitAtBit0, 0);
  }

  __device__ const uint32_t* group(int run, int side) const {
    return lane + (run / kGroupRuns * 2 + side) * kLayout.bits;
  }

  // Exact: a code placed in the digits of a half needs only a subtraction.
  __device__ half2 codes(int run, int side, int pair) const {
    const uint32_t* words = group(run, side);
    run %= kGroupRuns;
    if constexpr (kLayout.bits == 8) {
      return signed_bytes(words[2 * run + pair / 2], pair % 2 == 0 ? 0x4140 : 0x4342);
    } else {
      const int shift = pair % 2 * 4;
      const uint32_t unit = pair % 2 == 0 ? kUnitAtBit0 : kUnitAtBit4;
      uint32_t biased = and_or(words[run] >> (pair / 2 * 8), 0x000f000f << shift, unit);
      if constexpr (kLayout.high_bits() > 0) {
        const uint32_t high = words[layout_of(kType).high_word(run)];
        const uint32_t mask = ((1 << kLayout.high_bits()) - 1) * 0x00100010;
        biased = and_or(__funnelshift_r(high, high, layout_of(kType).high_rotation(run, pair)), mask << shift, biased);
      }
      return minus(biased, unit, kLayout.zero);
    }
  }

  __device__ Scales scales(int run) const {
    const uint32_t* words = lane + kLayout.code_words();
    const half2 one = as_half2(0x3c003c00);
    const half2 zero = as_half2(0);
    if constexpr (kLayout.scaling == Scaling::factor) {
      return {as_half2(words[0]), one, zero, zero};
    } else if constexpr (kLayout.scaling == Scaling::affine) {
      return {as_half2(words[0]), one, as_half2(words[1]), one};
    } else if constexpr (kLayout.scaling == Scaling::k_signed) {
      const int selector = run % kGroupRuns < 2 ? 0x4240 : 0x4341;
      return {as_half2(quad[0]), signed_bytes(words[run / kGroupRuns], selector), zero, zero};
    } else {
      const uint32_t rest = (quad_lane() < 2 ? quad[2] : quad[3]) >> (quad_lane() % 2 * 8);
      const bool first = run < kGroupRuns;
      const uint32_t scale = first ? words[0] : and_or(words[0] >> 12, 0x000f000f, rest >> 2 & 0x00300030);
      return {as_half2(quad[0]), six_bits(scale), as_half2(quad[1]), six_bits(first ? words[0] >> 6 : rest)};
    }
  }

  // In memory: the lanes' words four at a time, those left over one at a time, then the quads' words.
  template <typename Byte, typename Visit>
  __device__ void visit_words(Byte* step, Visit visit) {
    constexpr bool kConst = std::is_const_v<Byte>;
    auto* wide = reinterpret_cast<std::conditional_t<kConst, const uint4, uint4>*>(step);
    auto* narrow = reinterpret_cast<std::conditional_t<kConst, const uint32_t, uint32_t>*>(step);
    const auto visit_four = [&](uint32_t* words, auto* stored) {
      uint4 four{words[0], words[1], words[2], words[3]};
      visit(four, stored);
      words[0] = four.x, words[1] = four.y, words[2] = four.z, words[3] = four.w;
    };
    constexpr int kWords = kLayout.lane_words();
    if constexpr (kLayout.quad_words() == 4) visit_four(quad, wide + kWords * kWarpSize / 4 + quad_index());
    if constexpr (kLayout.quad_words() == 1) visit(quad[0], narrow + kWords * kWarpSize + quad_index());
#pragma unroll
    for (int i = kWords / 4 * 4; i < kWords; ++i) visit(lane[i], narrow + i * kWarpSize + lane_index());
#pragma unroll
    for (int i = 0; i < kWords / 4; ++i) visit_four(lane + 4 * i, wide + i * kWarpSize + lane_index());
  }
};

// Calls visit(Step<type>{}).
template <typename Visit>
__device__ __forceinline__ void with_step(TensorType type, Visit visit) {
  switch (type) {
    case TensorType::f32:
      return visit(Step<TensorType::f32>{});
    case TensorType::f16:
      return visit(Step<TensorType::f16>{});
    case TensorType::bf16:
      return visit(Step<TensorType::bf16>{});
    case TensorType::q8_0:
      return visit(Step<TensorType::q8_0>{});
    case TensorType::q6_k:
      return visit(Step<TensorType::q6_k>{});
    case TensorType::q5_k:
      return visit(Step<TensorType::q5_k>{});
    case TensorType::q4_k:
      return visit(Step<TensorType::q4_k>{});
    case TensorType::q5_0:
      return visit(Step<TensorType::q5_0>{});
    case TensorType::q5_1:
      return visit(Step<TensorType::q5_1>{});
    case TensorType::q4_0:
      return visit(Step<TensorType::q4_0>{});
    case TensorType::q4_1:
      return visit(Step<TensorType::q4_1>{});
  }
}

}  // namespace tidepool::cuda
