#pragma once

#include <cstddef>
#include <cstdint>

// How keys and values lie in memory. All devices agree on it, so a chunk means the same wherever it was written.
namespace tidepool {

inline constexpr int kChunkTokens = 64;
inline constexpr int kPageTokens = 16;
inline constexpr int kChunkPages = kChunkTokens / kPageTokens;
inline constexpr int kKvBlock = 32;   // values that share a scale
inline constexpr int kMaxGroup = 16;  // query heads to a KV head

// q8_0: scale = max|x| / 127, code = x / scale, rounded to nearest even, as int8.
// q4_0: scale = (the x of largest magnitude) / -8, code = x / scale, rounded likewise, + 8, at most 15. Byte j of a
//       block holds value j in its low nibble and value j + 16 in its high one.
enum class KvType : uint8_t { f16, q8_0, q4_0 };

// The keys, or the values, of one page: the codes of each token in turn, then the f16 scales of each token in turn.
struct Plane {
  KvType type;
  int head_size;

  constexpr int code_bytes_per_token() const {
    return type == KvType::f16 ? 2 * head_size : type == KvType::q8_0 ? head_size : head_size / 2;
  }
  constexpr int scales_per_token() const { return type == KvType::f16 ? 0 : head_size / kKvBlock; }
  constexpr int scales_offset() const { return kPageTokens * code_bytes_per_token(); }
  constexpr int bytes() const { return scales_offset() + kPageTokens * scales_per_token() * 2; }
};

// A page is its key plane followed by its value plane. Tokens not yet written may hold any bytes, NaNs included.
struct AttentionShape {
  int heads = 0;
  int kv_heads = 0;
  int head_size = 0;  // 64, 128 or 256
  int window = 0;     // a row sees this many positions, its own included; 0 for all
  KvType key_type = KvType::q8_0;
  KvType value_type = KvType::q8_0;
  int index_bits = 1;  // per dimension of a key: 1, or 2 if that makes at most kMaxCodeBits

  constexpr int group() const { return heads / kv_heads; }
  constexpr int first_visible(int position) const {
    return window > 0 && position >= window ? position - window + 1 : 0;
  }
  constexpr Plane keys() const { return {key_type, head_size}; }
  constexpr Plane values() const { return {value_type, head_size}; }
  constexpr int page_bytes() const { return keys().bytes() + values().bytes(); }

  // A layer's part of a chunk is [kv_heads][kChunkPages] pages.
  constexpr size_t chunk_bytes() const { return static_cast<size_t>(kv_heads) * kChunkPages * page_bytes(); }

  // Its index is [kv_heads][kChunkTokens][code_bytes]. Bit i of a code, which is bit i % 8 of byte i / 8, says that
  // the rotated key[i] > 0. With two index bits, bit head_size + i says the same of index_residual(key[i]).
  constexpr int code_bits() const { return index_bits * head_size; }
  constexpr int code_bytes() const { return code_bits() / 8; }
  constexpr size_t chunk_index_bytes() const { return static_cast<size_t>(kv_heads) * kChunkTokens * code_bytes(); }
};

inline constexpr int kMaxCodeBits = 256;

// What the sign leaves of a value, in a key whose mean |value| is `magnitude`. The second bit weighs half as much as
// the first, and the factor makes their four levels the best evenly spaced ones for normal values.
constexpr float index_residual(float value, float magnitude) {
  return value - (value > 0 ? 1.25F : -1.25F) * magnitude;
}
inline constexpr float kSecondBitWeight = 0.5F;

// Queries and keys are rotated alike after RoPE. That keeps their products, spreads outliers before quantisation, and
// makes a key's signs a fair sketch of it. The rotation flips these signs and then applies an orthonormal
// Walsh-Hadamard transform to each run of rotation_size() values.
constexpr int rotation_size(int head_size) { return head_size < 128 ? head_size : 128; }
constexpr bool rotation_flips(int dimension) {
  return (((dimension & 64) != 0 ? 0xd1b54a32d192ed03ULL : 0x9e3779b97f4a7c15ULL) >> (dimension & 63) & 1) != 0;
}

}  // namespace tidepool
