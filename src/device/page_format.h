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

// Queries and keys are rotated alike after RoPE. That keeps their products, spreads outliers before quantisation, and
// makes a key's signs a fair sketch of it. The rotation flips these signs and then applies an orthonormal
// Walsh-Hadamard transform to each run of rotation_size() values.
constexpr int rotation_size(int head_size) { return head_size < 128 ? 64 : 128; }
constexpr bool rotation_flips(int dimension) {
  return (((dimension & 64) != 0 ? 0xd1b54a32d192ed03ULL : 0x9e3779b97f4a7c15ULL) >> (dimension & 63) & 1) != 0;
}

enum class KvType : uint8_t { f16, bf16, q8_0, q5_1, q5_0, q4_1, q4_0, tq3_0 };
inline constexpr int kKvTypes = 8;

// How values x become codes of n bits. Codes come from the scale before it is rounded to f16, and round to nearest
// even.
enum class KvScaling : uint8_t {
  none,       // the code is the value
  magnitude,  // x = scale * code, an int8; scale = max|x| / 127
  extreme,    // x = scale * (code - 2^(n-1)); scale = (the first x of largest magnitude) / -2^(n-1)
  range,      // x = scale * code + min x; scale = (max x - min x) / (2^n - 1)
  norm,       // x = scale * tq3_level(code), with one scale to a run of the rotation, which keeps the run's norm
};

// In a block, codes of 16 or 8 bits follow one another. With 4 bits, byte j holds value j in its low nibble and value
// j + 16 in its high one. With 2 bits, value 8k + j is at bit 4j + 2 (k % 2) of 32-bit word k / 2.
// A code's top bit may be stored apart, in one word to a block: that of value 8k + j at bit 4j + k.
struct KvCodec {
  int code_bits;
  int top_bits;
  KvScaling scaling;
};

inline constexpr KvCodec kKvCodecs[kKvTypes] = {
    {16, 0, KvScaling::none},      // f16
    {16, 0, KvScaling::none},      // bf16
    {8, 0, KvScaling::magnitude},  // q8_0
    {4, 1, KvScaling::range},      // q5_1
    {4, 1, KvScaling::extreme},    // q5_0
    {4, 0, KvScaling::range},      // q4_1
    {4, 0, KvScaling::extreme},    // q4_0
    {2, 1, KvScaling::norm},       // tq3_0
};

// Lloyd-Max levels for a normal distribution of this deviation, which makes them nearly whole numbers.
inline constexpr float kTq3Deviation = 57.66F;
inline constexpr int kTq3Levels[8] = {-124, -77, -43, -14, 14, 43, 77, 124};

// A GPU kernel cannot index the host's arrays, so it reads eight small numbers from the bytes of one constant.
template <typename Entry>
constexpr uint64_t byte_table(Entry entry) {
  uint64_t table = 0;
  for (int i = 0; i < 8; ++i) table |= uint64_t{static_cast<uint8_t>(entry(i))} << 8 * i;
  return table;
}
constexpr int look_up(uint64_t table, int index) { return static_cast<int8_t>(table >> 8 * index); }

inline constexpr uint64_t kCodeBitsTable = byte_table([](int i) { return kKvCodecs[i].code_bits; });
inline constexpr uint64_t kTopBitsTable = byte_table([](int i) { return kKvCodecs[i].top_bits; });
inline constexpr uint64_t kScalingTable = byte_table([](int i) { return kKvCodecs[i].scaling; });
inline constexpr uint64_t kTq3Table = byte_table([](int i) { return kTq3Levels[i]; });

constexpr KvCodec codec_of(KvType type) {
  const int i = static_cast<int>(type);
  return {look_up(kCodeBitsTable, i), look_up(kTopBitsTable, i), static_cast<KvScaling>(look_up(kScalingTable, i))};
}

constexpr int tq3_level(int code) { return look_up(kTq3Table, code); }

