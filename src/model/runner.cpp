#include "model/runner.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "base/assert.h"
#include "device/backend.h"
#include "model/mixers/kv_scales.h"

namespace tidepool {
namespace {

// A drafter shares its target's workspace.
Footprint plan_device(const Backend& backend, const Model& model, LayerRange range, bool with_drafter,
                      const StepLimits& limits) {
  Footprint footprint;
  if (!range.empty()) Stage::plan(backend, model, range, limits, footprint);
  if (with_drafter) DraftModel::plan(backend, *model.drafter, limits, footprint);
  return footprint;
}

StepInput input_drawing(std::span<const SampleRow> samples, std::span<const LogitEdit> edits, DrawTime time) {
  StepInput input{.edits = edits};
  (time == DrawTime::within_step ? input.samples : input.deferred_samples) = samples;
  return input;
}

}  // namespace

Runner::Runner(Model model, std::span<const Placement> placements, const StepLimits& limits, const Progress& progress,
               int threads)
    : model_(std::move(model)), limits_(limits), kv_(limits.kv), lengths_(limits.kv.sequences) {
  choose_kv_scales(model_, threads);
  if (model_.drafter) choose_kv_scales(*model_.drafter, threads);
  const bool last_is_empty = placements.size() > 1 && placements.back().end == placements.rbegin()[1].end;
  Device* of_drafter = !model_.drafter ? nullptr : last_is_empty ? placements.back().device : placements.front().device;
  int first = 0;
  for (const auto& [device, end] : placements) {
    const LayerRange range{std::exchange(first, end), end};
    if (!range.empty()) {
      LayerStack& layers = stages_.emplace_back(std::make_unique<Stage>(*device, model_, range, limits))->layers();
      stacks_.push_back(&layers);
      layers.weights().load(progress, "loading weights");
    }
    device->reserve(plan_device(device->backend(), model_, range, device == of_drafter, limits).ops);
  }
  TIDEPOOL_ASSERT(first == std::ssize(model_.layers));
  if (of_drafter != nullptr) {
    TIDEPOOL_ASSERT(placements.size() == 1 || !model_.drafter->feature_taps);
    drafter_ = DraftModel::create({.device = *of_drafter,
                                   .model = *model_.drafter,
                                   .target = stages_.front()->layers(),
                                   .kv = kv_,
                                   .target_limits = limits});
    stacks_.push_back(&drafter_->layers());
    drafter_->layers().weights().load(progress, "loading the drafter");
  }
  for (LayerStack* stack : stacks_) {
    stack->state().reserve_slots();
    if (KvCache* cache = stack->attention().cache()) kv_.add(*cache);
  }
}

MemoryUse Runner::plan_memory(const DeviceOptions& device, const Model& model, LayerRange range, bool with_drafter,
                              const StepLimits& limits) {
  auto [memory, ops] = plan_device(device.backend(), model, range, with_drafter, limits);
  memory.scratch_bytes += device.backend().workspace_bytes(device, ops);
  return memory;
}

void Runner::forward(std::span<const SequenceInput> sequences, std::span<const SampleRow> samples,
                     std::span<const LogitEdit> edits, const Tap* tap) {
  run_step({.samples = samples, .edits = edits, .tap = tap}, sequences);
}

void Runner::forward(std::span<const SequenceInput> sequences, std::span<const SampleRow> samples,
                     std::span<const LogitEdit> edits, DrawTime time) {
  run_step(input_drawing(samples, edits, time), sequences);
}

Token Runner::forward_sample(const SampleRow& sample, std::span<const LogitEdit> edits, DrawTime time) {
  TIDEPOOL_ASSERT(stacks_.size() == 1 && rows_.size() == 1 && spans_.front().kind == SpanKind::reply);
  const Token any = 0;
  const SequenceInput row{.sequence = spans_.front().sequence,
                          .kind = SpanKind::reply,
                          .tokens = {&any, 1},
                          .pinned_tokens = spans_.front().pinned_tokens};
  StepInput input = input_drawing({&sample, 1}, edits, time);
  input.takes_sample = true;
  run_step(std::move(input), {&row, 1});
  return sampler().read_fed_back();
}

void Runner::run_step(StepInput input, std::span<const SequenceInput> sequences) {
  for (const SequenceInput& added : sequences) {
    int& length = lengths_.at(added.sequence);
    input.batch.add(added.kind, added.sequence, length + added.skipped, added.tokens, added.parents);
    if (added.kind != SpanKind::draft) length += added.skipped + static_cast<int>(added.tokens.size());
    TIDEPOOL_ASSERT(limits_.kv.pins || added.pinned_tokens == 0);
    input.batch.pin_last_span(added.pinned_tokens);
    if (added.sparse) input.batch.make_last_span_sparse();
    const Span& span = input.batch.spans().back();
    const int end = span.first_row + span.rows;
    const int outputs = span.kind == SpanKind::prompt ? added.outputs : span.rows;
    TIDEPOOL_ASSERT(outputs <= span.rows &&
                    end <= (span.kind == SpanKind::prompt ? limits_.kv.step_rows : limits_.kv.generated_rows));
    for (int row = end - outputs; row < end; ++row) input.output_rows.push_back(row);
  }
  for (const Row& row : input.batch.rows()) TIDEPOOL_ASSERT(row.token >= 0 && row.token < model_.vocabulary);
  outputs_ = static_cast<int>(input.output_rows.size());
  const std::span<const SampleRow> samples = input.all_samples();
  TIDEPOOL_ASSERT(outputs_ <= limits_.output_rows && (samples.empty() || std::ssize(samples) == outputs_));
  TIDEPOOL_ASSERT(input.edits.size() <= samples.size() * kMaxEditsPerRow);

  rows_ = input.batch.rows();
  spans_ = input.batch.spans();
  run_stages(input);
  if (drafter_) drafter_->follow(rows_, spans_);
  for (const Span& span : spans_) {
    if (span.kind != SpanKind::draft) keep(span.sequence, lengths_[span.sequence]);
  }
}

void Runner::accept(int sequence, uint64_t rows) {
  const auto span = std::ranges::find(spans_, sequence, &Span::sequence);
  TIDEPOOL_ASSERT(limits_.accepts_drafts && span != spans_.end() && span->kind == SpanKind::draft &&
                  span->start == length(sequence));
  const AcceptedPath path{*span, rows};
  for (const auto& stage : stages_) stage->layers().accept(path);
  if (drafter_) drafter_->accept(rows_, path);
  keep(sequence, span->start + std::popcount(rows));
}

void Runner::run_stages(const StepInput& input) {
  kv_.open(input.batch.spans());
  if (drafter_) drafter_->load();
  LayerObserver* observer = drafter_ ? drafter_->observer() : nullptr;
  const Stage* previous = nullptr;
  for (const auto& stage : stages_) stage->forward(input, std::exchange(previous, stage.get()), observer);
}

void Runner::keep(int sequence, int length) {
  lengths_[sequence] = length;
  kv_.allocator().keep(sequence, length);
}

void Runner::prepare_draw(int row, const SampleRow& sample, std::span<const LogitEdit> edits) {
  TIDEPOOL_ASSERT(row < limits_.output_rows && edits.size() <= kMaxEditsPerRow);
  const StepInput input = input_drawing({&sample, 1}, edits, DrawTime::after_step);
  sampler().defer(stages_.back()->layers().upload(input), row);
}

void Runner::relocate_keys(int sequence, std::span<const MovedToken> moved) {
  TIDEPOOL_ASSERT(limits_.moves_text && std::ssize(moved) <= limits_.kv.step_rows);
  StepInput input;
  input.batch.add(SpanKind::prompt, sequence, lengths_.at(sequence), std::vector<Token>(moved.size()));
  kv_.open(input.batch.spans());
  if (drafter_) drafter_->load();
  for (LayerStack* stack : stacks_) stack->relocate_keys(input, moved);
}

std::vector<float> Runner::weigh_tokens(int sequence, std::span<const MovedToken> moved,
                                        std::span<const Token> question) {
  const int start = length(sequence);
  while (!moved.empty()) {
    const int rows = std::min(static_cast<int>(moved.size()), limits_.kv.step_rows);
    relocate_keys(sequence, moved.first(rows));
    keep(sequence, length(sequence) + rows);
    moved = moved.subspan(rows);
  }
  // These very chunks may have used up what can be pinned.
  std::vector<float> weights = kv_.any_pageable() ? std::vector<float>() : weigh_relocated(sequence, 0, question);
  keep(sequence, start);
  return weights;
}

std::vector<float> Runner::weigh_relocated(int sequence, int skipped, std::span<const Token> question) {
  std::vector<float> weights = weigh(sequence, length(sequence) + skipped, question, all_layers(model_));
  weights.resize(weights.size() - question.size());
  return weights;
}

std::vector<float> Runner::read_and_weigh(int sequence, std::span<const Token> tokens, LayerRange layers) {
  std::vector<float> weights = weigh(sequence, length(sequence), tokens, layers);
  keep(sequence, static_cast<int>(weights.size()));
  return weights;
}

std::vector<float> Runner::weigh(int sequence, int start, std::span<const Token> tokens, LayerRange layers) {
  TIDEPOOL_ASSERT(std::ssize(tokens) <= std::min(kMaxWeighingRows, limits_.kv.step_rows));
  StepInput input{.weighed_layers = layers};
  input.batch.add(SpanKind::prompt, sequence, start, tokens);
  run_stages(input);
  std::vector<float> weights(start + tokens.size());
  for (const auto& stage : stages_) stage->layers().attention().add_token_weights(weights);
  return weights;
}

void Runner::free_weights() {
  for (const auto& stage : stages_) stage->layers().weights().free();
}

void Runner::load_weights() {
  for (const auto& stage : stages_) stage->layers().weights().load();
}

void Runner::synchronize() {
  for (LayerStack* stack : stacks_) stack->device().synchronize();
}

Snapshot Runner::snapshot(int sequence) {
  if (drafter_) drafter_->catch_up(sequence);
  Snapshot saved{lengths_[sequence]};
  for (LayerStack* stack : stacks_) {
    SequenceState& state = stack->state();
    state.save(sequence, saved.states.emplace_back(state.sequence_bytes()));
  }
  synchronize();
  return saved;
}

void Runner::rewind(int sequence, const Snapshot& to) {
  TIDEPOOL_ASSERT(to.length <= lengths_[sequence] && (to.length == 0 || !to.states.empty() || !stateful()));
  if (drafter_) drafter_->forget(sequence, to.length);
  keep(sequence, to.length);
  for (size_t i = 0; i < stacks_.size(); ++i) {
    SequenceState& state = stacks_[i]->state();
    if (to.states.empty()) {
      state.clear(sequence);
    } else {
      state.restore(sequence, to.states[i]);
    }
  }
}

void Runner::resume(int sequence, std::span<const int32_t> chunks, int length, std::optional<int> slot) {
  TIDEPOOL_ASSERT(std::ssize(chunks) == ceil_div(length, kChunkTokens) && (slot || length == 0 || !stateful()));
  rewind(sequence, {});
  kv_.allocator().attach(sequence, chunks);
  lengths_[sequence] = length;
  if (!slot) return;
  for (LayerStack* stack : stacks_) stack->state().restore(sequence, stack->state().slot(*slot));
}

bool Runner::prepare_slots(int count, const Wakeup& wakeup) {
  bool ready = true;
  for (LayerStack* stack : stacks_) ready &= stack->state().prepare_slots(count, wakeup);
  return ready;
}

bool Runner::reserve_slot(int slot) {
  return std::ranges::all_of(stacks_, [slot](LayerStack* stack) { return stack->state().reserve_slot(slot); });
}

void Runner::save_state(int sequence, int slot) {
  for (LayerStack* stack : stacks_) stack->state().save(sequence, stack->state().slot(slot));
}

std::vector<std::span<std::byte>> Runner::slot_parts(int slot) {
  synchronize();
  std::vector<std::span<std::byte>> parts;
  for (LayerStack* stack : stacks_) parts.push_back(stack->state().slot(slot));
  return parts;
}

size_t Runner::state_bytes() const {
  size_t bytes = 0;
  for (LayerStack* stack : stacks_) bytes += stack->state().sequence_bytes();
  return bytes;
}

void Runner::set_recall(const Recall& recall) {
  for (const auto& stage : stages_) {
    if (KvCache* cache = stage->layers().attention().cache()) cache->set_recall(recall);
  }
}

PagingStats Runner::read_stats() {
  PagingStats total;
  for (const auto& stage : stages_) {
    if (KvCache* cache = stage->layers().attention().cache()) total += cache->read_stats();
    total += stage->layers().weights().read_stats();
  }
  return total;
}

}  // namespace tidepool
