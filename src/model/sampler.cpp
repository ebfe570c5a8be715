#include "model/sampler.h"

#include <algorithm>

namespace tidepool {

Sampler::Sampler(Device& device, const Logits& logits, const StepLimits& limits)
    : device_(device),
      logits_(logits),
      arrays_(device, logits.vocabulary(), limits),
      host_memory_(device.allocate_host(DeviceArrays<Report>::bytes(limits.output_rows))),
      host_arena_(host_memory_.data()),
      host_report_(host_arena_, limits.output_rows) {}

void Sampler::plan(const Model& model, const StepLimits& limits, Footprint& footprint) {
  footprint.ops.sampled_rows = std::max(footprint.ops.sampled_rows, limits.output_rows);
  footprint.ops.vocabulary = std::max(footprint.ops.vocabulary, model.vocabulary);
  footprint.memory.scratch_bytes += DeviceArrays<Arrays>::bytes(model.vocabulary, limits);
}

SampleArgs Sampler::args_for(const Step& step, size_t rows, int first_row) const {
  return {.logits = logits_.row(first_row),
          .rows = static_cast<int>(rows),
          .vocabulary = logits_.vocabulary(),
          .settings = step.samples,
          .edits = step.edits,
          .out = arrays_->tokens + first_row};
}

void Sampler::sample(const Step& step) {
  if (!step.input.samples.empty()) device_.sample(args_for(step, step.input.samples.size(), 0));
}

void Sampler::defer(const Step& step, int first_row) {
  deferred_ = args_for(step, step.input.deferred_samples.size(), first_row);
  deferred_.drawn_logits = written_report().drawn_logits + first_row;
}

void Sampler::rank(int first_row, int rows) {
  const Report& report = written_report();
  device_.top_tokens({.logits = logits_.row(first_row),
                      .rows = rows,
                      .vocabulary = logits_.vocabulary(),
                      .out = report.top + static_cast<ptrdiff_t>(first_row) * kMaxTopTokens,
                      .count = kMaxTopTokens,
                      .log_totals = report.log_totals + first_row});
}

void Sampler::mask(int row, std::span<const uint32_t> allowed) {
  device_.copy(arrays_->allowed, allowed.data(), allowed.size_bytes());
  device_.mask_logits({.logits = logits_.row(row), .vocabulary = logits_.vocabulary(), .allowed = arrays_->allowed});
}

void Sampler::draw(Yield yield) {
  SampleArgs args = deferred_;
  if (yield == Yield::tokens) args.drawn_logits = nullptr;
  device_.sample(args);
  if (yield == Yield::logprobs && !reports_directly())
    device_.copy(host_memory_.data(), arrays_->report.fed_back, host_memory_.bytes());
}

std::vector<Token> Sampler::read(int rows, int first_row) const {
  return download(device_, arrays_->tokens + first_row, rows);
}

Sampler::Ranking Sampler::ranking(int row) const {
  return {.drawn_logprob = host_report_.drawn_logits[row] - host_report_.log_totals[row],
          .top = {host_report_.top + static_cast<ptrdiff_t>(row) * kMaxTopTokens,
                  static_cast<size_t>(std::min(kMaxTopTokens, logits_.vocabulary()))}};
}

std::shared_ptr<const Buffer> Sampler::hold(int row) {
  auto unused = std::ranges::find(held_, 1, &std::shared_ptr<Buffer>::use_count);
  if (unused == held_.end())
    unused =
        held_.insert(unused, std::make_shared<Buffer>(device_.allocate_host(sizeof(float) * logits_.vocabulary())));
  device_.copy((*unused)->data(), logits_.row(row), (*unused)->bytes());
  return *unused;
}

void Sampler::restore(const Buffer& held, int row) { device_.copy(logits_.row(row), held.data(), held.bytes()); }

void Sampler::feed_back(const Step& step) {
  device_.next_row({.row = const_cast<Row*>(step.batch.rows),
                    .span = const_cast<Span*>(step.batch.spans),
                    .settings = const_cast<SampleRow*>(step.samples),
                    .noise_key = step.input.all_samples().front().noise_key,
                    .sampled = arrays_->tokens,
                    .copy = reports_directly() ? host_report_.fed_back : nullptr});
  if (!reports_directly()) device_.copy(host_report_.fed_back, arrays_->tokens, sizeof(Token));
  device_.mark();
}

Token Sampler::read_fed_back() {
  device_.await_mark();
  return *host_report_.fed_back;
}

}  // namespace tidepool
