#include "model/sampler.h"

#include <algorithm>

namespace tidepool {

void Sampler::plan(const Model& model, const StepLimits& limits, Footprint& footprint) {
  footprint.ops.sampled_rows = std::max(footprint.ops.sampled_rows, limits.output_rows);
  footprint.ops.vocabulary = std::max(footprint.ops.vocabulary, model.vocabulary);
  footprint.memory.scratch_bytes += DeviceArrays<Arrays>::bytes(model.vocabulary, limits);
}

void Sampler::mask(std::span<const RowMask> masks, int first_row) {
  for (const auto& [row, allowed] : masks) {
    device_.copy(arrays_->allowed, allowed.data(), allowed.size_bytes());
    device_.mask_logits(
        {.logits = logits_.row(first_row + row), .vocabulary = logits_.vocabulary(), .allowed = arrays_->allowed});
  }
}

void Sampler::sample(const Step& step, int first_row) {
  if (step.input.samples.empty()) return;
  device_.sample({.logits = logits_.row(first_row),
                  .rows = static_cast<int>(step.input.samples.size()),
                  .vocabulary = logits_.vocabulary(),
                  .settings = step.samples,
                  .edits = step.edits,
                  .out = arrays_->tokens});
}

std::vector<Token> Sampler::read(int rows) const { return download(device_, arrays_->tokens, rows); }

// A kernel does this, since a copy between two steps would cost as much as waiting for the host.
void Sampler::feed_back(const Step& step) {
  if (fed_back_.bytes() == 0) fed_back_ = device_.allocate_host(sizeof(Token));
  const bool pinned = fed_back_.location() == Location::pinned;
  device_.next_row({.row = const_cast<Row*>(step.batch.rows),
                    .span = const_cast<Span*>(step.batch.spans),
                    .settings = const_cast<SampleRow*>(step.samples),
                    .noise_key = step.input.samples.front().noise_key,
                    .sampled = arrays_->tokens,
                    .copy = pinned ? fed_back_.data<Token>() : nullptr});
  if (!pinned) device_.copy(fed_back_.data(), arrays_->tokens, sizeof(Token));
  device_.mark();
}

Token Sampler::read_fed_back() {
  device_.await_mark();
  return *fed_back_.data<Token>();
}

}  // namespace tidepool
