#pragma once

#include <cstddef>
#include <cstdint>

#include "device/batch.h"
#include "device/buffer.h"
#include "device/index_format.h"

// Arguments of the ops of an attention layer: append, choose_pages, fetch_pages, choose_blocks, attend. Pointers are to
// device memory unless they say otherwise.
namespace tidepool {

// Where a chunk's bytes are. A chunk that is being written is on the device; one on the host never changes.
struct ChunkBacking {
  std::byte* data;
  Location location;
};

// To the ops, a chunk's id is its index slot. Only the chunks of sequences need one, so no array here grows with the
// prefix cache.
struct ChunkTables {
  const int32_t* ids = nullptr;            // [sequence][chunks_per_sequence]
  const ChunkBacking* backings = nullptr;  // [chunk id]
};

// One layer's view of the chunks of all sequences.
struct KvLayer {
  AttentionShape shape;
  ChunkTables tables;
  ChunkTables host_tables;  // the same in host memory, for copies that the host starts
  int chunks_per_sequence = 0;
  size_t offset = 0;         // of this layer within a chunk
  uint8_t* index = nullptr;  // [chunk id][kv_heads] HeadIndex; null if nothing is ranked
  bool pageable = false;     // some backing is pageable, so ops may wait for the device and cannot be replayed
};

struct Rope {
  const double* turns = nullptr;  // [dimensions / 2]: revolutions per position
  int dimensions = 0;             // the leading ones of a head
  bool adjacent = false;          // pairs are (2j, 2j + 1), not (j, j + dimensions / 2)
  float magnitude = 1;            // multiplies cosine and sine
};

// A row of projections: per query head its values and, if gated, as many gate values; then the keys; then the values.
struct Projections {
  const float* data = nullptr;  // [row_count][row_size]
  bool gated = false;

  constexpr int query_stride(const AttentionShape& s) const { return gated ? 2 * s.head_size : s.head_size; }
  constexpr int keys_offset(const AttentionShape& s) const { return s.heads * query_stride(s); }
  constexpr int values_offset(const AttentionShape& s) const { return keys_offset(s) + s.kv_heads * s.head_size; }
  constexpr int row_size(const AttentionShape& s) const { return values_offset(s) + s.kv_heads * s.head_size; }
};

// Normalises each query and key head, applies RoPE and the rotation, and stores keys and values. With
// no query heads or no KV heads in the shape, the projections lack those.
struct AppendArgs {
  KvLayer kv;
  Batch batch;
  Projections projections;
  const float* query_norm = nullptr;  // [head_size] RMS norm weights, for all heads that there are or for none
  const float* key_norm = nullptr;
  float epsilon = 0;
  bool norms_values = false;  // per head, without weights
  Rope rope;
  // [kv_heads][head_size] or null: taken from every key after RoPE, which changes no softmax.
  const float* key_offset = nullptr;
  float score_scale = 1;
  float* queries = nullptr;  // out: [row_count][heads][head_size], rotated and times score_scale
};

// Which pages a generated row attends to. Below position `dense`, all of them. From there on: the `first_pages`, or
// the pinned ones if they are more; the `recent_pages` that end at its position; and the `ranked_pages` best of those
// between, or as many more as `context_per_budget` asks for. A layer with a window takes the pages that the window
// touches instead.
struct Recall {
  // Enough that a ranked page's chunk was full, and so has its index, before the step or the draft began.
  static constexpr int kMinRecentPages = kMaxDraftDepth / kPageTokens + kChunkPages;

  struct Candidates {
    int begin = 0;
    int end = 0;
    int ranked = 0;  // how many of them are chosen

    constexpr bool empty() const { return begin == end; }
  };

  int dense = 0;
  int recent_pages = 0;
  int ranked_pages = 0;
  int first_pages = kChunkPages;
  float noise_scale = 0;       // how much noise counts beside a page's rank; see ChooseArgs
  float max_log_weight = 0;    // caps the importance weight
  int context_per_budget = 0;  // unless 0, the budget is at least the position divided by this

  constexpr int budget_pages(int position) const {
    const int least = first_pages + recent_pages + ranked_pages;
    const int grown = context_per_budget > 0 ? position / (context_per_budget * kPageTokens) : 0;
    return grown > least ? grown : least;
  }

  // The pages between the first and the recent ones. Empty if the row attends to all.
  constexpr Candidates candidates(int position, int pinned_tokens) const {
    const int pinned_pages = (pinned_tokens + kPageTokens - 1) / kPageTokens;
    const Candidates between{pinned_pages > first_pages ? pinned_pages : first_pages,
                             position / kPageTokens + 1 - recent_pages,
                             budget_pages(position) - first_pages - recent_pages};
    return position >= dense && between.end - between.begin > between.ranked ? between : Candidates{};
  }

  // Of a chosen page whose priority lies `margin` above the lowest chosen one: minus the logarithm of its chance.
  constexpr float log_weight(float noise, float margin) const {
    const float wanted = noise_scale > 0 ? noise - margin / noise_scale : 0;
    return wanted > max_log_weight ? max_log_weight : wanted > 0 ? wanted : 0;
  }

