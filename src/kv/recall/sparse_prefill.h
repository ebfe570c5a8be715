#pragma once

#include <span>
#include <vector>

#include "device/arena.h"
#include "kv/kv_config.h"
#include "kv/store/index_sections.h"

namespace tidepool {

// Chooses the chunks that each block of a prompt's rows attends to, where prefill is approximate.
class SparsePrefill {
 public:
  SparsePrefill(Device& device, std::span<const AttentionShape> layers, const KvConfig& config);

  static void add_memory(std::span<const AttentionShape> layers, const KvConfig& config, MemoryUse& use);

  // A chunk's mean keys in a layer, which are shared, copied, paged and saved with the chunk. It may have none.
  static size_t section_bytes(const AttentionShape& shape, const KvConfig& config);
  IndexSections::Array sections(int layer) const { return means_->layers[layer]; }
  // Follows a layer's append.
  void note_rows(int layer, const AppendArgs& append);
  // Returns the choice as the attend op takes it, or null if all rows attend to everything.
  const uint8_t* choose(int layer, const AppendArgs& stored);

  // Waits for the device.
  BlockCounters read_counters() const;

 private:
  struct Means {
    Means(Arena& arena, std::span<const AttentionShape> shapes, const KvConfig& config);

    std::vector<IndexSections::Array> layers;  // [index slot][kv_heads][head_size] in f16
  };

  struct Choice {
    Choice(Arena& arena, std::span<const AttentionShape> layers, const KvConfig& config);

    uint8_t* kept;  // [query block][kv_heads][chunks_per_sequence]
    BlockCounters* counters;
  };

  uint16_t* means(int layer) const { return reinterpret_cast<uint16_t*>(sections(layer).data); }

  Device& device_;
  Sparsity sparsity_;
  DeviceArrays<Means> means_;
  DeviceArrays<Choice> choice_;
};

}  // namespace tidepool
