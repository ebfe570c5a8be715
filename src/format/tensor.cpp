#include "format/tensor.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "base/assert.h"
#include "base/half.h"
#include "format/awq.h"
#include "format/lattice.h"

namespace tidepool {
namespace {

constexpr std::array<TypeInfo, 23> kTypes = {{
    {TensorType::f32, "F32", 1, 4},
    {TensorType::f16, "F16", 1, 2},
    {TensorType::bf16, "BF16", 1, 2},
    {TensorType::q8_0, "Q8_0", 32, 34},
    {TensorType::q6_k, "Q6_K", 256, 210},
    {TensorType::q5_k, "Q5_K", 256, 176},
    {TensorType::q4_k, "Q4_K", 256, 144},
    {TensorType::q5_0, "Q5_0", 32, 22},
    {TensorType::q5_1, "Q5_1", 32, 24},
    {TensorType::q4_0, "Q4_0", 32, 18},
    {TensorType::q4_1, "Q4_1", 32, 20},
    {TensorType::q3_k, "Q3_K", 256, 110},
    {TensorType::q2_k, "Q2_K", 256, 84},
    {TensorType::iq4_nl, "IQ4_NL", 32, 18},
    {TensorType::iq4_xs, "IQ4_XS", 256, 136},
    {TensorType::mxfp4, "MXFP4", 32, 17},
    {TensorType::iq3_s, "IQ3_S", 256, 110},
    {TensorType::iq3_xxs, "IQ3_XXS", 256, 98},
    {TensorType::iq2_s, "IQ2_S", 256, 82},
    {TensorType::iq2_xs, "IQ2_XS", 256, 74},
    {TensorType::iq2_xxs, "IQ2_XXS", 256, 66},
    {TensorType::iq1_m, "IQ1_M", 256, 56},
    {TensorType::iq1_s, "IQ1_S", 256, 50},
}};

template <typename T>
T read(const uint8_t* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof value);
  return value;
}

float half_at(const uint8_t* bytes) { return f16_to_float(read<uint16_t>(bytes)); }

// Q4_0 to Q5_1: scale, an offset if the type has one, fifth bits if it has them, then 16 bytes of nibbles.
float small_block_value(const uint8_t* block, int i, bool has_offset, bool has_fifth_bit) {
  const uint8_t* fifth_bits = block + (has_offset ? 4 : 2);
  const uint8_t* nibbles = fifth_bits + (has_fifth_bit ? 4 : 0);
  int code = nibbles[i % 16] >> (i / 16 * 4) & 15;
  if (has_fifth_bit) code |= (fifth_bits[i / 8] >> (i % 8) & 1) << 4;
  if (has_offset) return half_at(block) * static_cast<float>(code) + half_at(block + 2);
  return half_at(block) * static_cast<float>(code - (has_fifth_bit ? 16 : 8));
}

// Q4_K and Q5_K: two f16 factors, eight 6-bit scales and minima in 12 bytes, fifth bits if any, then nibbles.
float k_block_value(const uint8_t* block, int i, bool has_fifth_bit) {
  const int group = i / 32;
  const uint8_t* packed = block + 4;
  const int scale = group < 4 ? packed[group] & 63 : (packed[group + 4] & 15) | (packed[group - 4] >> 6) << 4;
  const int minimum = group < 4 ? packed[group + 4] & 63 : packed[group + 4] >> 4 | (packed[group] >> 6) << 4;
  const uint8_t* nibbles = block + (has_fifth_bit ? 48 : 16);
  int code = nibbles[group / 2 * 32 + i % 32] >> (group % 2 * 4) & 15;
  if (has_fifth_bit) code |= (block[16 + i % 32] >> group & 1) << 4;
  return half_at(block) * static_cast<float>(scale) * static_cast<float>(code) -
         half_at(block + 2) * static_cast<float>(minimum);
}

int bit_pair(const uint8_t* pairs, int i) { return pairs[i / 128 * 32 + i % 32] >> (i % 128 / 32 * 2) & 3; }

// 128 bytes of nibbles, 64 of bit pairs, a signed scale for each 16 values, then an f16 factor.
float q6_k_value(const uint8_t* block, int i) {
  const int half = i / 128;
  const int low = block[half * 64 + i % 64] >> (i % 128 / 64 * 4) & 15;
  const int high = bit_pair(block + 128, i);
  return half_at(block + 208) * static_cast<float>(read<int8_t>(block + 192 + i / 16)) *
         static_cast<float>((low | high << 4) - 32);
}

// 32 bytes of third bits, 64 of bit pairs, sixteen 6-bit scales in 12 bytes, then an f16 factor.
float q3_k_value(const uint8_t* block, int i) {
  const int run = i / 16;
  const int scale = (block[96 + run % 8] >> (run / 8 * 4) & 15) | (block[104 + run % 4] >> (run / 4 * 2) & 3) << 4;
  const int code = bit_pair(block + 32, i) | (block[i % 32] >> (i / 32) & 1) << 2;
  return half_at(block + 108) * static_cast<float>(scale - 32) * static_cast<float>(code - 4);
}

// A 4-bit scale and minimum for each 16 values, 64 bytes of bit pairs, then their two f16 factors.
float q2_k_value(const uint8_t* block, int i) {
  const int fields = block[i / 16];
  return half_at(block + 80) * static_cast<float>(fields & 15) * static_cast<float>(bit_pair(block + 16, i)) -
         half_at(block + 82) * static_cast<float>(fields >> 4);
}

float level_at(const NibbleLevels& levels, const uint8_t* nibbles, int i) {
  return levels[nibbles[i % 16] >> (i / 16 * 4) & 15];
}

// An f16 factor, the high two and then the low four bits of eight scales, then 16 bytes of nibbles for each.
float iq4_xs_value(const uint8_t* block, int i) {
  const ptrdiff_t group = i / 32;
  const int scale = (block[4 + group / 2] >> (group % 2 * 4) & 15) | (read<uint16_t>(block + 2) >> (2 * group) & 3)
                                                                         << 4;
  return half_at(block) * static_cast<float>(scale - 32) * level_at(kIq4Levels, block + 8 + 16 * group, i % 32);
}

float block_value(TensorType type, const uint8_t* block, int i) {
  switch (type) {
    case TensorType::f32:
      return read<float>(block);
    case TensorType::f16:
      return half_at(block);
    case TensorType::bf16:
      return bf16_to_float(read<uint16_t>(block));
    case TensorType::q8_0:
      return half_at(block) * static_cast<float>(read<int8_t>(block + 2 + i));
    case TensorType::q6_k:
      return q6_k_value(block, i);
    case TensorType::q5_k:
    case TensorType::q4_k:
      return k_block_value(block, i, type == TensorType::q5_k);
    case TensorType::q3_k:
      return q3_k_value(block, i);
    case TensorType::q2_k:
      return q2_k_value(block, i);
    case TensorType::iq4_nl:
      return half_at(block) * level_at(kIq4Levels, block + 2, i);
    case TensorType::iq4_xs:
      return iq4_xs_value(block, i);
    case TensorType::mxfp4:
      return std::ldexp(level_at(kFp4Levels, block + 1, i), block[0] - 128);
    default:
      return small_block_value(block, i, type == TensorType::q4_1 || type == TensorType::q5_1,
                               type == TensorType::q5_0 || type == TensorType::q5_1);
  }
}

}  // namespace

