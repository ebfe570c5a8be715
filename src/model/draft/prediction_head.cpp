#include "model/draft/prediction_head.h"

#include <bit>

#include "model/draft/tapped_history.h"

namespace tidepool {

PredictionHead::Arrays::Arrays(Arena& arena, const Model& model, const StepLimits& limits)
    : features(arena.take<float>(static_cast<size_t>(limits.kv.step_rows) * model.hidden)),
      joined(arena.take<float>(static_cast<size_t>(limits.kv.step_rows) * model.hidden)),
      predicted(arena.take<float>(static_cast<size_t>(limits.kv.sequences) * model.hidden)) {}

PredictionHead::PredictionHead(const Setup& setup)
    : ChainDraftModel(setup, limits_for(setup.target_limits)),
      target_(setup.target.ops()),
      sampler_(setup.device, logits(), limits_for(setup.target_limits)),
      arrays_(setup.device, setup.model, limits_for(setup.target_limits)),
      carried_(reinterpret_cast<float*>(layers().state().add(setup.model.hidden * sizeof(float)))) {}

StepLimits PredictionHead::limits_for(const StepLimits& target) {
  return limits_beside(target, {.generated = 1, .output = 1, .computed = 1});
}

void PredictionHead::plan(const Backend& backend, const Model& model, const StepLimits& target_limits,
                          Footprint& footprint) {
  const StepLimits limits = limits_for(target_limits);
  plan_layers(backend, model, limits, footprint);
  Sampler::plan(model, limits, footprint);
  footprint.memory.scratch_bytes += DeviceArrays<Arrays>::bytes(model, limits);
  SequenceState::plan(model.hidden * sizeof(float), limits, footprint.memory);
}

// The rows that this stores are overwritten when the target computes them.
std::vector<Token> PredictionHead::draft_chain(int sequence, int length, Token anchor,
                                               std::span<const SampleRow> samples) {
  float* residual = layers().ops().rows.residual;
  std::vector<Token> chain;
  for (const SampleRow& sample : samples) {
    const bool first = chain.empty();
    const Parents parents = first ? parents_in_target() : Parents{arrays_->predicted, model().output_norm};
    StepInput input{.output_rows = {0}, .samples = {&sample, 1}};
    input.batch.add(SpanKind::reply, sequence, length++, {first ? &anchor : &chain.back(), 1});
    run(input, first ? Pass::drafter : Pass::drafter_continued,
        {.begin = [&](const Step& step) { join_token_and_parent(step.batch, parents, residual); },
         .head = target_.model.head,
         .choose = [&](const Step& step) { sampler_.sample(step); }});
    copy_row(arrays_->predicted, sequence, residual);
    chain.push_back(sampler_.read(1).front());
  }
  return chain;
}

void PredictionHead::follow(std::span<const Row> /*rows*/, std::span<const Span> spans) {
  for (const Span& span : spans) {
    if (span.kind != SpanKind::draft) carry(span.sequence, span.first_row + span.rows - 1);
  }
}

void PredictionHead::accept(std::span<const Row> /*rows*/, const AcceptedPath& path) {
  layers().accept(path);
  carry(path.span.sequence, path.span.first_row + static_cast<int>(std::bit_width(path.rows)) - 1);
}

void PredictionHead::observe(int /*layer*/, const Batch& batch) {
  join_token_and_parent(batch, parents_in_target(), arrays_->features);
  store_history(layers(), arrays_->features, batch);
}

void PredictionHead::join_token_and_parent(const Batch& batch, const Parents& parents, float* out) {
  const BlockOps& ops = layers().ops();
  const FeatureTaps& taps = *model().feature_taps;
  const auto& [tap_norm, token_norm, token_projection] = std::get<NextTokenPrediction>(taps.method);
  ops.device.parent_rows({.batch = batch,
                          .width = model().hidden,
                          .in = target_.rows.residual,
                          .carried = parents.rows,
                          .norm = parents.norm.data(),
                          .epsilon = model().epsilon,
                          .out = arrays_->joined});
  ops.project(taps.taps.front().projection, arrays_->joined, batch.row_count, tap_norm, out);
  embed_as_target(ops, target_.model, batch, arrays_->joined);
  MatmulArgs add_token = ops.projection(token_projection, arrays_->joined, batch.row_count, token_norm, out);
  add_token.accumulate = true;
  ops.device.matmul(add_token);
}

// This row of the target's last step is now the sequence's last.
void PredictionHead::carry(int sequence, size_t row) {
  copy_row(carried_, sequence, target_.rows.residual + row * model().hidden);
}

void PredictionHead::copy_row(float* per_sequence, int sequence, const float* row) {
  const size_t width = model().hidden;
  layers().device().copy(per_sequence + sequence * width, row, width * sizeof(float));
}

}  // namespace tidepool
