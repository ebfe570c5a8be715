#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "kv/chunk_allocator.h"
#include "kv/chunk_bytes.h"
#include "kv/paging_stats.h"
#include "kv/recall/page_pool.h"
#include "kv/recall/ranker.h"
#include "kv/recall/sparse_prefill.h"
#include "kv/store/chunk_store.h"
#include "kv/store/index_sections.h"
#include "kv/store/mirrored_table.h"

namespace tidepool {

// The keys and values of some attention layers on one device, for all sequences, and attention to them.
class KvCache final : public ChunkStorage {
 public:
  KvCache(Device& device, std::vector<AttentionShape> layers, const KvConfig& config);

  static void add_memory(std::span<const AttentionShape> layers, const KvConfig& config, MemoryUse& use);

  int reserve(int chunks) override { return store_.reserve(chunks); }
  bool prepare(int chunks, const Wakeup& wakeup) override { return store_.prepare(chunks, wakeup); }
  void create(Chunk chunk, Holder holder) override;
  void destroy(Chunk chunk) override { store_.vacate(chunk.id); }
  void copy(Chunk from, Chunk to) override;
  void seal(Chunk chunk) override;
  void reopen(Chunk chunk) override;
  void load_index(Chunk chunk) override;
  void map(int sequence, int index, Chunk chunk) override;

  // All that belongs to a chunk, in any kind of memory: its keys and values, then its index, layer by layer.
  std::vector<ChunkBytes::Part> parts(Chunk chunk);
  // Of one chunk.
  size_t index_bytes() const { return index_bytes_; }

  const ChunkStore& store() const { return store_; }
  Device& device() { return device_; }
  KvLayer layer(int index);

  // Ops that are enqueued after this see where the chunks are now.
  void publish();
  // Comes before a step's ops. Returns a number that tells apart the sets of ops which attend() may call for equal
  // batches, or nothing if a sequence of the step has a chunk in pageable memory, which only the host can copy.
  std::optional<int> begin_step(std::span<const Span> spans);
  // Stores the step's keys and values.
  void store_rows(int index, const AppendArgs& append);
  // Then attends, through the recall policy. `model_layer` counts all layers, on all devices.
  void attend(int model_layer, int index, const AppendArgs& stored, float* out);
  // Whether such a step's drafts had better attend as prompts do, which read the history from the host only once.
  bool streams_drafts(std::span<const Row> rows, std::span<const Span> spans) const;
  // Keeps a branch of a draft of the last step.
  void accept(const AcceptedPath& path);

  void rescore(const Ranker::Rescoring& request);
  // Another budget, up to the first partial position that the cache was built for.
  void set_recall(const Recall& recall);

  // Both wait for the device. The second gives, for each of these chunks, the share of its pages that is there.
  PagingStats read_stats();
  std::vector<float> read_residency(std::span<const Chunk> chunks);
  // Of its steps since the last call. This waits too.
  UnreadTotals take_unread(int sequence);

 private:
  struct Scratch {
    Scratch(Arena& arena, std::span<const AttentionShape> layers, const KvConfig& config);

    PageChoice choice;
    UnreadTotals* unread_totals;
  };

  void reset_slot(Chunk chunk);
  bool has_pageable_chunk(const Span& span);
  bool may_refill_pool(const Span& span) const;

  Device& device_;
  std::vector<AttentionShape> layers_;
  KvConfig config_;
  size_t index_bytes_;
  ChunkStore store_;
  PagePool pool_;
  MirroredTable<int32_t> slots_;          // [sequence][chunks_per_sequence]
  MirroredTable<ChunkBacking> backings_;  // [index slot]
  std::unique_ptr<Ranker> ranker_;
  std::optional<SparsePrefill> sparse_prefill_;
  IndexSections index_;
  std::vector<std::optional<ChunkBytes::Keys>> section_keys_;  // of those sections that are key codes
  std::vector<bool> sealed_;                                   // per chunk
  DeviceArrays<Scratch> scratch_;
  std::vector<Recall> recalls_;  // all that have been used
  int recall_ = 0;
  bool step_is_pageable_ = false;
  bool step_may_refill_ = false;
  uint64_t chunks_out_ = 0;
};

}  // namespace tidepool
