#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "kv/paging_stats.h"
#include "kv/recall/page_pool.h"
#include "kv/recall/rank_data.h"
#include "kv/store/chunk_store.h"

namespace tidepool {

// The keys and values of some attention layers on one device, for all sequences. A step is open(), the ops, keep().
class KvCache {
 public:
  KvCache(Device& device, std::vector<AttentionShape> layers, const KvConfig& config);

  static void add_memory(std::span<const AttentionShape> layers, const KvConfig& config, MemoryUse& use);

  // Makes room on the device for the rows of these spans. A chunk that others hold too is copied before it changes.
  void open(std::span<const Span> spans);
  // The free chunks that open() takes to write a sequence's tokens from `start` up to `end`.
  int chunks_needed(int sequence, int start, int end) const;

  // Drops a sequence's tokens from `length` on, and sends the chunks that are now full to the host.
  void keep(int sequence, int length);

  // Gives an empty sequence these chunks, which the prefix cache holds.
  void attach(int sequence, std::span<const int32_t> chunks);
  std::span<const int32_t> chunks(int sequence) const;

  // For the prefix cache. A new chunk is to be filled through parts().
  void retain(int chunk);
  int create_retained() { return store_.create_cached(); }
  void release(int chunk, Holder holder);
  // All that belongs to a chunk, in any kind of memory: its keys and values, then its sections.
  std::vector<std::span<std::byte>> parts(int chunk);

  const ChunkStore& store() const { return store_; }
  Device& device() { return device_; }
  KvLayer layer(int index);

  // Stores the step's keys and values. Fills in `append.key_magnitudes`.
  void store_rows(int index, AppendArgs& append);
  // Then attends, through the recall policy. `model_layer` counts all layers, on all devices.
  void attend(int model_layer, int index, const AppendArgs& stored, float* out);
  // Whether such a step's drafts had better attend as prompts do, which read the history from the host only once.
  bool streams_drafts(std::span<const Row> rows, std::span<const Span> spans) const;
  // Between a draft's step and keep().
  void accept(const AcceptedPath& path);

  // Under Ranker::summaries, ranks a sequence's full chunks by its last row's queries. Under Ranker::caller, by these.
  void rescore(int sequence, int length);
  void set_scores(int sequence, std::span<const float> scores) {
    if (config_.scored()) ranks_.set_scores(sequence, scores);
  }

  // Another budget, up to the first partial position that the cache was built for.
  void set_recall(const Recall& recall);

  // Tells apart the sets of ops that attend() may call for equal batches. Empty if they cannot be replayed.
  std::optional<int> replay_variant() const;

  PagingStats read_stats();
  // For each of a sequence's chunks, the share of its pages that is on the device.
  std::vector<float> read_residency(int sequence);

 private:
  struct Scratch {
    Scratch(Arena& arena, std::span<const AttentionShape> layers, const KvConfig& config);

    PageChoice choice;
    float* key_magnitudes;
    uint8_t* kept;  // as in AttendArgs
    BlockCounters* block_counters;
  };

  struct Held {
    int chunks = 0;
    int sealed = 0;  // the leading chunks that are on the host
  };

  void make_writable(int sequence, int index);

  Device& device_;
  std::vector<AttentionShape> layers_;
  KvConfig config_;
  ChunkStore store_;
  PagePool pool_;
  MirroredTable<int32_t> chunk_ids_;
  std::vector<Held> held_;  // per sequence
  RankData ranks_;
  DeviceArrays<Scratch> scratch_;
  std::vector<Recall> recalls_;  // all that have been used
  int recall_ = 0;
  uint64_t chunks_out_ = 0;
};

}  // namespace tidepool
