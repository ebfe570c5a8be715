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
    first = placement.end;
  }
  TIDEPOOL_ASSERT(first == std::ssize(model_.layers));
}

void Runner::forward(std::span<const Extension> extensions, std::span<const SampleRow> samples,
                     std::span<const LogitEdit> edits) {
  StepInput input{.samples = samples, .edits = edits};
  for (const Extension& extension : extensions) {
    input.batch.add(extension.kind, extension.sequence, lengths_.at(extension.sequence), extension.tokens,
                    extension.parents);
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
    if (span.kind != SpanKind::draft) lengths_[span.sequence] += span.rows;
    for (const auto& stage : stages_) stage->keep(span.sequence, lengths_[span.sequence]);
  }
}

void Runner::synchronize() {
  for (const auto& stage : stages_) stage->synchronize();
}

bool Runner::recurrent() const {
  return std::any_of(model_.layers.begin(), model_.layers.end(),
                     [](const Layer& layer) { return std::holds_alternative<DeltaMixer>(layer.mixer); });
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

void Runner::set_recall(const Recall& recall) {
  for (const auto& stage : stages_) stage->set_recall(recall);
}

PagingStats Runner::read_stats() {
  PagingStats total;
  for (const auto& stage : stages_) total += stage->read_stats();
  return total;
}

}  // namespace tidepool
