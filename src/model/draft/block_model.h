#pragma once

#include "model/draft/draft_model.h"

namespace tidepool {

// DFlash: one pass over the anchor and a block of mask tokens gives candidates for every masked row.
class BlockDraftModel final : public DraftModel, private LayerObserver {
 public:
  explicit BlockDraftModel(const Setup& setup);

  static void plan(const Backend& backend, const Model& model, const StepLimits& target_limits, Footprint& footprint);

  // With the anchor's. It needs chunks for as many.
  int rows() const { return model().block_filling()->rows; }
  // What may follow `anchor`, which is to be the next token of a sequence of this `length`: [rows() - 1][kTopTokens].
  std::vector<DraftCandidate> draft_block(int sequence, int length, Token anchor);

  void accept(std::span<const Row> /*rows*/, const AcceptedPath& path) override { layers().accept(path); }
  LayerObserver* observer() override { return this; }

 private:
  struct Arrays {
    Arrays(Arena& arena, const Model& model, const StepLimits& limits);

    float* features;             // [step_rows][hidden]
    DraftCandidate* candidates;  // [rows()][kTopTokens]
  };

  static StepLimits limits_for(const Model& model, const StepLimits& target);

  bool observes(int layer) const override;
  void observe(int layer, const Batch& batch) override;

  const BlockOps& target_;
  DeviceArrays<Arrays> arrays_;
};

}  // namespace tidepool
