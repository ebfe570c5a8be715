#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kv/kv_config.h"
#include "kv/store/mirrored_table.h"

namespace tidepool {

// The keys and values of some sliding-window layers on one device. A sequence has a ring of chunks that just covers the
// longest window, with its chunk i in place i % size. A step may add more than that, so the chunks that it begins are
// written to spare chunks, and enter the ring when it closes.
class WindowRing {
 public:
  // `rings` is [sequences][ring_bytes()]. Whoever owns it may save and restore a sequence's part between steps.
  WindowRing(Device& device, std::span<const AttentionShape> layers, const KvConfig& config, std::byte* rings);

  static size_t ring_bytes(std::span<const AttentionShape> layers, const KvConfig& config);
  static void add_memory(std::span<const AttentionShape> layers, const KvConfig& config, MemoryUse& use);

  // Drops what the last step began and did not close.
  void open(std::span<const Span> spans);
  // The sequence keeps the open step's tokens up to `length`.
  void close(int sequence, int length);
  // The same for a branch of a draft.
  void accept(const AcceptedPath& path);

  KvLayer layer(int index) const;

 private:
  struct Begun {
    int sequence;
    int index;
  };

  size_t table_entry(const Begun& chunk) const;
  int place_in_ring(const Begun& chunk) const { return chunk.sequence * ring_chunks_ + chunk.index % ring_chunks_; }

  Device& device_;
  std::vector<AttentionShape> layers_;
  KvConfig config_;
  int ring_chunks_;
  Buffer spare_;
  MirroredTable<int32_t> chunk_ids_;
  MirroredTable<ChunkBacking> backings_;  // those of the rings, then the spare ones
  std::vector<Begun> begun_;
};

}  // namespace tidepool
