#pragma once

#include <optional>

#include "model/layer_stack.h"
#include "model/sampler.h"

namespace tidepool {

// One device's part of the target model: its layers, after the embedding or the stage before. The last stage ends
// with the logits and the sampler.
class Stage {
 public:
  Stage(Device& device, Model& model, LayerRange range, const StepLimits& limits);

  static void plan(const Backend& backend, const Model& model, LayerRange range, const StepLimits& limits,
                   Footprint& footprint);

  // Enqueues a step. Unless this is the first stage, `previous` is the one before, which has run the same step.
  void forward(const StepInput& input, const Stage* previous, LayerObserver* observer);

  LayerStack& layers() { return layers_; }
  const Logits& logits() const { return logits_.value(); }
  Sampler& sampler() { return sampler_.value(); }

 private:
  void receive(const BlockOps& previous, size_t rows);

  LayerStack layers_;
  std::optional<Logits> logits_;
  std::optional<Sampler> sampler_;
};

}  // namespace tidepool
