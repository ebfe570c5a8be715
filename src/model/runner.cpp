#include "model/runner.h"

#include <algorithm>
#include <utility>

#include "base/assert.h"

namespace tidepool {

Runner::Runner(Model model, std::span<const Placement> placements, const StepLimits& limits, const Progress& progress)
    : model_(std::move(model)), limits_(limits), lengths_(limits.kv.sequences) {
  int first = 0;
  for (const Placement& placement : placements) {
    TIDEPOOL_ASSERT(placement.end > first);
    stages_.push_back(
        std::make_unique<Stage>(*placement.device, model_, LayerRange{first, placement.end}, limits, progress));
    if (KvCache* cache = stages_.back()->cache()) kv_.add(*cache);
    first = placement.end;
  }
  TIDEPOOL_ASSERT(first == std::ssize(model_.layers));
}

void Runner::forward(std::span<const Extension> extensions, std::span<const SampleRow> samples,
                     std::span<const LogitEdit> edits, const Tap* tap) {
  StepInput input{.samples = samples, .edits = edits, .tap = tap};
  for (const Extension& extension : extensions) {
    int& length = lengths_.at(extension.sequence);
    input.batch.add(extension.kind, extension.sequence, length + extension.skipped, extension.tokens,
                    extension.parents);
    if (extension.kind != SpanKind::draft) length += extension.skipped + static_cast<int>(extension.tokens.size());
    input.batch.pin_last_span(extension.pinned_tokens);
    const Span& span = input.batch.spans().back();
    const int end = span.first_row + span.rows;
    const int outputs = span.kind == SpanKind::prompt ? extension.outputs : span.rows;
    TIDEPOOL_ASSERT(outputs <= span.rows &&
                    end <= (span.kind == SpanKind::prompt ? limits_.kv.step_rows : limits_.kv.generated_rows));
    for (int row = end - outputs; row < end; ++row) input.output_rows.push_back(row);
  }
  for (const Row& row : input.batch.rows()) TIDEPOOL_ASSERT(row.token >= 0 && row.token < model_.vocabulary);
  outputs_ = static_cast<int>(input.output_rows.size());
  TIDEPOOL_ASSERT(outputs_ <= limits_.output_rows && (samples.empty() || std::ssize(samples) == outputs_));
  TIDEPOOL_ASSERT(edits.size() <= samples.size() * kMaxEditsPerRow);

  Stage* previous = nullptr;
  for (const auto& stage : stages_) stage->forward(input, std::exchange(previous, stage.get()));
  for (const Span& span : input.batch.spans()) {
    for (const auto& stage : stages_) stage->keep(span.sequence, lengths_[span.sequence]);
  }
}

void Runner::sample(std::span<const SampleRow> samples, std::span<const LogitEdit> edits,
                    std::span<const RowMask> masks) {
  TIDEPOOL_ASSERT(std::ssize(samples) == outputs_ && edits.size() <= samples.size() * kMaxEditsPerRow);
  stages_.back()->sample(samples, edits, masks);
}

std::vector<float> Runner::transplant(int sequence, std::span<const Token> tokens, std::span<const MovedToken> moved,
                                      bool measure) {
  TIDEPOOL_ASSERT(limits_.moves_text && tokens.size() == moved.size() && std::ssize(tokens) <= limits_.kv.step_rows);
  StepInput input;
  input.batch.add(SpanKind::prompt, sequence, lengths_.at(sequence), tokens);
  for (const auto& stage : stages_) stage->transplant(input, moved);
  return measure ? stages_.front()->measure_deviations(input) : std::vector<float>();
}

void Runner::synchronize() {
  for (const auto& stage : stages_) stage->synchronize();
}

Snapshot Runner::snapshot(int sequence) {
  Snapshot saved{lengths_[sequence]};
  for (const auto& stage : stages_) saved.states.push_back(stage->save_state(sequence));
  return saved;
}

void Runner::rewind(int sequence, const Snapshot& to) {
  TIDEPOOL_ASSERT(to.length <= lengths_[sequence] && (to.length == 0 || !to.states.empty() || !recurrent()));
  lengths_[sequence] = to.length;
  for (size_t i = 0; i < stages_.size(); ++i) {
    stages_[i]->keep(sequence, to.length);
    stages_[i]->restore_state(sequence, to.states.empty() ? std::span<const float>() : to.states[i]);
  }
}

void Runner::resume(int sequence, std::span<const int32_t> chunks, int length, std::optional<int> slot) {
  TIDEPOOL_ASSERT(std::ssize(chunks) == ceil_div(length, kChunkTokens) && (slot || length == 0 || !recurrent()));
  rewind(sequence, {});
  kv_.attach(sequence, chunks);
  lengths_[sequence] = length;
  if (!slot) return;
  for (const auto& stage : stages_) stage->restore_from_slot(sequence, *slot);
}

void Runner::save_state(int sequence, int slot) {
  for (const auto& stage : stages_) stage->save_to_slot(sequence, slot);
}

std::vector<std::span<std::byte>> Runner::slot_parts(int slot) {
  synchronize();
  std::vector<std::span<std::byte>> parts;
  for (const auto& stage : stages_) parts.push_back(stage->slot_bytes(slot));
  return parts;
}

size_t Runner::state_bytes() const {
  size_t bytes = 0;
  for (const auto& stage : stages_) bytes += stage->state_bytes();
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
