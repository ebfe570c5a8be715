#pragma once

#include <type_traits>

#include "base/half.h"
#include "device/cuda/runtime/intrinsics.cuh"
#include "device/page_format.h"

// All that kernels know of KV types: how to read and write an octet, eight consecutive values of one token.
namespace tidepool::cuda {

inline constexpr int kOctet = 8;
inline constexpr int kWarpValues = kWarpSize * kOctet;  // the largest head takes two warps

// The largest magnitude that is still finite in f16 after its scale has been rounded and applied.
inline constexpr float kLargestValue = 127 * 512;

__device__ inline float saturate(float value) { return fminf(fmaxf(value, -kLargestValue), kLargestValue); }

__device__ inline void load_floats(const float* from, float (&values)[kOctet]) {
  const float4 a = reinterpret_cast<const float4*>(from)[0];
  const float4 b = reinterpret_cast<const float4*>(from)[1];
  values[0] = a.x, values[1] = a.y, values[2] = a.z, values[3] = a.w;
  values[4] = b.x, values[5] = b.y, values[6] = b.z, values[7] = b.w;
}

__device__ inline uint4 to_halves(const float (&values)[kOctet], float factor = 1) {
  const auto pair = [&](int i) { return pack_halves(saturate(values[i] * factor), saturate(values[i + 1] * factor)); };
  return {pair(0), pair(2), pair(4), pair(6)};
}

// A plane in global memory, or in shared memory with `padding` bytes after each token's codes.
struct PlaneView {
  __device__ PlaneView(Plane plane, const std::byte* data, int padding = 0)
      : layout(plane),
        codes(data),
        token_stride(layout.code_bytes_per_token() + padding),
        tops(reinterpret_cast<const uint32_t*>(data + kPageTokens * token_stride)),
        scales(reinterpret_cast<const half*>(data + kPageTokens * padding + layout.scales_offset())) {}

  Plane layout;
  const std::byte* codes;
  int token_stride;
  const uint32_t* tops;
  const half* scales;
};

// scale(byte - kZero) for eight unsigned bytes. The half whose high byte is 0x64 equals 1024 plus its low byte.
template <int kZero, typename Scale>
__device__ uint4 widen(uint2 bytes, const Scale& scale) {
  const auto pair = [&](uint32_t word, uint32_t selector) {
    const half2 biased = as_half2(__byte_perm(word, 0x64646464, selector));
    return as_bits(scale(biased - as_half2((0x6400 + kZero) * 0x10001U)));
  };
  return {pair(bytes.x, 0x4140), pair(bytes.x, 0x4342), pair(bytes.y, 0x4140), pair(bytes.y, 0x4342)};
}

// The bytes of a table that eight nibbles name.
__device__ inline uint2 look_up_octet(uint64_t table, uint32_t nibbles) {
  return {__byte_perm(table, table >> 32, nibbles), __byte_perm(table, table >> 32, nibbles >> 16)};
}

// Eight halves: one of the four octets of a token's block.
template <KvType kType>
__device__ uint4 read_octet(const PlaneView& plane, int token, int block, int octet) {
  constexpr KvCodec kCodec = codec_of(kType);
  const Plane layout = plane.layout;
  const std::byte* codes = plane.codes + token * plane.token_stride;
  if constexpr (kCodec.scaling == KvScaling::none) {
    const uint4 stored = (reinterpret_cast<const uint4*>(codes) + octet)[4 * block];
    const auto pair = [](uint32_t word) {
      return kType == KvType::f16 ? word : pack_halves(__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000));
    };
    return {pair(stored.x), pair(stored.y), pair(stored.z), pair(stored.w)};
  } else {
    const half* scale = plane.scales + token * layout.scales_per_token() + layout.first_scale(block * kKvBlock);
    const half2 factors =
        kCodec.scaling == KvScaling::range ? *reinterpret_cast<const half2*>(scale) : __half2half2(*scale);
    const auto apply = [&](half2 code) {
      return kCodec.scaling == KvScaling::range ? __hfma2(code, __low2half2(factors), __high2half2(factors))
                                                : code * factors;
    };
    const uint32_t tops =
        kCodec.top_bits == 0 ? 0 : (plane.tops + token * (layout.head_size / kKvBlock))[block] >> octet & 0x11111111;
    if constexpr (kCodec.code_bits == 8) {
      const uint2 bytes = (reinterpret_cast<const uint2*>(codes) + octet)[4 * block];
      return widen<128>({bytes.x ^ 0x80808080, bytes.y ^ 0x80808080}, apply);
    } else if constexpr (kCodec.code_bits == 4) {
      constexpr int kZero = kCodec.scaling == KvScaling::range ? 0 : 8 << kCodec.top_bits;
      const uint2 bytes = (reinterpret_cast<const uint2*>(codes) + (octet & 1))[2 * block];
      const uint2 high = kCodec.top_bits == 0 ? uint2{} : look_up_octet(0x1000, tops);
      const int shift = (octet & 2) * 2;
      return widen<kZero>({(bytes.x >> shift & 0x0f0f0f0f) | high.x, (bytes.y >> shift & 0x0f0f0f0f) | high.y}, apply);
    } else {
      const uint32_t low = (reinterpret_cast<const uint32_t*>(codes) + (octet >> 1))[2 * block] >> (octet & 1) * 2;
      return widen<128>(look_up_octet(kTq3Table ^ 0x8080808080808080, (low & 0x33333333) | tops << 2), apply);
    }
  }
}

