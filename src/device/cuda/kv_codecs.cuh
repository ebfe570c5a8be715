#pragma once

#include <type_traits>

#include "device/cuda/intrinsics.cuh"
#include "device/page_format.h"

// All that kernels know of KV types: how to read and write an octet, eight consecutive values of one token.
namespace tidepool::cuda {

inline constexpr int kOctet = 8;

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
      : codes(data),
        token_stride(plane.code_bytes_per_token() + padding),
        scales(reinterpret_cast<const half*>(data + kPageTokens * token_stride)),
        scales_per_token(plane.scales_per_token()) {}

  const std::byte* codes;
  int token_stride;
  const half* scales;
  int scales_per_token;
};

// (byte - kZero) * scale for eight unsigned bytes. The half whose high byte is 0x64 equals 1024 plus its low byte.
template <int kZero>
__device__ uint4 widen(uint2 bytes, half scale) {
  const auto pair = [&](uint32_t word, uint32_t selector) {
    const half2 biased = as_half2(__byte_perm(word, 0x64646464, selector));
    return as_bits((biased - as_half2((0x6400 + kZero) * 0x10001U)) * __half2half2(scale));
  };
  return {pair(bytes.x, 0x4140), pair(bytes.x, 0x4342), pair(bytes.y, 0x4140), pair(bytes.y, 0x4342)};
}

// Eight halves: one of the four octets of a token's block.
template <KvType kType>
__device__ uint4 read_octet(const PlaneView& plane, int token, int block, int octet) {
  const std::byte* codes = plane.codes + token * plane.token_stride;
  if constexpr (kType == KvType::f16) {
    return (reinterpret_cast<const uint4*>(codes) + octet)[4 * block];
  } else {
    const half scale = (plane.scales + token * plane.scales_per_token)[block];
    if constexpr (kType == KvType::q8_0) {
      const uint2 bytes = (reinterpret_cast<const uint2*>(codes) + octet)[4 * block];
      return widen<128>({bytes.x ^ 0x80808080, bytes.y ^ 0x80808080}, scale);
    } else {
      const uint2 bytes = (reinterpret_cast<const uint2*>(codes) + (octet & 1))[2 * block];
      const int shift = (octet & 2) * 2;
      return widen<8>({bytes.x >> shift & 0x0f0f0f0f, bytes.y >> shift & 0x0f0f0f0f}, scale);
    }
  }
}

// Calls visit(std::integral_constant<KvType, type>). A kernel branches once around its loop over keys and once around
// that over values, so its code grows with the number of types and not with the number of pairs.
template <typename Visit>
__device__ void with_type(KvType type, const Visit& visit) {
  if (type == KvType::q8_0) return visit(std::integral_constant<KvType, KvType::q8_0>{});
  if (type == KvType::q4_0) return visit(std::integral_constant<KvType, KvType::q4_0>{});
  return visit(std::integral_constant<KvType, KvType::f16>{});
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
  return saturate(extreme);
}

// The whole warp calls this, with each block's octets in four neighbouring lanes.
__device__ inline void write_octet(Plane plane, std::byte* data, int token, int dimension,
                                   const float (&values)[kOctet]) {
  std::byte* codes = data + token * plane.code_bytes_per_token();
  if (plane.type == KvType::f16) {
    *reinterpret_cast<uint4*>(codes + 2 * dimension) = to_halves(values);
    return;
  }
  const bool nibbles = plane.type == KvType::q4_0;
  const float extreme = block_extreme(values);
  const float scale = nibbles ? extreme / -8 : fabsf(extreme) / 127;
  const float inverse = scale != 0 ? 1 / scale : 0;
  uint64_t bytes = 0;
#pragma unroll
  for (int i = 0; i < kOctet; ++i) {
    const int code = __float2int_rn(saturate(values[i]) * inverse);
    bytes |= uint64_t{static_cast<uint8_t>(nibbles ? min(code + 8, 15) : code)} << 8 * i;
  }
  const int block = dimension / kKvBlock;
  const int within = dimension % kKvBlock;
  if (nibbles) {
    bytes |= shuffle_xor(bytes, 2) << 4;
    if (within < kKvBlock / 2) *reinterpret_cast<uint64_t*>(codes + block * (kKvBlock / 2) + within) = bytes;
  } else {
    *reinterpret_cast<uint64_t*>(codes + dimension) = bytes;
  }
  auto* scales = reinterpret_cast<half*>(data + plane.scales_offset());
  if (within == 0) scales[token * plane.scales_per_token() + block] = __float2half_rn(scale);
}

}  // namespace tidepool::cuda
