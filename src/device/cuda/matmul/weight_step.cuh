#pragma once

#include <cstddef>
#include <cstdint>

#include "device/cuda/matmul/weight_levels.cuh"

// A step of packed weights in a warp's registers, and its decoding.
namespace tidepool::cuda {

// A weight is factor * scale * (code - zero) + offset * minimum. Each member holds both sides.
struct Scales {
  half2 factor, scale, offset, minimum;
};

// A power of two by which all of a matrix's factors can be multiplied as halves; see Step::shrunk_halves.
struct Gain {
  Gain() = default;
  explicit Gain(float largest_factor) {
    float gain = 0x1p24F;
    while (gain > 1 && !(gain * largest_factor <= 65504)) gain /= 2;
    const float part = fminf(gain, 0x1p12F);
    first = __float2half2_rn(part);
    rest = __float2half2_rn(gain / part);
    rest_at_bit4 = __float2half2_rn(gain / part / 16);
    shrink = __float2half2_rn(gain * 0x1p-24F);
    undo = 0x1p24F / gain;
  }

  half2 first, rest;  // the gain is their product, since it may be too large for a half
  half2 rest_at_bit4;
  half2 shrink;
  float undo;
};

// One lane's share of a step of any layout with up to kFours runs of four words. Index it with constants only, or it
// leaves the registers.
template <int kFours>
struct StepWords {
  uint32_t lane[4 * kFours + 3];  // the words left over after the fours come last
  uint32_t quad[4];
  uint32_t short_quad[2];  // not in `quad`: a load, even a skipped one, waits for an earlier one into its register

  // In memory: the lanes' words four at a time, those left over one at a time, then the quads' words. Calls
  // visit(words, offset in bytes) for each uint4 or uint32_t.
  template <typename Visit>
  __device__ void visit(StepShape shape, Visit visit) {
    const auto visit_four = [&](uint32_t* words, int offset) {
      uint4 four{words[0], words[1], words[2], words[3]};
      visit(four, offset);
      words[0] = four.x, words[1] = four.y, words[2] = four.z, words[3] = four.w;
    };
    constexpr int kWordBytes = 4 * kWarpSize;
    const int words = shape.lane_words;
    if (shape.quad_words == 4) visit_four(quad, words * kWordBytes + 16 * quad_index());
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (i < shape.quad_words % 4) visit(short_quad[i], words * kWordBytes + 4 * (i * kQuads + quad_index()));
    }
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      if (i < words % 4) visit(lane[4 * kFours + i], (words / 4 * 4 + i) * kWordBytes + 4 * lane_index());
    }
#pragma unroll
    for (int i = 0; i < kFours; ++i) {
      if (i < words / 4) visit_four(lane + 4 * i, 4 * i * kWordBytes + 16 * lane_index());
    }
  }
  __device__ void load(StepShape shape, const std::byte* step) {
    visit(shape,
          [&]<typename T>(T& words, int offset) { words = load_once(reinterpret_cast<const T*>(step + offset)); });
  }
};

// The same for a known type, which can be decoded.
template <TensorType kType>
struct Step : StepWords<layout_of(kType).lane_words() / 4> {
  static constexpr WeightLayout kLayout = layout_of(kType);
  static constexpr int kRuns = kLayout.slices() * kGroupRuns;
  static constexpr int kFours = kLayout.lane_words() / 4;
  static constexpr bool kInNibbles = kLayout.in_nibbles();
  using StepWords<kFours>::lane;
  using StepWords<kFours>::quad;
  using StepWords<kFours>::short_quad;

  const uint32_t* codebook = codebook_of<kType>();  // a kernel may point this at a nearer copy

