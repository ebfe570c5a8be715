#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "device/arena.h"
#include "device/device.h"
#include "kv/kv_config.h"

namespace tidepool {

// What ranks pages, on the device as far as it fits: for each chunk and layer a section of key codes or of mean keys,
// which is shared, copied and saved with the chunk; and for each sequence its chunks' scores. Sparse prefill adds a
// section of finer means.
class RankData {
 public:
  RankData(Device& device, std::span<const AttentionShape> layers, const KvConfig& config);

  static void add_memory(std::span<const AttentionShape> layers, const KvConfig& config, MemoryUse& use);

  // As in KvLayer and ChooseArgs. Either may be null.
  uint8_t* index(int layer) const;
  const float* chunk_scores() const { return arrays_->scores; }
  // As in ChooseBlocksArgs.
  const uint16_t* means(int layer) const { return arrays_->layers[layer].means; }

  // Follows a layer's append.
  void summarize(int layer, const AppendArgs& append);

  // Both score a sequence's leading chunks. Those after them, being newer than the choice, rank first.
  void score_by_summaries(std::span<const KvLayer> layers, int sequence, int chunks);
  void set_scores(int sequence, std::span<const float> scores);

  // A chunk's sections, wherever they are.
  std::vector<std::span<std::byte>> sections(int chunk) const;

 private:
  struct Arrays {
    Arrays(Arena& arena, std::span<const AttentionShape> shapes, const KvConfig& config);

    struct Layer {
      size_t section_bytes;
      std::byte* sections;  // [chunk id][section_bytes]; null if they are on the host
      size_t host_offset;
      float* last_queries;  // as in SummarizeArgs, like the means
      size_t mean_values;   // of one chunk
      uint16_t* means;
    };

    std::vector<Layer> layers;
    size_t host_bytes = 0;
    float* scores = nullptr;
  };

  std::byte* sections_of(const Arrays::Layer& layer) const;
  float* reset_scores(int sequence);

  Device& device_;
  KvConfig config_;
  DeviceArrays<Arrays> arrays_;
  Buffer on_host_;
};

}  // namespace tidepool
