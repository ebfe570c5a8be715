#pragma once

#include <map>
#include <optional>
#include <span>
#include <vector>

#include "kv/kv_cache.h"
#include "kv/window_ring.h"
#include "model/mixers/mixer_layers.h"

namespace tidepool {

// Each keeps keys and values: in the chunks or, where a model's sliding windows are short beside them, in a ring.
class AttentionLayers final : public MixerLayers {
 public:
  AttentionLayers(const Model& model, LayerRange range, const StepLimits& limits);

  void size_activations(Activations::Sizes& sizes) const override;
  void plan(Footprint& footprint) const override;
  void allocate(Device& device, SequenceState& state) override;

  std::optional<int> begin_step(const Step& step) override;
  const float* forward(const BlockOps& ops, int layer, const Step& step) override;
  void end_step(const Step& step) override;
  void accept(const AcceptedPath& path) override;

  // Null if no layer keeps chunks.
  KvCache* cache() { return cache_ ? &*cache_ : nullptr; }

  // Stores a batch's keys and values, which lie in `projected` with no queries before them.
  void store(const BlockOps& ops, int layer, const Batch& batch);
  // Gives each row of a batch the keys and values of a stored token. A row's position is how far that moves.
  void relocate_keys(const BlockOps& ops, const Batch& batch, std::span<const int32_t> sources);
  // Adds the attention that each token got in the last step, which must have weighed them.
  void add_token_weights(std::span<float> weights);

 private:
  struct Place {
    bool in_ring;
    int index;  // among the layers of the ring, or of the cache
  };

  struct Scratch {
    Scratch(Arena& arena, const StepLimits& limits);

    int32_t* sources;  // [rows], for relocate_keys(), like the next
    ChunkBacking* source_backings;
    float* token_weights;  // [context]
  };

  KvLayer kv_of(Place place) { return place.in_ring ? ring_->layer(place.index) : cache_->layer(place.index); }
  void project(const BlockOps& ops, int layer, int rows) const;
  void attend(const BlockOps& ops, int layer, const Step& step);
  void observe(const BlockOps& ops, int layer, const Step& step);
  const float* finish_heads(const BlockOps& ops, int layer, int rows) const;

  StepLimits limits_;
  std::map<int, const AttentionMixer*> mixers_;
  std::map<int, Place> places_;
  std::vector<AttentionShape> in_chunks_;
  std::vector<AttentionShape> in_ring_;

  Device* device_ = nullptr;
  std::optional<KvCache> cache_;
  std::optional<WindowRing> ring_;
  std::optional<DeviceArrays<Scratch>> scratch_;
  Batch attending_;  // the open step's rows, as attention to the chunks takes them
};

}  // namespace tidepool
