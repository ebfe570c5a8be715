#include "model/runner.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "base/assert.h"
#include "model/mixers/kv_scales.h"

namespace tidepool {
namespace {

// A drafter shares its target's workspace.
OpLimits op_limits(const Model& model, LayerRange range, bool with_drafter, const StepLimits& limits) {
  OpLimits all = Stage::op_limits(model, range, limits);
  if (!with_drafter) return all;
  const OpLimits own =
      Stage::op_limits(*model.drafter, all_layers(*model.drafter), DraftRunner::limits_for(*model.drafter, limits));
  all.rows = std::max(all.rows, own.rows);
  all.generated_rows = std::max(all.generated_rows, own.generated_rows);
  all.vocabulary = std::max(all.vocabulary, own.vocabulary);
  all.matrices.insert(all.matrices.end(), own.matrices.begin(), own.matrices.end());
  all.attention.insert(all.attention.end(), own.attention.begin(), own.attention.end());
  all.delta.insert(all.delta.end(), own.delta.begin(), own.delta.end());
  all.experts.insert(all.experts.end(), own.experts.begin(), own.experts.end());
  return all;
}

}  // namespace

Runner::Runner(Model model, std::span<const Placement> placements, const StepLimits& limits, const Progress& progress,
               int threads)
    : model_(std::move(model)), limits_(limits), lengths_(limits.kv.sequences) {
  choose_kv_scales(model_, threads);
  if (model_.drafter) choose_kv_scales(*model_.drafter, threads);
  const Placement* of_drafter = nullptr;
  if (model_.drafter)
    of_drafter = placements.size() > 1 && placements.back().end == placements.rbegin()[1].end ? &placements.back()
                                                                                              : placements.data();
  int first = 0;
  for (const Placement& placement : placements) {
    const LayerRange range{std::exchange(first, placement.end), placement.end};
    if (range.end > range.first)
      holders_.push_back(
          stages_.emplace_back(std::make_unique<Stage>(*placement.device, model_, range, limits, progress)).get());
    placement.device->reserve(op_limits(model_, range, &placement == of_drafter, limits));
  }
  TIDEPOOL_ASSERT(first == std::ssize(model_.layers));
  if (of_drafter != nullptr) {
    TIDEPOOL_ASSERT(placements.size() == 1 || !model_.drafter->bridge);
    drafter_ =
        std::make_unique<DraftRunner>(*of_drafter->device, *model_.drafter, *stages_.front(), kv_, limits, progress);
    holders_.push_back(&drafter_->stage());
  }
  for (Stage* holder : holders_) {
    if (KvCache* cache = holder->cache()) kv_.add(*cache);
  }
}

MemoryUse Runner::plan_memory(const DeviceOptions& device, const Model& model, LayerRange range, bool with_drafter,
                              const StepLimits& limits) {
  MemoryUse use = range.end > range.first ? Stage::plan_memory(device.kind, model, range, limits) : MemoryUse();
  if (const Model* drafter = model.drafter.get(); with_drafter)
    use += Stage::plan_memory(device.kind, *drafter, all_layers(*drafter), DraftRunner::limits_for(*drafter, limits));
  use.scratch_bytes += workspace_bytes(device, op_limits(model, range, with_drafter, limits));
  return use;
}

void Runner::forward(std::span<const SequenceInput> extensions, std::span<const SampleRow> samples,
                     std::span<const LogitEdit> edits, const Tap* tap) {
  run_step({.samples = samples, .edits = edits, .tap = tap}, extensions);
}

Token Runner::forward_sample(const SampleRow& sample, std::span<const LogitEdit> edits) {
  TIDEPOOL_ASSERT(holders_.size() == 1 && rows_.size() == 1 && spans_.front().kind == SpanKind::reply);
  const Token any = 0;
  const SequenceInput row{.sequence = spans_.front().sequence,
                          .kind = SpanKind::reply,
                          .tokens = {&any, 1},
                          .pinned_tokens = spans_.front().pinned_tokens};
  run_step({.samples = {&sample, 1}, .edits = edits, .takes_sample = true}, {&row, 1});
  return stages_.front()->read_taken_sample();
}

void Runner::run_step(StepInput input, std::span<const SequenceInput> extensions) {
  for (const SequenceInput& extension : extensions) {
    int& length = lengths_.at(extension.sequence);
    input.batch.add(extension.kind, extension.sequence, length + extension.skipped, extension.tokens,
                    extension.parents);
    if (extension.kind != SpanKind::draft) length += extension.skipped + static_cast<int>(extension.tokens.size());
    TIDEPOOL_ASSERT(limits_.kv.pins || extension.pinned_tokens == 0);
    input.batch.pin_last_span(extension.pinned_tokens);
    if (extension.sparse) input.batch.make_last_span_sparse();
    const Span& span = input.batch.spans().back();
    const int end = span.first_row + span.rows;
    const int outputs = span.kind == SpanKind::prompt ? extension.outputs : span.rows;
    TIDEPOOL_ASSERT(outputs <= span.rows &&
                    end <= (span.kind == SpanKind::prompt ? limits_.kv.step_rows : limits_.kv.generated_rows));
    for (int row = end - outputs; row < end; ++row) input.output_rows.push_back(row);
  }
  for (const Row& row : input.batch.rows()) TIDEPOOL_ASSERT(row.token >= 0 && row.token < model_.vocabulary);
  outputs_ = static_cast<int>(input.output_rows.size());
  TIDEPOOL_ASSERT(outputs_ <= limits_.output_rows && (input.samples.empty() || std::ssize(input.samples) == outputs_));
  TIDEPOOL_ASSERT(input.edits.size() <= input.samples.size() * kMaxEditsPerRow);

  samples_ = outputs_;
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
  for (const auto& stage : stages_) stage->accept(path);
  if (drafter_) drafter_->accept(rows_, path);
  keep(sequence, span->start + std::popcount(rows));
}

void Runner::run_stages(const StepInput& input) {
  kv_.open(input.batch.spans());
  if (drafter_) drafter_->load();
  Stage* previous = nullptr;
  for (const auto& stage : stages_) stage->forward(input, std::exchange(previous, stage.get()));
}

void Runner::keep(int sequence, int length) {
  lengths_[sequence] = length;
  for (Stage* holder : holders_) holder->keep(sequence, length);
}

void Runner::sample(std::span<const SampleRow> samples, std::span<const LogitEdit> edits,
                    std::span<const RowMask> masks, int first_row) {
  samples_ = static_cast<int>(samples.size());
  TIDEPOOL_ASSERT(first_row + samples_ <= outputs_ && edits.size() <= samples.size() * kMaxEditsPerRow);
  stages_.back()->sample(first_row, samples, edits, masks);
}

void Runner::relocate_keys(int sequence, std::span<const MovedToken> moved) {
  TIDEPOOL_ASSERT(limits_.moves_text && std::ssize(moved) <= limits_.kv.step_rows);
  StepInput input;
  input.batch.add(SpanKind::prompt, sequence, lengths_.at(sequence), std::vector<Token>(moved.size()));
  kv_.open(input.batch.spans());
  if (drafter_) drafter_->load();
  for (Stage* holder : holders_) holder->relocate_keys(input, moved);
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
  for (const auto& stage : stages_) stage->add_token_weights(weights);
  return weights;
}

void Runner::free_weights() {
  for (const auto& stage : stages_) stage->free_weights();
}

void Runner::load_weights() {
  for (const auto& stage : stages_) stage->load_weights({});
}

void Runner::synchronize() {
  for (Stage* holder : holders_) holder->synchronize();
}

Snapshot Runner::snapshot(int sequence) {
  if (drafter_) drafter_->catch_up(sequence);
  Snapshot saved{lengths_[sequence]};
  for (Stage* holder : holders_) saved.states.push_back(holder->save_state(sequence));
  return saved;
}

void Runner::rewind(int sequence, const Snapshot& to) {
  TIDEPOOL_ASSERT(to.length <= lengths_[sequence] && (to.length == 0 || !to.states.empty() || !stateful()));
  if (drafter_) drafter_->forget(sequence, to.length);
  keep(sequence, to.length);
  for (size_t i = 0; i < holders_.size(); ++i) {
    holders_[i]->restore_state(sequence, to.states.empty() ? std::span<const float>() : to.states[i]);
  }
}

void Runner::resume(int sequence, std::span<const int32_t> chunks, int length, std::optional<int> slot) {
  TIDEPOOL_ASSERT(std::ssize(chunks) == ceil_div(length, kChunkTokens) && (slot || length == 0 || !stateful()));
  rewind(sequence, {});
  kv_.attach(sequence, chunks);
  lengths_[sequence] = length;
  if (!slot) return;
  for (Stage* holder : holders_) holder->restore_from_slot(sequence, *slot);
}

void Runner::save_state(int sequence, int slot) {
  for (Stage* holder : holders_) holder->save_to_slot(sequence, slot);
}

std::vector<std::span<std::byte>> Runner::slot_parts(int slot) {
  synchronize();
  std::vector<std::span<std::byte>> parts;
  for (Stage* holder : holders_) parts.push_back(holder->slot_bytes(slot));
  return parts;
}

size_t Runner::state_bytes() const {
  size_t bytes = 0;
  for (const Stage* holder : holders_) bytes += holder->state_bytes();
  return bytes;
}

void Runner::set_recall(const Recall& recall) {
  for (const auto& stage : stages_) stage->set_recall(recall);
}

PagingStats Runner::read_stats() {
  PagingStats total;
  for (const auto& stage : stages_) total += stage->read_stats();
  return total;
}

}  // namespace tidepool
