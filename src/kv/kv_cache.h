#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "kv/chunk_store.h"
#include "kv/page_pool.h"
#include "kv/paging_stats.h"

namespace tidepool {

// The keys and values of some attention layers on one device, for all sequences. A step is open(), the ops, keep().
class KvCache {
 public:
  KvCache(Device& device, std::vector<AttentionShape> layers, const KvConfig& config);

  static void add_memory(std::span<const AttentionShape> layers, const KvConfig& config, MemoryUse& use);

  // Makes room on the device for the rows of these spans.
  void open(std::span<const Span> spans);

  // Drops a sequence's tokens from `length` on, and sends the chunks that are now full to the host.
  void keep(int sequence, int length);

  KvLayer layer(int index);

  // Stores the step's keys and values and attends, through the recall policy. Fills in the parts of `append` that
  // belong to the cache.
  void attend(int index, AppendArgs append, float* out);

  // Another budget, up to the first partial position that the cache was built for.
  void set_recall(const Recall& recall);

  // Tells apart the sets of ops that attend() may call for equal batches. Empty if they cannot be replayed.
  std::optional<int> replay_variant() const;

  PagingStats read_stats();

 private:
  struct Scratch {
    Scratch(Carver& carver, std::span<const AttentionShape> layers, const KvConfig& config);

    PageChoice choice;
    float* key_magnitudes;
  };

  struct Held {
    int chunks = 0;
    int sealed = 0;  // the leading chunks that are on the host
  };

  size_t table_entry(int sequence, int index) const;

  Device& device_;
  std::vector<AttentionShape> layers_;
  KvConfig config_;
  ChunkStore store_;
  PagePool pool_;
  MirroredTable<int32_t> chunk_ids_;
  std::vector<Held> held_;       // per sequence
  std::vector<Buffer> indexes_;  // per layer
  Carved<Scratch> scratch_;
  std::vector<Recall> recalls_;  // all that have been used
  int recall_ = 0;
  uint64_t chunks_out_ = 0;
};

}  // namespace tidepool