// The types that a kernel can read.
template <KvType kFirst, KvType... kOthers>
struct TypeSet {
  static constexpr bool has(KvType type) { return ((type == kFirst) || ... || (type == kOthers)); }

  // Calls visit(std::integral_constant<KvType, type>). A kernel branches once around its loop over keys and once around
  // that over values, so its code grows with the number of types and not with the number of pairs.
  template <typename Visit>
  __device__ static void with(KvType type, const Visit& visit) {
    if constexpr (sizeof...(kOthers) > 0) {
      if (type != kFirst) return TypeSet<kOthers...>::with(type, visit);
    }
    visit(std::integral_constant<KvType, kFirst>{});
  }
};

using UsualTypes = TypeSet<KvType::q8_0, KvType::q4_0, KvType::f16>;
using AllTypes = TypeSet<KvType::q8_0, KvType::q4_0, KvType::f16, KvType::tq3_0, KvType::q4_1, KvType::q5_0,
                         KvType::q5_1, KvType::bf16>;

__device__ inline void read_stored(Plane plane, const std::byte* data, int token, int dimension,
                                   float (&values)[kOctet]) {
  AllTypes::with(plane.type, [&](auto type) {
    const uint4 halves =
        read_octet<decltype(type)::value>(PlaneView(plane, data), token, dimension / kKvBlock, dimension / kOctet % 4);
    const uint32_t pairs[] = {halves.x, halves.y, halves.z, halves.w};
#pragma unroll
    for (int i = 0; i < kOctet; i += 2) {
      values[i] = __low2float(as_half2(pairs[i / 2]));
      values[i + 1] = __high2float(as_half2(pairs[i / 2]));
    }
  });
}

// Over the neighbouring lanes that hold a run of `size` values.
__device__ inline float sum_over(float value, int size) {
  for (int mask = size / kOctet / 2; mask > 0; mask /= 2) value += shuffle_xor(value, mask);
  return value;
}

// The same over a head, in a block of up to eight warps.
__device__ inline float sum_over_head(float value, int size) {
  __shared__ float warp_sums[8];
  value = sum_over(value, min(size, kWarpValues));
  if (size <= kWarpValues) return value;
  sync_warp_pair();  // an earlier call's sums have been read
  if (lane_index() == 0) warp_sums[warp_index()] = value;
  sync_warp_pair();
  return value + warp_sums[warp_index() ^ 1];
}

// The value of largest magnitude, the first of equals, in a block that four neighbouring lanes hold.
__device__ inline float block_extreme(const float (&values)[kOctet]) {
  const auto larger = [](float first, float second) { return fabsf(second) > fabsf(first) ? second : first; };
  float extreme = 0;
#pragma unroll
  for (const float value : values) extreme = larger(extreme, value);
#pragma unroll
  for (int mask = 1; mask < kKvBlock / kOctet; mask *= 2) {
    const float other = shuffle_xor(extreme, mask);
    extreme = (lane_index() & mask) == 0 ? larger(extreme, other) : larger(other, extreme);
  }
  return extreme;
}

struct QuantisedOctet {
  int codes[kOctet];
  float scale;
  float minimum;
};

