#include "model/draft/draft_model.h"

#include <algorithm>

#include "model/draft/block_model.h"
#include "model/draft/prediction_head.h"
#include "model/draft/small_model.h"

namespace tidepool {
namespace {

// Calls `use` with the type that runs this model.
auto with_type_for(const Model& model, const auto& use) {
  if (!model.feature_taps) return use(std::type_identity<SmallDraftModel>());
  if (model.block_filling() != nullptr) return use(std::type_identity<BlockDraftModel>());
  return use(std::type_identity<PredictionHead>());
}

}  // namespace

std::unique_ptr<DraftModel> DraftModel::create(const Setup& setup) {
  return with_type_for(setup.model, [&]<typename Kind>(std::type_identity<Kind>) -> std::unique_ptr<DraftModel> {
    return std::make_unique<Kind>(setup);
  });
}

void DraftModel::plan(const Backend& backend, const Model& model, const StepLimits& target_limits,
                      Footprint& footprint) {
  with_type_for(model,
                [&]<typename Kind>(std::type_identity<Kind>) { Kind::plan(backend, model, target_limits, footprint); });
}

DraftModel::DraftModel(const Setup& setup, const StepLimits& limits)
    : kv_(setup.kv),
      layers_(setup.device, setup.model, all_layers(setup.model), limits),
      logits_(setup.device, setup.model, limits) {}

KvConfig DraftModel::cache_beside(const KvConfig& target) {
  const int most = target.paged() ? target.pool_tokens : target.context;
  const int pages = std::max(std::min(target.budget(), most) / kPageTokens - kChunkPages, Recall::kMinRecentPages);
  KvConfig kv = target;
  kv.recall = {.dense = std::min(target.first_partial_position(), most), .recent_pages = pages};
  kv.ranking = Ranking::none;
  kv.pins = false;
  kv.prefill = {};
  return kv;
}

StepLimits DraftModel::limits_beside(const StepLimits& target, const Rows& rows) {
  KvConfig kv = cache_beside(target.kv);
  kv.generated_rows = rows.generated;
  kv.step_rows = std::max(kv.step_rows, rows.generated);
  return {.kv = kv,
          .output_rows = rows.output,
          .saved_states = target.saved_states,
          .moves_text = target.moves_text,
          .computed_rows = rows.computed};
}

void DraftModel::plan_layers(const Backend& backend, const Model& model, const StepLimits& limits,
                             Footprint& footprint) {
  LayerStack::plan(backend, model, all_layers(model), limits, footprint);
  footprint.memory.scratch_bytes += Logits::bytes(model, limits);
}

void DraftModel::run(const StepInput& input, Pass pass, const Ends& ends) {
  load();
  kv_.open(input.batch.spans());
  const Step step = layers_.upload(input);
  layers_.run(step, pass, [&] {
    ends.begin(step);
    const float* outputs = layers_.forward(step);
    if (outputs == nullptr) return;
    logits_.compute(layers_.ops(), ends.head, outputs, step.outputs());
    ends.choose(step);
  });
}

void DraftModel::unload() {
  if (layers_.weights().loaded()) layers_.weights().free();
}

void DraftModel::load() {
  if (!layers_.weights().loaded()) layers_.weights().load();
}

}  // namespace tidepool