  __device__ void load(const std::byte* step) { StepWords<kFours>::load(layout_of(kType).shape(), step); }
  __device__ void read(const std::byte* shared) {
    this->visit(layout_of(kType).shape(),
                [&]<typename T>(T& words, int offset) { words = *reinterpret_cast<const T*>(shared + offset); });
  }
  __device__ void store(std::byte* step) {
    this->visit(layout_of(kType).shape(),
                [&]<typename T>(T& words, int offset) { *reinterpret_cast<T*>(step + offset) = words; });
  }
  template <int kMore>
  __device__ void assign(const StepWords<kMore>& words) {
#pragma unroll
    for (int i = 0; i < 4 * kFours + 3; ++i) lane[i] = words.lane[i < 4 * kFours ? i : i + 4 * (kMore - kFours)];
    for (int i = 0; i < 4; ++i) quad[i] = words.quad[i];
    for (int i = 0; i < 2; ++i) short_quad[i] = words.short_quad[i];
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
        pairs[pair] = pack_halves(values.x, values.y);
      } else {
        const half2 values = codes(run, side, pair);
        const half2 factor = both(factors(run), side);
        pairs[pair] =
            as_bits(kLayout.has_offset() ? __hfma2(values, factor, both(offsets(run), side)) : __hmul2(values, factor));
      }
    }
    return {pairs[0], pairs[1], pairs[2], pairs[3]};
  }

  // The same times gain / 2^24, for two instructions a pair in place of three: a bare code is a subnormal half, and
  // needs no subtraction. Weights without scales stay as they are.
  __device__ uint4 shrunk_halves(int run, int side, const Gain& gain) const {
    if constexpr (kLayout.scaling == Scaling::none) {
      return halves(run, side);
    } else {
      const half2 raised = __hmul2(factors(run), gain.first);
      const half2 at_bit0 = __hmul2(raised, gain.rest), at_bit4 = __hmul2(raised, gain.rest_at_bit4);
      const half2 offset = kLayout.has_offset() ? __hmul2(offsets(run), gain.shrink)
                                                : __hmul2(at_bit0, __float2half2_rn(-kLayout.zero * 0x1p-24F));
      uint32_t pairs[4];
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        const half2 factor = both(kInNibbles && pair % 2 == 1 ? at_bit4 : at_bit0, side);
        pairs[pair] = as_bits(__hfma2(as_half2(placed_codes(run, side, pair, 0, 0)), factor, both(offset, side)));
      }
      return {pairs[0], pairs[1], pairs[2], pairs[3]};
    }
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

  // Four codes of a run, a byte each: those of columns 0, 4, 1, 5, or if `odd` of 2, 6, 3, 7.
  __device__ uint32_t bytes(int step_run, int side, int odd) const {
    const uint32_t* words = group(step_run, side);
    const int run = step_run % kGroupRuns;
    if constexpr (kLayout.scaling == Scaling::lattice) {
      return level_codes<kType>(lattice_group(step_run, side).nibbles(run, codebook), odd);
    } else if constexpr (kLayout.levels) {
      return level_codes<kType>(words[run], odd);
    } else if constexpr (kLayout.bits == 8) {
      return words[2 * run + odd];
    } else if constexpr (kLayout.bits < 4) {
      const int fold = 2 * run + odd;
      const uint32_t low = words[fold / 4] >> fold % 4 * 2 & 0x03030303;
      return kLayout.bits == 2 ? low : and_or(__funnelshift_r(words[2], words[2], fold - 2), 0x04040404, low);
    } else if constexpr (kLayout.bits == 4) {
      return words[run] >> (4 * odd) & 0x0f0f0f0f;
    } else {
      const uint32_t mask = ((1 << kLayout.high_bits()) - 1) * 0x10101010;
      return and_or(high_bits(words, run, 0, 4 * odd), mask, words[run] >> (4 * odd) & 0x0f0f0f0f);
    }
  }

  // Of both sides: a weight is factor * (code - zero) + offset.
  __device__ half2 factors(int run) const {
    const Scales s = scales(run);
    return kLayout.slices() == 1 ? s.factor : __hmul2(s.factor, s.scale);
  }
  __device__ half2 offsets(int run) const {
    const Scales s = scales(run);
    return kLayout.slices() == 1 ? s.offset : __hmul2(s.offset, s.minimum);
  }

 private:
  // As halves these are 1024 and 64, at which bit 0 and bit 4 are worth one.
  static constexpr uint32_t kUnitAtBit0 = 0x64006400;
  static constexpr uint32_t kUnitAtBit4 = 0x54005400;

  __device__ static half2 both(half2 sides, int side) { return side == 0 ? __low2half2(sides) : __high2half2(sides); }
  __device__ static half2 minus(uint32_t biased, uint32_t unit, int zero) {
    return __hsub2(as_half2(biased), as_half2(unit + zero * (unit == kUnitAtBit0 ? 0x00010001 : 0x00100010)));
  }
  // Bytes `first` and `first + 2`.
  __device__ static half2 signed_bytes(uint32_t word, int first) {
    return minus(__byte_perm(word, 0x64, first == 0 ? 0x4240 : 0x4341), kUnitAtBit0, 128);
  }
  __device__ static half2 low_bits(uint32_t word, int bits) {
    return minus(and_or(word, ((1 << bits) - 1) * 0x00010001, kUnitAtBit0), kUnitAtBit0, 0);
  }

  __device__ const uint32_t* group(int run, int side) const {
    return lane + (run / kGroupRuns * 2 + side) * kLayout.bits;
  }

  __device__ LatticeGroup<kType> lattice_group(int run, int side) const {
    return {group(run, side), lane + layout_of(kType).code_words(), 2 * side + run / kGroupRuns};
  }

  __device__ static uint32_t high_bits(const uint32_t* words, int run, int pair, int further) {
    const uint32_t high = words[layout_of(kType).high_word(run)];
    return __funnelshift_r(high, high, layout_of(kType).high_rotation(run, pair) + further);
  }

  // A pair of codes in the digits of two halves: from bit 0 under `low`, or for odd pairs of nibbles from bit 4 under
  // `high`.
  __device__ uint32_t placed_codes(int run, int side, int pair, uint32_t low, uint32_t high) const {
    if constexpr (!kInNibbles) {
      return __byte_perm(bytes(run, side, pair % 2), low >> 24, pair / 2 == 0 ? 0x4240 : 0x4341);
    } else {
      const uint32_t* words = group(run, side);
      run %= kGroupRuns;
      const int shift = pair % 2 * 4;
      const uint32_t placed = and_or(words[run] >> (pair / 2 * 8), 0x000f000f << shift, pair % 2 == 0 ? low : high);
      const uint32_t mask = ((1 << kLayout.high_bits()) - 1) * 0x00100010U;
      return mask == 0 ? placed : and_or(high_bits(words, run, pair, 0), mask << shift, placed);
    }
  }

  // Exact: a code placed in the digits of a half needs only a subtraction.
  __device__ half2 codes(int run, int side, int pair) const {
    return minus(placed_codes(run, side, pair, kUnitAtBit0, kUnitAtBit4),
                 kInNibbles && pair % 2 == 1 ? kUnitAtBit4 : kUnitAtBit0, kLayout.zero);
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
      return {as_half2(short_quad[0]), signed_bytes(words[run / kGroupRuns], run % kGroupRuns / 2), zero, zero};
    } else if constexpr (kLayout.scaling == Scaling::k_group) {
      return {as_half2(short_quad[0]), signed_bytes(words[0], run / kGroupRuns), zero, zero};
    } else if constexpr (kLayout.scaling == Scaling::k_nibbles) {
      const uint32_t fields = words[run / kGroupRuns] >> run % kGroupRuns / 2 * 8;
      return {as_half2(short_quad[0]), low_bits(fields, 4), as_half2(short_quad[1]), low_bits(fields >> 4, 4)};
    } else if constexpr (kLayout.scaling == Scaling::lattice) {
      const auto code = [&](int side) { return lattice_group(run, side).scale_code(run % kGroupRuns); };
      const half2 unit = __float2half2_rn(lattice_unit(kType));
      const half2 scale =
          __hfma2(low_bits(code(0) | code(1) << 16, 4), __float2half2_rn(2 * lattice_unit(kType)), unit);
      return {as_half2(short_quad[0]), scale, zero, zero};
    } else {
      const uint32_t rest = (quad_lane() < 2 ? quad[2] : quad[3]) >> (quad_lane() % 2 * 8);
      const bool first = run < kGroupRuns;
      const uint32_t scale = first ? words[0] : and_or(words[0] >> 12, 0x000f000f, rest >> 2 & 0x00300030);
      return {as_half2(quad[0]), low_bits(scale, 6), as_half2(quad[1]), low_bits(first ? words[0] >> 6 : rest, 6)};
    }
  }
};

