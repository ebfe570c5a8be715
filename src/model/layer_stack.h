#pragma once

#include <cstdint>
#include <functional>
#include <span>

#include "model/mixers/mixers.h"
#include "model/stage_weights.h"
#include "model/step_uploader.h"

namespace tidepool {

// Reads the residual stream between layers, within the step that computes it.
class LayerObserver {
 public:
  virtual ~LayerObserver() = default;

  virtual bool observes(int layer) const = 0;
  virtual void observe(int layer, const Batch& batch) = 0;
};

// Who runs a step. Equal batches have other ops for each, and they may share a device.
enum class Pass : uint8_t { target, drafter, drafter_continued };

// A range of layers on one device, with their weights, their activations and all that they keep for each sequence.
// This is the forward function. What comes before the first layer and after the last is its owner's.
class LayerStack {
 public:
  // `model` must outlive it. The weights are yet to be loaded, and the device has yet to reserve the planned ops.
  LayerStack(Device& device, Model& model, LayerRange range, const StepLimits& limits);
  LayerStack(const LayerStack&) = delete;
  LayerStack& operator=(const LayerStack&) = delete;

  static void plan(const Backend& backend, const Model& model, LayerRange range, const StepLimits& limits,
                   Footprint& footprint);

  Step upload(const StepInput& input) { return uploader_.upload(input); }
  // Has `enqueue` give all ops of a step, or replays what it gave for an earlier step of the same shape.
  void run(const Step& step, Pass pass, const std::function<void()>& enqueue);
  // For `enqueue`: takes the residual stream through the layers. Returns its output rows, [outputs][hidden], or null
  // if there are none or the model goes on.
  const float* forward(const Step& step, LayerObserver* observer = nullptr);

  // Keeps a branch of a draft of the last step.
  void accept(const AcceptedPath& path);
  // Fills a step of one prompt span with the keys and values of a stored token for each of its rows.
  void relocate_keys(StepInput input, std::span<const MovedToken> moved);

  const BlockOps& ops() const { return ops_; }
  Device& device() const { return ops_.device; }
  StageWeights& weights() { return weights_; }
  SequenceState& state() { return state_; }
  AttentionLayers& attention() { return mixers_.attention; }

 private:
  void mix(int index, const Step& step);
  float* select_outputs(const Step& step);

  LayerRange range_;
  StageWeights weights_;
  StepUploader uploader_;
  SequenceState state_;
  Mixers mixers_;
  DeviceArrays<Activations> activations_;
  BlockOps ops_;
};

}  // namespace tidepool
