#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "device/device.h"
#include "kv/kv_config.h"
#include "kv/store/index_sections.h"

namespace tidepool {

// What a recall policy keeps on one device, to rank the pages between a sequence's first and its newest. This one ranks
// nothing. Making one takes no memory, so the planner makes them too.
class Ranker {
 public:
  // Of the kind that `config` names.
  static std::unique_ptr<Ranker> create(std::span<const AttentionShape> layers, const KvConfig& config);

  virtual ~Ranker() = default;

  // Adds what allocate() takes.
  virtual void plan(MemoryUse& /*use*/) const {}
  virtual void allocate(Device& /*device*/) {}

  // What it keeps of each chunk in a layer. That is shared and paged with the chunk. Only its size is
  // known before allocate().
  virtual IndexSections::Array sections(int /*layer*/) const { return {}; }

  // What the ops read, or null: a layer's key codes, and [sequence][chunks_per_sequence] scores.
  virtual uint8_t* index(int /*layer*/) const { return nullptr; }
  virtual const float* chunk_scores() const { return nullptr; }

  // Follows a layer's append.
  virtual void note_rows(int /*layer*/, const AppendArgs& /*append*/) {}
  // For a chunk on the device that has just been sealed.
  virtual void note_chunk(const std::byte* /*pages*/, int /*slot*/) {}

  struct Rescoring {
    int sequence;
    int chunks;                     // its leading, full ones
    std::span<const float> scores;  // of its leading chunks, under Ranking::caller
  };
  // Chooses anew, where one choice holds for many steps. Later chunks, being newer than the choice, rank first.
  virtual void rescore(std::span<const KvLayer> /*layers*/, const Rescoring& /*request*/) {}
};

}  // namespace tidepool