// Those of the recipes from Q4_0 up.
constexpr bool is_usual(TensorType type) { return !layout_of(type).levels && layout_of(type).bits >= 4; }

// Calls visit(Step<type>{}).
template <bool kOnlyUsual = false, typename Visit>
__device__ __forceinline__ void with_step(TensorType type, Visit visit) {
#define TIDEPOOL_CASE(name)                                                                   \
  case TensorType::name:                                                                      \
    if constexpr (!kOnlyUsual || is_usual(TensorType::name)) visit(Step<TensorType::name>{}); \
    return
  switch (type) {
    TIDEPOOL_CASE(f32);
    TIDEPOOL_CASE(f16);
    TIDEPOOL_CASE(bf16);
    TIDEPOOL_CASE(q8_0);
    TIDEPOOL_CASE(q6_k);
    TIDEPOOL_CASE(q5_k);
    TIDEPOOL_CASE(q4_k);
    TIDEPOOL_CASE(q5_0);
    TIDEPOOL_CASE(q5_1);
    TIDEPOOL_CASE(q4_0);
    TIDEPOOL_CASE(q4_1);
    TIDEPOOL_CASE(q3_k);
    TIDEPOOL_CASE(q2_k);
    TIDEPOOL_CASE(iq4_nl);
    TIDEPOOL_CASE(iq4_xs);
    TIDEPOOL_CASE(mxfp4);
    TIDEPOOL_CASE(iq3_s);
    TIDEPOOL_CASE(iq3_xxs);
    TIDEPOOL_CASE(iq2_s);
    TIDEPOOL_CASE(iq2_xs);
    TIDEPOOL_CASE(iq2_xxs);
    TIDEPOOL_CASE(iq1_m);
    TIDEPOOL_CASE(iq1_s);
  }
#undef TIDEPOOL_CASE
}

}  // namespace tidepool::cuda
