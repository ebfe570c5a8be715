#include "model/step_uploader.h"

#include "base/arithmetic.h"

namespace tidepool {
namespace {

BatchBuilder as_seeing_one_another(const Span& span) {
  BatchBuilder builder;
  const Token any = 0;
  for (int row = 0; row < span.rows; ++row)
    builder.add(SpanKind::reply, span.sequence, span.start + span.rows - 1, {&any, 1});
  return builder;
}

}  // namespace

size_t StepUploader::bytes(const StepLimits& limits) {
  const size_t rows = limits.kv.step_rows + kMaxDraftRows;
  const size_t spans = limits.kv.sequences + (limits.moves_text ? limits.kv.step_rows : 0) + kMaxDraftRows;
  const size_t per_output = sizeof(int32_t) + sizeof(SampleRow) + kMaxEditsPerRow * sizeof(LogitEdit);
  return rows * sizeof(Row) + spans * sizeof(Span) + limits.output_rows * per_output + alignof(SampleRow);
}

Step StepUploader::upload(const StepInput& input) {
  packed_.clear();
  const auto pack = [&]<typename Values>(const Values& values) {
    const std::byte* address = buffer_.data() + packed_.size();
    const auto bytes = std::as_bytes(std::span(values));
    packed_.insert(packed_.end(), bytes.begin(), bytes.end());
    return reinterpret_cast<const typename Values::value_type*>(address);
  };
  const BatchBuilder block = input.bidirectional ? as_seeing_one_another(input.batch.spans().front()) : BatchBuilder();
  // Deferred samples and the edits go last, since their numbers vary between replays.
  const Row* rows = pack(input.batch.rows());
  const Row* block_rows = pack(block.rows());
  const Span* spans = pack(input.batch.spans());
  const Span* block_spans = pack(block.spans());
  const int32_t* output_rows = pack(input.output_rows);
  packed_.resize(round_up(packed_.size(), alignof(SampleRow)));
  const SampleRow* samples = pack(input.all_samples());
  const LogitEdit* edits = pack(input.edits);
  if (!input.takes_sample) device_.copy(buffer_.data(), packed_.data(), packed_.size());

  const auto seeing = static_cast<int>(block.rows().size());
  return {.input = input,
          .batch = input.batch.batch(rows, spans),
          .bidirectional = {.rows = block_rows,
                            .spans = block_spans,
                            .row_count = seeing,
                            .generated_rows = seeing,
                            .generated_spans = seeing},
          .output_rows = output_rows,
          .samples = samples,
          .edits = edits};
}

}  // namespace tidepool
