#include "model/stage_weights.h"

#include "base/error.h"
#include "device/backend.h"
#include "device/transfer.h"

namespace tidepool {
namespace {

template <typename... Cases>
struct Overloaded : Cases... {
  using Cases::operator()...;
};
template <typename... Cases>
Overloaded(Cases...) -> Overloaded<Cases...>;

bool shares_embedding(const Model& model, LayerRange range) {
  return range.begins_model() && range.ends(model) && model.tied();
}

template <typename Visit>
void for_each_weight(auto& model, LayerRange range, const Visit& visit) {
  const WeightVisitor<Visit> to{visit};
  if (model.feature_taps) describe(*model.feature_taps, to);
  if (range.begins_model()) {
    to.optional_weights(model.embedding);
    if (model.token_inputs) describe(*model.token_inputs, to);
  }
  for (int index = range.first; index < range.end; ++index) describe(model.layers[index], to);
  if (range.ends(model)) {
    to.optional_weights(model.output_norm, model.output_norm_bias);
    if (!shares_embedding(model, range)) to.optional_weights(model.head);
  }
}

size_t source_bytes(const ExpertWeights& experts) {
  size_t bytes = 0;
  for (const ExpertSource& expert : experts.source.each) bytes += expert.bytes();
  return bytes;
}

}  // namespace

void StageWeights::plan(const Backend& backend, const Model& model, LayerRange range, const Offload& offload,
                        Footprint& footprint) {
  MemoryUse& use = footprint.memory;
  for_each_weight(model, range,
                  Overloaded{[&](const Linear& linear) {
                               footprint.ops.matrices.push_back(linear.source);
                               use.weights_bytes += backend.matrix_bytes(linear.source) + linear.bias.bytes();
                             },
                             [&](const ExpertWeights& experts) {
                               const ExpertsShape shape{.source = &experts.source, .slots = offload.expert_slots};
                               footprint.ops.experts.push_back(shape);
                               use.weights_bytes += backend.experts_bytes(shape);
                               use.host_weights_bytes += backend.experts_host_bytes(shape);
                             },
                             [&](const auto& constants) { use.weights_bytes += constants.bytes(); }});
  const LayerStream::Bytes streamed = LayerStream::plan_memory(backend, model, offload);
  const size_t moved = streamed.host + (offload.embedding ? backend.matrix_bytes(model.embedding.source) : 0);
  use.weights_bytes = use.weights_bytes + streamed.device - moved;
  use.host_weights_bytes += moved + CpuBlocks::bytes(model, offload.cpu_block_layers(model));
}

void StageWeights::load(const Progress& progress, std::string_view task) {
  size_t done = 0;
  size_t total = 0;
  for_each_weight(
      model_, range_,
      Overloaded{[&](Linear& linear) { total += linear.source.bytes(); },
                 [&](ExpertWeights& experts) { total += source_bytes(experts); }, [](auto& /*constants*/) {}});
  const auto report = [&](size_t bytes) {
    if (progress) progress(task, done += bytes, total);
  };

  if (offload_.streamed > 0)
    stream_.emplace(device_, model_, offload_, [&](const Linear& linear) { report(linear.source.bytes()); });
  if (offload_.embedding) {
    embedding_backing_ = device_.allocate_host(device_.backend().matrix_bytes(model_.embedding.source));
    if (embedding_backing_.location() == Location::pageable)
      fail(
          "the weights that the GPU cannot hold need pinned memory; raise --pinned-memory, or use --target-devices "
          "cuda:0,cpu");
  }
  const auto load_constants = [&](auto& constants) { constants.loaded = upload(device_, constants.values); };
  const auto load_linear = [&](Linear& linear) {
    load_constants(linear.bias);
    if (linear.loaded) return;  // it is streamed
    linear.loaded =
        device_.load_matrix(linear.source, &linear == &model_.embedding ? embedding_backing_.data() : nullptr);
    report(linear.source.bytes());
  };
  const auto load_experts = [&](ExpertWeights& experts) {
    experts.loaded = device_.load_experts(experts.source, {.count = offload_.expert_slots, .heat = experts.heat});
    report(source_bytes(experts));
  };
  for_each_weight(model_, range_, Overloaded{load_linear, load_experts, load_constants});
  if (shares_embedding(model_, range_)) model_.head.loaded = model_.embedding.loaded;
  model_.check_files_unchanged();
  loaded_ = true;
}

void StageWeights::free() {
  loaded_ = false;
  device_.forget_replays();
  stream_.reset();
  embedding_backing_ = {};
  for_each_weight(model_, range_, [](auto& weight) { weight.loaded = {}; });
  if (shares_embedding(model_, range_)) model_.head.loaded = {};
  device_.synchronize();
}

PagingStats StageWeights::read_stats() const {
  PagingStats stats;
  for (int index = range_.first; index < range_.end && loaded_ && offload_.expert_slots > 0; ++index) {
    const std::optional<Mixture>& mixture = model_.layers[index].mixture;
    if (!mixture) continue;
    const ExpertUse use = mixture->experts.loaded->read_use();
    stats += {.experts_chosen = use.chosen, .experts_in = use.missed};
  }
  return stats;
}

}  // namespace tidepool
