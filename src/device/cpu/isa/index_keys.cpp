// Codes a chunk's keys, with a lane for each.
#include <cmath>

#include "device/cpu/isa/attention_tokens.h"

namespace tidepool::cpu::TIDEPOOL_ISA {
namespace {

constexpr int kChunkBlocks = kChunkTokens / kBlockTokens;

// Writes the codes from `first` on of the leading `count` lanes. Value i of theirs is at values + i * stride, where
// this leaves what the codes do not stand for.
template <bool kLeavesRest>
void code_lanes(const AttentionShape& shape, float* values, size_t stride, int first, int count, uint8_t* index) {
  const int size = shape.head_size;
  const HeadIndex layout = head_index(shape);
  Floats magnitudes{};
  Floats squares{};
  for (int i = 0; i < size; ++i) {
    magnitudes += abs(load(values + i * stride));
    squares = fma(load(values + i * stride), load(values + i * stride), squares);
  }
  const Floats weight = magnitudes * (first_plane_weight(shape.index_bits) / static_cast<float>(size));

  Floats levels[kMaxHeadSize];
  for (int plane = 0; plane < shape.index_bits; ++plane) {
    const Floats share = broadcast(plane_share(plane));
    for (int word = 0; word < size; word += 32) {
      Ints signs{};
      for (int i = word; i < word + 32; ++i) {
        const Floats before = plane == 0 ? Floats{} : levels[i];
        const auto positive = load(values + i * stride) > before * weight;
        signs |= positive & static_cast<int32_t>(1U << (i - word));
        levels[i] = before + (positive ? share : -share);
      }
      for (int lane = 0; lane < count; ++lane)
        store(index + (first + lane) * layout.code_bytes() + (plane * size + word) / 8, signs[lane]);
    }
  }

  Floats level_squares{};
  for (int i = 0; i < size; ++i) level_squares = fma(levels[i], levels[i], level_squares);
  uint8_t* scales = index + layout.scales_offset() + first;
  for (int lane = 0; lane < count; ++lane) scales[lane] = index_scale_byte(sqrtf(squares[lane] / level_squares[lane]));
  for (int i = 0; kLeavesRest && i < size; ++i) values[i * stride] -= levels[i][0] * index_scale(scales[0]);
}

}  // namespace

void index_head(const AttentionShape& shape, const std::byte* pages, uint8_t* index) {
  const int size = shape.head_size;
  alignas(64) float keys[kChunkBlocks][kMaxHeadSize][kBlockTokens];
  for (int b = 0; b < kChunkBlocks; ++b) {
    TokenBlock block{};
    for (int t = 0, token = b * kBlockTokens; t < kBlockTokens; ++t, ++token)
      block.places[t] = {pages + token / kPageTokens * shape.page_bytes(), token % kPageTokens};
    read_keys(shape, block, keys[b][0]);
  }

  float means[kMaxHeadSize];
  float rest[kMaxHeadSize + kLanes] = {};  // the first lane alone counts
  for (int i = 0; i < size; ++i) {
    Floats sums{};
    for (int token = 0; token < kChunkTokens; token += kLanes)
      sums += load(&keys[token / kBlockTokens][i][token % kBlockTokens]);
    rest[i] = means[i] = reduce_sum(sums) / kChunkTokens;
  }
  const HeadIndex layout = head_index(shape);
  std::memset(index + layout.scales_offset(), 0, layout.bytes() - layout.scales_offset());
  for (int code = kChunkTokens; code < kChunkCodes; ++code) code_lanes<true>(shape, rest, 1, code, 1, index);

  for (int token = 0; token < kChunkTokens; token += kLanes) {
    float* own = &keys[token / kBlockTokens][0][token % kBlockTokens];
    for (int i = 0; i < size; ++i) store(own + i * kBlockTokens, load(own + i * kBlockTokens) - (means[i] - rest[i]));
    code_lanes<false>(shape, own, kBlockTokens, token, kLanes, index);
  }
}

}  // namespace tidepool::cpu::TIDEPOOL_ISA
