#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

#include "base/arithmetic.h"
#include "base/memory_use.h"
#include "device/sparse_ops.h"
#include "kv/store/host_tier.h"

namespace tidepool {

// What ranks the pages between the first and the recent ones.
enum class Ranking : uint8_t {
  none,
  index,      // each row's own queries, against the keys' codes
  summaries,  // a recent row's queries, against each chunk's mean key
  caller,     // scores for whole chunks, from outside
};

// What the rows of a long prompt attend to.
enum class Prefill : uint8_t {
  exact,   // everything
  sparse,  // the first chunk, the newest, and those between whose mean keys draw attention
  window,  // the first chunk and the newest
};

struct PrefillConfig {
  // The question usually ends a prompt, and must be able to reach all of it.
  static constexpr int kExactTail = 256;

  Prefill mode = Prefill::exact;
  int exact_tokens = 0;  // a step that begins before this position is exact
  Sparsity sparsity;

  bool approximate() const { return mode != Prefill::exact; }
  bool is_sparse(int position, int end) const { return position >= exact_tokens && position < end; }
  // The position from which a prompt's steps are exact again. Zero if they all are.
  int sparse_end(int prompt_tokens) const {
    return approximate() && prompt_tokens - kExactTail > exact_tokens ? prompt_tokens - kExactTail : 0;
  }
};

inline size_t chunk_bytes(std::span<const AttentionShape> layers) {
  size_t bytes = 0;
  for (const AttentionShape& shape : layers) bytes += shape.chunk_bytes();
  return bytes;
}

// What a cache is built for. The planner chooses it, and it never changes afterwards.
struct KvConfig {
  int context = 0;  // tokens of one sequence
  int sequences = 1;
  int step_rows = 0;       // the most rows in one step
  int generated_rows = 1;  // the most reply and draft rows among them
  int pool_tokens = 0;     // 0 keeps every chunk on the device
  Recall recall;
  bool pins = false;       // whether spans may pin tokens, which lengthens their lists of pages
  int live_tokens = 0;     // of all sequences and cached text together; 0 for the context length per sequence
  int running_tokens = 0;  // of those, the most that sequences hold if the cache pages; 0 for all
  Ranking ranking = Ranking::none;
  size_t max_index_bytes = SIZE_MAX;  // on the device. The codes of further layers lie in pinned memory.
  PrefillConfig prefill;
  size_t slab_bytes = HostTier::kSlabBytes;

  bool paged() const { return pool_tokens > 0; }
  int budget_at(int position) const { return recall.budget_pages(position) * kPageTokens; }
  int budget() const { return budget_at(0); }  // before it grows
  // Generated rows from here on leave pages out, unless those are pinned.
  int first_partial_position() const { return std::max(recall.dense, budget()); }
  bool partial() const { return first_partial_position() < context; }

  int chunks_per_sequence() const { return ceil_div(context, kChunkTokens); }
  size_t table_entry(int sequence, int index) const {
    return static_cast<size_t>(sequence) * chunks_per_sequence() + index;
  }
  size_t table_entries() const { return table_entry(sequences, 0); }
  int chunks() const {
    return live_tokens > 0 ? ceil_div(live_tokens, kChunkTokens) : sequences * chunks_per_sequence();
  }
  // The chunks that have their index on the device, which bounds those of all sequences together.
  int index_slots() const {
    return paged() && running_tokens > 0 ? std::min(chunks(), ceil_div(running_tokens, kChunkTokens)) : chunks();
  }
  // Whether a chunk takes its index along to the host, because it may lose its slot.
  bool pages_index() const { return index_slots() < chunks(); }
  // A span may begin and end in the middle of a chunk.
  int open_chunks() const { return std::min(index_slots(), step_rows / kChunkTokens + 2 * sequences); }
};

}  // namespace tidepool
