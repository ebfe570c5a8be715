#include "model/mixers/attention_layers.h"

#include <fmt/core.h>

#include <algorithm>

#include "device/transfer.h"

namespace tidepool {
namespace {

int row_size(const AttentionMixer& mixer) { return Projections{.gated = mixer.gated}.row_size(mixer.shape); }

AppendArgs append_args(const BlockOps& ops, const AttentionMixer& mixer, const KvLayer& kv, const Batch& batch) {
  return {.kv = kv,
          .batch = batch,
          .projections = {.data = ops.rows.projected, .gated = mixer.gated},
          .query_norm = mixer.query_norm.data(),
          .key_norm = mixer.key_norm.data(),
          .epsilon = ops.model.epsilon,
          .norms_values = mixer.norms_values,
          .rope = mixer.rope.with_magnitude(mixer.rope.magnitude),
          .key_offset = mixer.key_offset.data(),
          .score_scale = mixer.score_scale,
          .queries = ops.rows.queries};
}

// `projected` says what the rows hold.
void scale_keys_and_values(const BlockOps& ops, const AttentionMixer& mixer, const AttentionShape& projected,
                           int rows) {
  const Projections layout{.gated = mixer.gated};
  for (const auto& [first, factor] : {std::pair(layout.keys_offset(projected), mixer.key_scale),
                                      std::pair(layout.values_offset(projected), mixer.value_scale)}) {
    if (factor == 1) continue;
    ops.device.scale({.values = ops.rows.projected + first,
                      .rows = rows,
                      .width = projected.kv_heads * projected.head_size,
                      .stride = layout.row_size(projected),
                      .factor = factor});
  }
}

}  // namespace

std::string AttentionMixer::summary() const {
  return fmt::format("attention, {} query and {} KV heads of {}{}", shape.heads, shape.kv_heads, shape.head_size,
                     shape.window > 0 ? fmt::format(", window {}", shape.window) : "");
}

AttentionLayers::Scratch::Scratch(Arena& arena, const StepLimits& limits)
    : sources(arena.take<int32_t>(limits.moves_text ? limits.kv.step_rows : 0)),
      source_backings(arena.take<ChunkBacking>(limits.moves_text ? limits.kv.step_rows : 0)),
      token_weights(arena.take<float>(limits.moves_text || limits.weighs_tokens ? limits.kv.context : 0)) {}

AttentionLayers::AttentionLayers(const Model& model, LayerRange range, const StepLimits& limits)
    : limits_(limits), mixers_(find_mixers<AttentionMixer>(model, range)) {
  for (const auto& [layer, mixer] : mixers_) {
    if (mixer->kv_layer) {
      places_[layer] = places_.at(*mixer->kv_layer);
      continue;
    }
    std::vector<AttentionShape>& shapes = model.in_ring(*mixer) ? in_ring_ : in_chunks_;
    places_[layer] = {.in_ring = model.in_ring(*mixer), .index = static_cast<int>(shapes.size())};
    shapes.push_back(mixer->shape);
  }
}

void AttentionLayers::size_activations(Activations::Sizes& sizes) const {
  const size_t rows = limits_.rows();
  for (const auto& [layer, mixer] : mixers_) {
    const AttentionShape& shape = mixer->shape;
    sizes.projected.raise(rows, row_size(*mixer));
    sizes.projected.raise(limits_.kv.step_rows, Projections().row_size(shape.without_queries()));
    sizes.queries.raise(rows, static_cast<size_t>(shape.heads) * shape.head_size);
    sizes.mixed.raise(rows, static_cast<size_t>(shape.heads) * shape.head_size);
    sizes.branch.raise(rows, mixer->output_gate.outputs());
    if (mixer->narrow_head) sizes.branch.raise(rows, row_size(*mixer) / shape.head_size * *mixer->narrow_head);
  }
}

void AttentionLayers::plan(Footprint& footprint) const {
  for (const auto& [layer, mixer] : mixers_) footprint.ops.attention.push_back(mixer->shape);
  if (!in_chunks_.empty()) KvCache::add_memory(in_chunks_, limits_.kv, footprint.memory);
  if (!in_ring_.empty()) {
    WindowRing::add_memory(in_ring_, limits_.kv, footprint.memory);
    SequenceState::plan(WindowRing::ring_bytes(in_ring_, limits_.kv), limits_, footprint.memory);
  }
  footprint.memory.scratch_bytes += DeviceArrays<Scratch>::bytes(limits_);
}

void AttentionLayers::allocate(Device& device, SequenceState& state) {
  device_ = &device;
  if (!in_chunks_.empty()) cache_.emplace(device, in_chunks_, limits_.kv);
  if (!in_ring_.empty())
    ring_.emplace(device, in_ring_, limits_.kv, state.add(WindowRing::ring_bytes(in_ring_, limits_.kv)));
  scratch_.emplace(device, limits_);
}

std::optional<int> AttentionLayers::begin_step(const Step& step) {
  const BatchBuilder& host = step.input.batch;
  if (ring_) ring_->open(host.spans());
  if (step.input.weighed_layers) {
    const Span& span = host.spans().front();
    device_->fill((*scratch_)->token_weights, 0, (span.start + span.rows) * sizeof(float));
  }
  attending_ = step.batch;
  if (!cache_) return 0;
  const std::optional<int> variant = cache_->begin_step(host.spans());
  if (!cache_->streams_drafts(host.rows(), host.spans())) return variant;
  attending_ = {.rows = step.batch.rows, .spans = step.batch.spans, .row_count = step.rows(), .prompts = host.spans()};
  return std::nullopt;
}

const float* AttentionLayers::forward(const BlockOps& ops, int layer, const Step& step) {
  project(ops, layer, step.rows());
  attend(ops, layer, step);
  observe(ops, layer, step);
  return finish_heads(ops, layer, step.rows());
}

// Leaves whole heads in `projected`, with keys and values as they are to be stored.
void AttentionLayers::project(const BlockOps& ops, int layer, int rows) const {
  const AttentionMixer& mixer = *mixers_.at(layer);
  const AttentionShape& shape = mixer.shape;
  ops.project_mixer_input(ops.model.layers[layer], rows, mixer.narrow_head ? ops.rows.branch : ops.rows.projected);
  if (mixer.narrow_head) {
    ops.device.resize_rows({.in = ops.rows.branch,
                            .rows = rows * (shape.heads + 2 * shape.kv_heads),
                            .in_width = *mixer.narrow_head,
                            .out_width = shape.head_size,
                            .out = ops.rows.projected});
  }
  if (!mixer.kv_layer) scale_keys_and_values(ops, mixer, shape, rows);
}

void AttentionLayers::attend(const BlockOps& ops, int layer, const Step& step) {
  const AttentionMixer& mixer = *mixers_.at(layer);
  const Place place = places_.at(layer);
  AppendArgs append = append_args(ops, mixer, kv_of(place), step.batch);
  if (mixer.kv_layer) {
    AppendArgs queries = append;
    queries.kv.shape = append.kv.shape.without_keys();
    ops.device.append(queries);
  } else if (place.in_ring) {
    ops.device.append(append);
  } else {
    cache_->store_rows(place.index, append);
  }

  if (place.in_ring) {
    ops.device.attend({.kv = append.kv,
                       .batch = step.batch,
                       .queries = append.queries,
                       .projections = append.projections,
                       .out = ops.rows.mixed});
  } else {
    append.batch = mixer.sees_block && step.input.bidirectional ? step.bidirectional : attending_;
    cache_->attend(mixer.kv_layer.value_or(layer), place.index, append, ops.rows.mixed);
  }
}

// What the step asks to know of this layer, while its projections and queries are there.
void AttentionLayers::observe(const BlockOps& ops, int layer, const Step& step) {
  const AttentionMixer& mixer = *mixers_.at(layer);
  const Place place = places_.at(layer);
  const std::optional<LayerRange>& weighed = step.input.weighed_layers;
  if (weighed && weighed->contains(layer) && !place.in_ring && !mixer.kv_layer) {
    const Span& span = step.batch.prompts.front();
    ops.device.weigh_tokens({.kv = kv_of(place),
                             .sequence = span.sequence,
                             .tokens = span.start + span.rows,
                             .rows = span.rows,
                             .queries = ops.rows.queries,
                             .weights = (*scratch_)->token_weights});
  }
  if (const Tap* tap = step.input.tap; tap != nullptr && std::ranges::binary_search(tap->layers, layer))
    tap->read(layer, download(ops.device, ops.rows.projected, static_cast<size_t>(step.rows()) * row_size(mixer)));
}

// Undoes what project() did to the values, and applies the output gate.
const float* AttentionLayers::finish_heads(const BlockOps& ops, int layer, int rows) const {
  const AttentionMixer& mixer = *mixers_.at(layer);
  const int width = mixer.shape.heads * mixer.shape.head_size;
  float* mixed = ops.rows.mixed;
  if (mixer.value_scale != 1)
    ops.device.scale({.values = mixed, .rows = rows, .width = width, .stride = width, .factor = 1 / mixer.value_scale});
  if (const Linear& gate = mixer.output_gate; gate.present()) {
    ops.project(gate, ops.rows.residual, rows, ops.model.layers[layer].mixer_norm, ops.rows.branch);
    ops.device.gate({.activation = Activation::softplus,
                     .gates = ops.rows.branch,
                     .rows = rows,
                     .width = width,
                     .repeat = width / gate.outputs(),
                     .values = mixed,
                     .value_stride = width,
                     .out = mixed});
  }
  if (!mixer.narrow_head) return mixed;
  ops.device.resize_rows({.in = mixed,
                          .rows = rows * mixer.shape.heads,
                          .in_width = mixer.shape.head_size,
                          .out_width = *mixer.narrow_head,
                          .out = ops.rows.queries});
  return ops.rows.queries;
}

void AttentionLayers::end_step(const Step& step) {
  for (const Span& span : step.input.batch.spans()) {
    if (ring_ && span.kind != SpanKind::draft) ring_->close(span.sequence, span.start + span.rows);
  }
}

void AttentionLayers::accept(const AcceptedPath& path) {
  if (cache_) cache_->accept(path);
  if (ring_) ring_->accept(path);
}

void AttentionLayers::store(const BlockOps& ops, int layer, const Batch& batch) {
  const AttentionMixer& mixer = *mixers_.at(layer);
  AppendArgs append = append_args(ops, mixer, kv_of(places_.at(layer)), batch);
  append.kv.shape = append.kv.shape.without_queries();
  scale_keys_and_values(ops, mixer, append.kv.shape, batch.row_count);
  ops.device.append(append);
}

// Rotations add up, so append() re-rotates a stored key if it is told that the shift is its position.
void AttentionLayers::relocate_keys(const BlockOps& ops, const Batch& batch, std::span<const int32_t> sources) {
  if (!cache_) return;
  // A cached chunk may have no index slot, so each row brings its source's backing along.
  std::vector<int32_t> tokens;
  std::vector<ChunkBacking> backings;
  for (const int32_t source : sources) {
    tokens.push_back(static_cast<int32_t>(backings.size()) * kChunkTokens + source % kChunkTokens);
    backings.push_back(cache_->store().backing(source / kChunkTokens));
  }
  ops.device.copy((*scratch_)->sources, tokens.data(), tokens.size() * sizeof(int32_t));
  ops.device.copy((*scratch_)->source_backings, backings.data(), backings.size() * sizeof(ChunkBacking));
  for (const auto& [layer, mixer] : mixers_) {
    if (mixer->kv_layer) continue;
    const Place place = places_.at(layer);
    AppendArgs append{.kv = kv_of(place),
                      .batch = batch,
                      .projections = {.data = ops.rows.projected},
                      .rope = mixer->rope.with_magnitude(1),  // stored keys have it already
                      .key_offset = mixer->key_offset.data()};
    KvLayer stored = append.kv;
    stored.tables = {.backings = (*scratch_)->source_backings};
    ops.device.read_rows({.kv = stored,
                          .sources = (*scratch_)->sources,
                          .rows = batch.row_count,
                          .key_offset = append.key_offset,
                          .out = ops.rows.projected});
    append.kv.shape = append.kv.shape.without_queries();
    cache_->store_rows(place.index, append);
  }
}

void AttentionLayers::add_token_weights(std::span<float> weights) {
  const std::vector<float> own = download(*device_, (*scratch_)->token_weights, weights.size());
  std::ranges::transform(weights, own, weights.begin(), std::plus());
}

}  // namespace tidepool