__device__ inline QuantisedOctet quantise_to_steps(KvCodec codec, const float (&values)[kOctet]) {
  const int steps = 1 << (codec.code_bits + codec.top_bits);
  QuantisedOctet out{};
  if (codec.scaling == KvScaling::range) {
    float low = values[0], high = values[0];
#pragma unroll
    for (const float value : values) low = fminf(low, value), high = fmaxf(high, value);
    out.minimum = -warp_max<kKvBlock / kOctet>(-low);
    out.scale = (warp_max<kKvBlock / kOctet>(high) - out.minimum) / (steps - 1);
  } else {
    const float extreme = block_extreme(values);
    out.scale = codec.scaling == KvScaling::extreme ? extreme / (-steps / 2) : fabsf(extreme) / 127;
  }
  const float inverse = out.scale != 0 ? 1 / out.scale : 0;
  const int zero = codec.scaling == KvScaling::extreme ? steps / 2 : 0;
#pragma unroll
  for (int i = 0; i < kOctet; ++i)
    out.codes[i] = min(__float2int_rn((values[i] - out.minimum) * inverse) + zero, steps - 1);
  return out;
}

__device__ inline QuantisedOctet quantise_to_levels(int run, const float (&values)[kOctet]) {
  float squares = 0, level_squares = 0;
#pragma unroll
  for (const float value : values) squares += value * value;
  squares = sum_over(squares, run);
  const float gain = squares > 0 ? kTq3Deviation * sqrtf(run) * rsqrtf(squares) : 0;
  QuantisedOctet out{};
#pragma unroll
  for (int i = 0; i < kOctet; ++i) {
    out.codes[i] = tq3_code(values[i] * gain);
    level_squares += tq3_level(out.codes[i]) * tq3_level(out.codes[i]);
  }
  out.scale = fminf(sqrtf(squares / sum_over(level_squares, run)), kLargestValue / tq3_level(7));
  return out;
}

// Takes `bits` bits of each code, from bit `first` on, into an eighth of a word.
template <typename Word>
__device__ Word pack_codes(const QuantisedOctet& octet, int first, int bits) {
  Word word = 0;
#pragma unroll
  for (int i = 0; i < kOctet; ++i)
    word |= static_cast<Word>(octet.codes[i] >> first & ((1 << bits) - 1)) << sizeof(Word) * i;
  return word;
}

// The whole warp calls this, with each head's octets in neighbouring lanes.
__device__ inline void write_octet(Plane plane, std::byte* data, int token, int dimension,
                                   const float (&wanted)[kOctet]) {
  const KvCodec codec = codec_of(plane.type);
  float values[kOctet];
#pragma unroll
  for (int i = 0; i < kOctet; ++i) values[i] = saturate(wanted[i]);
  const int block = dimension / kKvBlock;
  const int octet = dimension / kOctet % 4;
  std::byte* codes = data + token * plane.code_bytes_per_token() + block * (kKvBlock / 8) * codec.code_bits;
  if (codec.scaling == KvScaling::none) {
    const auto pair = [&](int i) {
      if (plane.type == KvType::f16) return pack_halves(values[i], values[i + 1]);
      return float_to_bf16(values[i]) | uint32_t{float_to_bf16(values[i + 1])} << 16;
    };
    reinterpret_cast<uint4*>(codes)[octet] = {pair(0), pair(2), pair(4), pair(6)};
    return;
  }
  const bool levels = codec.scaling == KvScaling::norm;
  const int sharing = levels ? rotation_size(plane.head_size) : kKvBlock;
  const QuantisedOctet own = levels ? quantise_to_levels(sharing, values) : quantise_to_steps(codec, values);
  if (codec.code_bits == 8) {
    reinterpret_cast<uint64_t*>(codes)[octet] = pack_codes<uint64_t>(own, 0, 8);
  } else if (codec.code_bits == 4) {
    uint64_t bytes = pack_codes<uint64_t>(own, 0, 4);
    bytes |= shuffle_xor(bytes, 2) << 4;
    if (octet < 2) reinterpret_cast<uint64_t*>(codes)[octet] = bytes;
  } else {
    uint32_t word = pack_codes<uint32_t>(own, 0, 2);
    word |= shuffle_xor(word, 1) << 2;
    if (octet % 2 == 0) reinterpret_cast<uint32_t*>(codes)[octet / 2] = word;
  }
  if (codec.top_bits != 0) {
    const uint32_t word = warp_sum<4>(pack_codes<uint32_t>(own, codec.code_bits, 1) << octet);
    auto* tops = reinterpret_cast<uint32_t*>(data + plane.tops_offset() + token * plane.top_bytes_per_token());
    if (octet == 0) tops[block] = word;
  }
  if ((dimension & (sharing - 1)) != 0) return;
  half* scales = reinterpret_cast<half*>(data + plane.scales_offset()) + token * plane.scales_per_token() +
                 plane.first_scale(dimension);
  scales[0] = __float2half_rn(own.scale);
  if (codec.scaling == KvScaling::range) scales[1] = __float2half_rn(own.minimum);
}

}  // namespace tidepool::cuda
