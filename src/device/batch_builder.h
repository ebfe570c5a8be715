#pragma once

#include <span>
#include <vector>

#include "device/batch.h"

namespace tidepool {

// Lays out a step's rows and spans on the host. Add the generated spans first.
class BatchBuilder {
 public:
  // A draft gives each token's parent as an index into `tokens`, or -1. Without parents the tokens form a chain.
  void add(SpanKind kind, int sequence, int start, std::span<const Token> tokens, std::span<const int> parents = {});
  void pin_last_span(int tokens) { spans_.back().pinned_tokens = tokens; }
  void make_last_span_sparse() { spans_.back().sparse = true; }
  // For append alone, which stores a row by its span and turns it by its position.
  void set_position(int row, int position) { rows_[row].position = position; }

  const std::vector<Row>& rows() const { return rows_; }
  const std::vector<Span>& spans() const { return spans_; }

  // The batch whose rows() and spans() have been copied to these device addresses. It refers to this builder.
  Batch batch(const Row* device_rows, const Span* device_spans) const;

 private:
  std::vector<Row> rows_;
  std::vector<Span> spans_;
  int generated_rows_ = 0;
  int generated_spans_ = 0;
  int draft_rows_ = 0;
  int draft_spans_ = 0;
};

}  // namespace tidepool
