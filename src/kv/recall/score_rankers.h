#pragma once

#include <optional>
#include <vector>

#include "device/arena.h"
#include "kv/recall/ranker.h"

// The rankers under which all layers and heads share one score for each chunk, until the next rescoring.
namespace tidepool {

// The caller gives the scores.
class GivenScores : public Ranker {
 public:
  explicit GivenScores(const KvConfig& config) : config_(config) {}

  void plan(MemoryUse& use) const override;
  void allocate(Device& device) override;

  const float* chunk_scores() const override { return scores_.data<float>(); }
  void rescore(std::span<const KvLayer> layers, const Rescoring& request) override;

 protected:
  // Gives all of a sequence's chunks the top score, and returns where those lie.
  float* reset_scores(int sequence);

  KvConfig config_;
  Device* device_ = nullptr;

 private:
  Buffer scores_;  // [sequence][chunks_per_sequence]
};

// The scores come from a sequence's last queries, against each chunk's mean key.
class SummaryRanker final : public GivenScores {
 public:
  SummaryRanker(std::span<const AttentionShape> layers, const KvConfig& config)
      : GivenScores(config), shapes_(layers.begin(), layers.end()) {}

  void plan(MemoryUse& use) const override;
  void allocate(Device& device) override;

  IndexSections::Array sections(int layer) const override;
  void note_rows(int layer, const AppendArgs& append) override;
  void rescore(std::span<const KvLayer> layers, const Rescoring& request) override;

 private:
  struct Arrays {
    Arrays(Arena& arena, std::span<const AttentionShape> shapes, const KvConfig& config);

    // Both are null in a layer with a sliding window.
    struct Layer {
      int8_t* summaries;    // [index slot][kv_heads][head_size]
      float* last_queries;  // [sequence][heads][head_size]
    };

    std::vector<Layer> layers;
  };

  std::vector<AttentionShape> shapes_;
  std::optional<DeviceArrays<Arrays>> arrays_;
};

}  // namespace tidepool
