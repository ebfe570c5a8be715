#pragma once

#include <vector>

#include "kv/recall/ranker.h"

namespace tidepool {

// A short code of every key, against which each row ranks pages with its own queries. A chunk gets them when it is
// sealed. Those of the layers that KvConfig::max_index_bytes has no room for lie in pinned memory.
class IndexRanker final : public Ranker {
 public:
  IndexRanker(std::span<const AttentionShape> layers, const KvConfig& config);

  void plan(MemoryUse& use) const override;
  void allocate(Device& device) override;

  IndexSections::Array sections(int layer) const override;
  uint8_t* index(int layer) const override;
  void note_chunk(const std::byte* pages, int slot) override;

 private:
  // A layer's codes are [index slot][section_bytes]. One with a sliding window has none.
  struct Codes {
    AttentionShape shape;
    size_t section_bytes;
    bool on_host;
    size_t offset;
  };

  std::vector<Codes> layers_;
  size_t device_bytes_ = 0;
  size_t host_bytes_ = 0;
  Buffer on_device_;
  Buffer on_host_;
  Device* device_ = nullptr;
  Buffer indexed_layers_;
  IndexKeysArgs indexing_;  // of any chunk
};

}  // namespace tidepool
