#pragma once

#include <cstdint>

#include "device/attention_ops.h"

// Arguments of the ops that read stored keys back: to rank whole chunks, and to move text to another position.
namespace tidepool {

// Follows append. For each prompt and reply span, keeps its last row's queries; and for each chunk that the span fills,
// the mean of its stored keys: scaled to length 127 and rounded, and as it is. Any output may be null.
struct SummarizeArgs {
  KvLayer kv;
  Batch batch;
  const float* queries = nullptr;  // as append left them
  float* last_queries = nullptr;   // out: [sequence][heads][head_size]
  int8_t* summaries = nullptr;     // out: [chunk id][kv_heads][head_size]
  uint16_t* means = nullptr;       // out: the same, in f16
};

// A chunk's score in one layer is the largest cosine between a query head and the summary of its KV head.
struct ScoreChunksArgs {
  KvLayer kv;
  int sequence = 0;
  int chunks = 0;  // its leading ones, all full
  const float* last_queries = nullptr;
  const int8_t* summaries = nullptr;
  bool accumulate = false;
  float* scores = nullptr;  // out: [chunks]
};

// Turns stored tokens back into rows of projections, with no queries: keys as they were just after RoPE,
// before the offset was taken and the rotation applied; values as they came. Backings may be anywhere but pageable.
struct ReadRowsArgs {
  KvLayer kv;
  const int32_t* sources = nullptr;  // [rows]: chunk id * kChunkTokens + token
  int rows = 0;
  const float* key_offset = nullptr;  // [kv_heads][head_size] or null: what append took from the keys
  float* out = nullptr;               // [rows][keys, then values]
};

inline constexpr int kMaxWeighingRows = 32;

// Adds to each of a sequence's tokens its share of the attention of the last `rows` of them, in all heads. Backings may
// be anywhere but pageable.
struct WeighArgs {
  KvLayer kv;
  int sequence = 0;
  int tokens = 0;
  int rows = 0;
  const float* queries = nullptr;  // [rows][heads][head_size], as append left them
  float* weights = nullptr;        // [tokens]
};

}  // namespace tidepool
