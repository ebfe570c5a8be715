#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "device/page_format.h"

// The index, from which a row estimates its attention to keys that may not be on the device.
//
// A key stands as its chunk's centre plus its own code. Keys near each other share most of their length, so bits go to
// what tells them apart. The centre is the sum of kCentreCodes codes, each of what those before it left of the mean.
//
// A code has a plane of head_size signs for each index bit. Bit i of the first, which is bit i % 8 of byte i / 8, says
// that value i is positive, and each further plane says the same of what the last one left. The code stands for its
// planes, read as +1 and -1, times their shares and a scale that gives it the length of what was coded.
namespace tidepool {

inline constexpr int kCentreCodes = 4;
inline constexpr int kChunkCodes = kChunkTokens + kCentreCodes;
inline constexpr int kMaxCodeBits = 512;

// One KV head's part of a chunk's index: the codes of the keys and then of the centre, and a byte for each one's scale.
struct HeadIndex {
  int code_bits;

  constexpr int code_bytes() const { return code_bits / 8; }
  constexpr int scales_offset() const { return kChunkCodes * code_bytes(); }
  constexpr int bytes() const { return scales_offset() + (kChunkCodes + 15) / 16 * 16; }
};

constexpr HeadIndex head_index(const AttentionShape& shape) { return {shape.index_bits * shape.head_size}; }
constexpr size_t chunk_index_bytes(const AttentionShape& shape) {
  return static_cast<size_t>(shape.kv_heads) * head_index(shape).bytes();
}

// While signs are chosen, one of the first plane counts as this many mean magnitudes. That gives the best evenly spaced
// levels for normal values.
constexpr float first_plane_weight(int index_bits) { return index_bits == 1 ? 1 : index_bits == 2 ? 1.25F : 1.68F; }
constexpr float plane_share(int plane) { return 1 / static_cast<float>(1 << plane); }

// A scale is a float of five exponent bits and three of mantissa, from 2^-16 on.
inline constexpr int kScaleShift = 20;
inline constexpr int kScaleBias = (127 - 16) << 3;

constexpr float index_scale(uint32_t byte) { return std::bit_cast<float>((byte + kScaleBias) << kScaleShift); }
constexpr uint8_t index_scale_byte(float scale) {
  const uint32_t rounded = (std::bit_cast<uint32_t>(scale) + (1U << (kScaleShift - 1))) >> kScaleShift;
  return static_cast<uint8_t>(std::clamp(static_cast<int>(rounded) - kScaleBias, 0, 255));
}

struct IndexedLayer {
  AttentionShape shape;
  size_t offset;   // within a chunk
  uint8_t* index;  // as in KvLayer
};

// Makes one chunk's index from its stored keys. It means nothing unless the chunk is full.
struct IndexKeysArgs {
  const IndexedLayer* layers = nullptr;
  int layer_count = 0;
  int most_kv_heads = 0;
  const std::byte* chunk = nullptr;
  int id = 0;
};

// The same for one layer's part of a chunk in host memory, on the calling thread.
void index_keys_on_host(const AttentionShape& shape, const std::byte* pages, uint8_t* index);

}  // namespace tidepool
