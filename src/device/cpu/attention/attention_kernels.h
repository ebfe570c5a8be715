#pragma once

#include "device/attention_ops.h"
#include "device/cpu/runtime/dispatch.h"

namespace tidepool::cpu {

inline constexpr int kMaxHeadSize = 512;
inline constexpr int kMaxScales = 2 * kMaxHeadSize / kKvBlock;  // of one token
inline constexpr int kBlockTokens = 2 * kPageTokens;

inline int32_t chunk_id(const KvLayer& kv, int sequence, int page) {
  return kv.tables.ids[static_cast<size_t>(sequence) * kv.chunks_per_sequence + page / kChunkPages];
}

inline std::byte* page_in_chunk(const KvLayer& kv, int id, int kv_head, int page) {
  const size_t within = static_cast<size_t>(kv_head) * kChunkPages + page % kChunkPages;
  return kv.tables.backings[id].data + kv.offset + within * kv.shape.page_bytes();
}

inline std::byte* page_backing(const KvLayer& kv, int sequence, int kv_head, int page) {
  return page_in_chunk(kv, chunk_id(kv, sequence, page), kv_head, page);
}

// The HeadIndex of the page's chunk.
inline const uint8_t* index_of_page(const KvLayer& kv, int sequence, int kv_head, int page) {
  const size_t head = static_cast<size_t>(chunk_id(kv, sequence, page)) * kv.shape.kv_heads + kv_head;
  return kv.index + head * head_index(kv.shape).bytes();
}

// One query's softmax over some of its keys: `weighted` / `sum` is the result, and both are relative to exp(max).
struct Softmax {
  static constexpr float kEmpty = -1e30F;

  alignas(64) float weighted[kMaxHeadSize];
  float max;
  float sum;
};

struct Query {
  const float* values;  // [head_size]
  int first_visible;    // positions
  int last_visible;
};

// Consecutive positions, wherever they are stored. A null page marks one that no query sees.
struct TokenBlock {
  struct Place {
    const std::byte* page;
    int token;
  };

  Place places[kBlockTokens];
  int first_position;
  const std::byte* next_pages[kBlockTokens / kPageTokens];  // to prefetch; null past the end
  float log_weights[kBlockTokens / kPageTokens];            // added to the scores of each page's tokens
};

// A block's keys and values as they are stored, in f32.
struct WideBlock {
  float keys[kBlockTokens][kMaxHeadSize];
  float values[kBlockTokens][kMaxHeadSize];
};

inline constexpr int kMaxTileQueries = 96;

TIDEPOOL_DECLARE_KERNEL(void append_row(const AppendArgs& args, int row))

// From the pages of one KV head of a chunk.
TIDEPOOL_DECLARE_KERNEL(void index_head(const AttentionShape& shape, const std::byte* pages, uint8_t* index))

// Undoes the rotation of one head.
TIDEPOOL_DECLARE_KERNEL(void rotate_back(int head_size, float* head))

TIDEPOOL_DECLARE_KERNEL(void widen_block(const AttentionShape& shape, const TokenBlock& block, WideBlock& out))

// Takes the block into softmaxes[i] for each queries[i]. A block that a query cannot see leaves its bits alone.
TIDEPOOL_DECLARE_KERNEL(void attend_block(const AttentionShape& shape, const TokenBlock& block, const Query* queries,
                                          int count, Softmax* softmaxes))

TIDEPOOL_DECLARE_KERNEL(void merge_softmax(Softmax& total, const Softmax& part, int head_size))

// Writes one head of a row of args.out.
TIDEPOOL_DECLARE_KERNEL(void write_result(const AttendArgs& args, int row, int head, const Softmax& total))

// Without `shares`, takes the block into the logarithm of each query's sum of weights. Otherwise adds each token's
// parts of those sums to shares[kBlockTokens].
TIDEPOOL_DECLARE_KERNEL(void weigh_block(const AttentionShape& shape, const TokenBlock& block, const Query* queries,
                                         int count, float* log_sums, float* shares))

// Adds to masses[chunk] what one query block gives each chunk before it, as ChooseBlocksArgs defines that. `scores` has
// room for kMeanQueries rows of `stride`, a multiple of kBlockTokens that is no less than the chunks.
inline constexpr int kMeanQueries = 48;
TIDEPOOL_DECLARE_KERNEL(void weigh_means(const ChooseBlocksArgs& args, int sequence, const QueryBlock& block,
                                         int kv_head, float* scores, size_t stride, float* masses))

// log_masses[head * stride + i] for the pages from `first_page` on, as ChooseArgs defines them.
TIDEPOOL_DECLARE_KERNEL(void estimate_pages(const ChooseArgs& args, int row, int kv_head, int first_page, int pages,
                                            float* log_masses, size_t stride))

}  // namespace tidepool::cpu
