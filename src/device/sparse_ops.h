#pragma once

#include <algorithm>
#include <cstdint>

#include "device/attention_ops.h"

// Arguments of the op that chooses what sparse prompt rows attend to.
namespace tidepool {

// A query block keeps the first chunk, or the pinned ones; its own chunks and some before them; and of the candidates
// between, those whose mass is at least `alpha` times the largest, but no more than the best `density` of them.
struct Sparsity {
  int recent_chunks = 0;
  float alpha = 0;
  float density = 1;
};

struct QueryBlock {
  int first_row;  // of the batch
  int rows;
  int own_chunk;  // in which it begins; all before it are full
  int end_chunk;
  int candidates_begin;
  int candidates_end;

  constexpr bool is_candidate(int chunk) const { return chunk >= candidates_begin && chunk < candidates_end; }
};

struct BlockCounters {
  unsigned long long visible;  // pairs of a query block and a chunk, in all KV heads
  unsigned long long kept;
};

// A chunk's mass is the sum, over the block's rows and the query heads of the group, of its share in a softmax over the
// mean keys of all chunks before the block. Chunks that tie at the limit of the density all go.
struct ChooseBlocksArgs {
  KvLayer kv;
  Batch batch;
  Sparsity sparsity;
  const float* queries = nullptr;   // as append left them
  const uint16_t* means = nullptr;  // as summarize left them; if null, no candidate is kept
  uint8_t* kept = nullptr;          // out: [query block][kv_heads][chunks_per_sequence]
  BlockCounters* counters = nullptr;

  constexpr QueryBlock block(const PromptRun& run, int index) const {
    const int first_row = run.first_row + index * kQueryBlockRows;
    const int rows = std::min(int{kQueryBlockRows}, run.first_row + run.rows - first_row);
    const int own = batch.rows[first_row].position / kChunkTokens;
    const int begin = std::max(1, ceil_div(run.pinned_tokens, kChunkTokens));
    const int end = batch.rows[first_row + rows - 1].position / kChunkTokens + 1;
    return {first_row, rows, own, end, begin, std::max(begin, own - sparsity.recent_chunks)};
  }

  constexpr int most_kept(const QueryBlock& block) const {
    return static_cast<int>(sparsity.density * static_cast<float>(block.candidates_end - block.candidates_begin));
  }
};

}  // namespace tidepool
