#pragma once

#include "model/draft/draft_model.h"

namespace tidepool {

// Multi-token prediction: a token's embedding and the residual stream of the token before it give the next. The first
// of a chain starts from the target's stream, and each further one from its own.
class PredictionHead final : public ChainDraftModel, private LayerObserver {
 public:
  explicit PredictionHead(const Setup& setup);

  static void plan(const Backend& backend, const Model& model, const StepLimits& target_limits, Footprint& footprint);

  std::vector<Token> draft_chain(int sequence, int length, Token anchor, std::span<const SampleRow> samples) override;

  void follow(std::span<const Row> rows, std::span<const Span> spans) override;
  void accept(std::span<const Row> rows, const AcceptedPath& path) override;
  LayerObserver* observer() override { return this; }

 private:
  struct Arrays {
    Arrays(Arena& arena, const Model& model, const StepLimits& limits);

    float* features;   // [step_rows][hidden]
    float* joined;     // the same: what goes into each of the two projections
    float* predicted;  // [sequences][hidden]: the residual stream of its own last step
  };

  // Where a row finds the stream of the token before it, if that is not in the batch.
  struct Parents {
    const float* rows;  // [sequences][hidden]
    const Constants<float>& norm;
  };

  static StepLimits limits_for(const StepLimits& target);

  bool observes(int layer) const override { return layer == model().feature_taps->taps.front().layer; }
  void observe(int layer, const Batch& batch) override;

  Parents parents_in_target() const { return {.rows = carried_, .norm = target_.model.output_norm}; }
  void join_token_and_parent(const Batch& batch, const Parents& parents, float* out);
  void carry(int sequence, size_t row);
  void copy_row(float* per_sequence, int sequence, const float* row);

  const BlockOps& target_;
  Sampler sampler_;
  DeviceArrays<Arrays> arrays_;
  float* carried_;  // [sequences][hidden]: the target's stream at each one's last token; part of the saved state
};

}  // namespace tidepool