  bool operator==(const Recall&) const = default;
};

// Pages chosen by each generated row. A list ascends, and runs on to the page in which the row itself is stored.
struct PageChoice {
  int32_t* counts = nullptr;              // [generated_rows][kv_heads]
  int32_t* pages = nullptr;               // [generated_rows][kv_heads][capacity]: storage index / kPageTokens
  const std::byte** addresses = nullptr;  // the same shape: where fetch_pages left each page
  int capacity = 0;
  float* log_weights = nullptr;  // the same shape: added to the scores of the page's tokens
  // The same shape, or null. It lets fetch_pages leave its copying to the attend that must then follow, which reads a
  // missing page from its backing and stores it at this address.
  std::byte** slots = nullptr;
  // [generated_rows][heads] or null: the logarithm of the estimated mass of the candidates that were not chosen, or
  // kNotMeasured.
  float* unread = nullptr;
};

inline constexpr float kNotMeasured = 1e30F;

// Over the heads that were measured, of the share of attention that each left unread.
struct UnreadTotals {
  static constexpr float kUnits = 1 << 16;  // in a share of one

  unsigned long long heads;  // the type is that of CUDA's atomics
  unsigned long long units;
};

// A page's noise is minus the logarithm of this. It is the same on every step, so that a drawn page stays in the pool.
// The golden ratio spreads the drawn ones evenly over the text.
constexpr float page_noise_uniform(int layer, int kv_head, int page) {
  const uint32_t turn = static_cast<uint32_t>(page) * 0x9e3779b9U + static_cast<uint32_t>(layer) * 0xc13fa9a9U +
                        static_cast<uint32_t>(kv_head) * 0x91e10da5U;
  return (static_cast<float>(turn >> 9) + 0.5F) * 0x1p-23F;
}

// A page's rank is its estimated share of attention, summed over the query heads of the group. A query q, once for
// each plane and times its share, is rounded to int8 (step = max|q| / 127). A key k stands as it does in the index.
// With mass[h][p] = sum of exp(q_h . k) over page p, the rank is log(sum over h of mass[h][p] / sum over p' of
// mass[h][p']), p' running over the candidates. It stays in the log domain, or a sharp head would round all but one
// page to zero. The choice is a priority sample: a page's priority is its rank plus `noise_scale` times its noise, and
// those of the highest priority are taken, the later among equals. Pages of high rank are sure to be; one that needed
// noise gets an importance weight, and so stands in for the pages like it that had none.
struct ChooseArgs {
  KvLayer kv;
  Batch batch;
  Recall recall;
  const float* queries = nullptr;
  PageChoice choice;  // out: counts, pages, log_weights and unread
  // [sequence][chunks_per_sequence] or null. If given, a page's rank is its chunk's score, and there is no index
  // and the caller sets no noise_scale.
  const float* chunk_scores = nullptr;
  int layer = 0;  // of the model

  constexpr Recall::Candidates candidates(int row) const {
    if (kv.shape.window > 0) return {};
    return recall.candidates(batch.rows[row].position, batch.spans[batch.rows[row].span].pinned_tokens);
  }

  // A sample is enough for a reply's mean, and hardly slows a step. A draft's later rows may never be part of it.
  constexpr bool measures_unread(int row) const {
    constexpr int kOneIn = 7;  // shares no factor with the usual periods of layers
    return choice.unread != nullptr && chunk_scores == nullptr && candidates(row).ranked > 0 &&
           row == batch.spans[batch.rows[row].span].first_row && (layer + batch.rows[row].position) % kOneIn == 0;
  }
};

struct PoolCounters {
  unsigned long long chosen;  // pages in all lists; the type is that of CUDA's atomics
  unsigned long long missed;  // of those, the distinct ones read from the host
};

// One layer's cache of pages whose backing is on the host. Each KV head has its own slots. A page, numbered
// chunk id * kChunkPages + i, is resident if slot_of names a slot and that slot's owner is the page.
struct PoolLayer {
  int slots = 0;               // per KV head; 0 if nothing pages
  std::byte* pages = nullptr;  // [kv_heads][slots][page_bytes]
  int32_t* slot_of = nullptr;  // at chunk id * slot_of_stride + kv head * kChunkPages + i; starts at -1
  int slot_of_stride = 0;
  int32_t* owners = nullptr;    // [kv_heads][slots]; starts at -1
  uint32_t* used_at = nullptr;  // [kv_heads][slots]; starts at 0
  uint32_t* clocks = nullptr;   // [kv_heads]: fetches so far
  PoolCounters* counters = nullptr;
};

// Copies missing pages into the least recently used slots that this step does not need, and writes every chosen
// page's address. Pages on the device, and those for which no slot is left, keep the address of their backing: the pool
// changes where attention reads a page and never whether it does. With choice.slots, a missing page may keep that
// address too.
struct FetchArgs {
  KvLayer kv;
  Batch batch;
  PoolLayer pool;
  PageChoice choice;  // out: addresses and slots
};

// Softmax attention over keys and values as stored. A row sees the stored tokens and its own ancestors, within the
// window. Prompt rows read history on the host through a staging buffer; generated rows read their chosen pages.
struct AttendArgs {
  KvLayer kv;
  Batch batch;
  const float* queries = nullptr;
  Projections projections;  // if gated, the result is multiplied by sigmoid(gate)
  PageChoice choice;        // capacity 0 means every page, which needs all backings on the device
  float* out = nullptr;     // [row_count][heads][head_size]
  // [query block][kv_heads][chunks_per_sequence], up to the end of each sparse run: whether the block sees the chunk.
  // It sees its own. If null, no run is sparse.
  const uint8_t* kept = nullptr;
  // [sequence], if there is a choice.unread. With its importance weights, a row's softmax stands for all its attention.
  UnreadTotals* unread_totals = nullptr;
};

}  // namespace tidepool
