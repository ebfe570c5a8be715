#include "model/draft/block_model.h"

#include <algorithm>
#include <numeric>

#include "model/draft/tapped_history.h"

namespace tidepool {

BlockDraftModel::Arrays::Arrays(Arena& arena, const Model& model, const StepLimits& limits)
    : features(arena.take<float>(static_cast<size_t>(limits.kv.step_rows) * model.hidden)),
      candidates(arena.take<DraftCandidate>(static_cast<size_t>(limits.output_rows) * kTopTokens)) {}

BlockDraftModel::BlockDraftModel(const Setup& setup)
    : DraftModel(setup, limits_for(setup.model, setup.target_limits)),
      target_(setup.target.ops()),
      arrays_(setup.device, setup.model, limits_for(setup.model, setup.target_limits)) {}

StepLimits BlockDraftModel::limits_for(const Model& model, const StepLimits& target) {
  const int rows = model.block_filling()->rows;
  return limits_beside(target, {.generated = rows, .output = rows, .computed = rows});
}

void BlockDraftModel::plan(const Backend& backend, const Model& model, const StepLimits& target_limits,
                           Footprint& footprint) {
  const StepLimits limits = limits_for(model, target_limits);
  plan_layers(backend, model, limits, footprint);
  footprint.memory.scratch_bytes += DeviceArrays<Arrays>::bytes(model, limits);
}

std::vector<DraftCandidate> BlockDraftModel::draft_block(int sequence, int length, Token anchor) {
  std::vector<Token> tokens(rows(), model().block_filling()->mask);
  tokens.front() = anchor;
  StepInput input{.output_rows = std::vector<int32_t>(rows()), .bidirectional = true};
  input.batch.add(SpanKind::reply, sequence, length, tokens);
  std::iota(input.output_rows.begin(), input.output_rows.end(), 0);

  const BlockOps& ops = layers().ops();
  const auto embed_block = [&](const Step& step) {
    embed_as_target(ops, target_.model, step.batch, ops.rows.residual);
  };
  const auto find_candidates = [&](const Step& /*step*/) {
    ops.device.top_tokens(
        {.logits = logits().row(0), .rows = rows(), .vocabulary = logits().vocabulary(), .out = arrays_->candidates});
  };
  run(input, Pass::drafter, {.begin = embed_block, .head = target_.model.head, .choose = find_candidates});
  return download(ops.device, arrays_->candidates + kTopTokens, static_cast<size_t>(rows() - 1) * kTopTokens);
}

bool BlockDraftModel::observes(int layer) const {
  return std::ranges::count(model().feature_taps->taps, layer, &FeatureTaps::Tap::layer) > 0;
}

void BlockDraftModel::observe(int layer, const Batch& batch) {
  const std::vector<FeatureTaps::Tap>& taps = model().feature_taps->taps;
  for (const FeatureTaps::Tap& tap : taps) {
    if (tap.layer != layer) continue;
    layers().device().matmul({.matrix = tap.projection.loaded.get(),
                              .in = target_.rows.residual,
                              .rows = batch.row_count,
                              .accumulate = &tap != &taps.front(),
                              .out = arrays_->features});
  }
  if (layer == taps.back().layer) store_history(layers(), arrays_->features, batch);
}

}  // namespace tidepool