// The level nearest to a value whose run has been scaled to a root mean square of kTq3Deviation. A tie goes up.
constexpr int tq3_code(float value) {
  int code = 0;
  for (int i = 1; i < 8; ++i) code += 2 * value >= static_cast<float>(tq3_level(i - 1) + tq3_level(i)) ? 1 : 0;
  return code;
}

// The keys, or the values, of one page: the codes of each token in turn, then likewise the top bits, then the f16
// scales. With KvScaling::range each scale is followed by its block's minimum, which counts as a scale here.
struct Plane {
  KvType type;
  int head_size;

  constexpr int code_bytes_per_token() const { return head_size / 8 * codec_of(type).code_bits; }
  constexpr int top_bytes_per_token() const { return head_size / 8 * codec_of(type).top_bits; }
  constexpr int scales_per_token() const { return first_scale(head_size); }

  // Which of a token's scales belongs to the block that starts at `dimension`.
  constexpr int first_scale(int dimension) const {
    const KvScaling scaling = codec_of(type).scaling;
    if (scaling == KvScaling::norm) return rotation_size(head_size) == 64 ? dimension / 64 : dimension / 128;
    return dimension / kKvBlock * (scaling == KvScaling::none ? 0 : scaling == KvScaling::range ? 2 : 1);
  }

  constexpr int tops_offset() const { return kPageTokens * code_bytes_per_token(); }
  constexpr int scales_offset() const { return tops_offset() + kPageTokens * top_bytes_per_token(); }
  constexpr int bytes() const { return scales_offset() + kPageTokens * scales_per_token() * 2; }

  // Where the i-th of a token's bytes() / kPageTokens bytes lies.
  constexpr int byte_of(int token, int i) const {
    const int codes = code_bytes_per_token();
    const int tops = top_bytes_per_token();
    if (i < codes) return token * codes + i;
    if (i < codes + tops) return tops_offset() + token * tops + i - codes;
    return scales_offset() + token * scales_per_token() * 2 + i - codes - tops;
  }
};

// A page is its key plane followed by its value plane. Tokens not yet written may hold any bytes, NaNs included.
struct AttentionShape {
  int heads = 0;
  int kv_heads = 0;
  int head_size = 0;  // 64, 128, 256 or 512
  int window = 0;     // a row sees this many positions, its own included; 0 for all
  KvType key_type = KvType::q8_0;
  KvType value_type = KvType::q8_0;
  int index_bits = 1;   // per dimension of a key: 1, 2 or 4; see index_format.h
  float score_cap = 0;  // unless 0, a score s becomes score_cap * tanh(s / score_cap)

  // For rows of projections that hold only the one or the other.
  constexpr AttentionShape without_queries() const {
    AttentionShape shape = *this;
    shape.heads = 0;
    return shape;
  }
  constexpr AttentionShape without_keys() const {
    AttentionShape shape = *this;
    shape.kv_heads = 0;
    return shape;
  }

  constexpr int group() const { return heads / kv_heads; }
  constexpr int first_visible(int position) const {
    return window > 0 && position >= window ? position - window + 1 : 0;
  }
  constexpr Plane keys() const { return {key_type, head_size}; }
  constexpr Plane values() const { return {value_type, head_size}; }
  constexpr int page_bytes() const { return keys().bytes() + values().bytes(); }
  // Where byte i of a token's key and value lies in its page.
  constexpr int byte_of(int token, int i) const {
    const int key_bytes = keys().bytes() / kPageTokens;
    return i < key_bytes ? keys().byte_of(token, i) : keys().bytes() + values().byte_of(token, i - key_bytes);
  }

  // Fixed levels need normally distributed values. Those are stored rotated, and attention rotates its result back.
  constexpr bool rotates_values() const { return codec_of(value_type).scaling == KvScaling::norm; }

  // A layer's part of a chunk is [kv_heads][kChunkPages] pages.
  constexpr size_t chunk_bytes() const { return static_cast<size_t>(kv_heads) * kChunkPages * page_bytes(); }
};

}  // namespace tidepool