std::span<const TypeInfo> tensor_types() { return kTypes; }

const TypeInfo& type_info(TensorType type) {
  const auto* found =
      std::find_if(kTypes.begin(), kTypes.end(), [&](const TypeInfo& info) { return info.type == type; });
  TIDEPOOL_ASSERT(found != kTypes.end());
  return *found;
}

size_t TensorView::row_bytes() const {
  const TypeInfo& info = type_info(type);
  return static_cast<size_t>(columns / info.block_values) * info.block_bytes;
}

void dequantize(TensorType type, const std::byte* blocks, std::span<float> out) {
  const TypeInfo& info = type_info(type);
  const auto* block = reinterpret_cast<const uint8_t*>(blocks);
  for (size_t first = 0; first < out.size(); first += info.block_values, block += info.block_bytes) {
    if (is_lattice(type)) {
      dequantize_lattice(type, reinterpret_cast<const std::byte*>(block), &out[first]);
    } else {
      for (int i = 0; i < info.block_values; ++i) out[first + i] = block_value(type, block, i);
    }
  }
}

std::vector<float> dequantize(const TensorView& tensor) {
  std::vector<float> values(static_cast<size_t>(tensor.rows) * tensor.columns);
  std::vector<std::byte> storage;
  dequantize(tensor.type, in_blocks(tensor, storage, /*threads=*/1).data, values);
  return values;
}

}  // namespace tidepool
