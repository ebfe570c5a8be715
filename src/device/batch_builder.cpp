#include "device/batch_builder.h"

#include "base/assert.h"

namespace tidepool {

void BatchBuilder::add(SpanKind kind, int sequence, int start, std::span<const Token> tokens,
                       std::span<const int> parents) {
  const auto first = static_cast<int>(rows_.size());
  const auto count = static_cast<int>(tokens.size());
  TIDEPOOL_ASSERT(count > 0 && (kind != SpanKind::draft || count <= kMaxDraftRows));
  TIDEPOOL_ASSERT(parents.empty() || (kind == SpanKind::draft && parents.size() == tokens.size()));
  if (kind != SpanKind::prompt) {
    TIDEPOOL_ASSERT(generated_rows_ == first);
    generated_rows_ += count;
    ++generated_spans_;
  }
  if (kind == SpanKind::draft) {
    draft_rows_ += count;
    ++draft_spans_;
  }
  for (int i = 0; i < count; ++i) {
    const int parent = parents.empty() ? i - 1 : parents[i];
    TIDEPOOL_ASSERT(parent >= -1 && parent < i);
    Row row{tokens[i], start, -1, static_cast<int32_t>(spans_.size()), 0};
    if (parent >= 0) {
      row.parent = first + parent;
      row.position = rows_[row.parent].position + 1;
      row.hidden = rows_[row.parent].hidden;
    }
    for (int skipped = parent + 1; skipped < i; ++skipped) row.hidden |= uint64_t{1} << skipped;
    TIDEPOOL_ASSERT(kind != SpanKind::draft || row.position - start <= kMaxDraftDepth);
    rows_.push_back(row);
  }
  spans_.push_back({sequence, first, count, start, kind});
}

Batch BatchBuilder::batch(const Row* device_rows, const Span* device_spans) const {
  return {.rows = device_rows,
          .spans = device_spans,
          .row_count = static_cast<int>(rows_.size()),
          .generated_rows = generated_rows_,
          .generated_spans = generated_spans_,
          .prompts = std::span(spans_).subspan(generated_spans_),
          .draft_rows = draft_rows_,
          .draft_spans = draft_spans_};
}

}  // namespace tidepool
