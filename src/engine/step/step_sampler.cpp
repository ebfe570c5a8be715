#include "engine/step/step_sampler.h"

#include <utility>

namespace tidepool {

int StepSampler::add_output(Job& job) {
  const auto output = static_cast<int>(samples_.size());
  if (job.request.constraint || job.wants_logits()) seen_by_host_.push_back({.job = &job, .output = output});
  samples_.push_back(sample_row(job.request.sampling, job.tokens, job.prompt_tokens, edits_));
  return output;
}

void StepSampler::add_draft_output(const Job& job, int depth) {
  samples_.push_back(unedited_sample_row(job.request.sampling, job.length() + depth));
}

void StepSampler::add_unused_output() { samples_.emplace_back(); }

size_t StepSampler::mask_words() const { return ceil_div(runner_.model().vocabulary, 32); }

void StepSampler::launch(std::span<const SequenceInput> inputs) {
  logits_.resize(samples_.size());
  if (fused()) return runner_.forward(inputs, samples_, edits_);

  // The constraints work while the device does.
  runner_.forward(inputs);
  const size_t words = mask_words();
  std::vector<uint32_t> bits(seen_by_host_.size() * words);
  std::vector<RowMask> masks;
  for (const JobOutput& each : seen_by_host_) {
    const std::shared_ptr<Constraint>& constraint = each.job->request.constraint;
    const std::span<uint32_t> allowed = std::span(bits).subspan(masks.size() * words, words);
    each.job->guarded([&] {
      if (constraint && constraint->restrict(allowed)) masks.push_back({each.output, allowed});
    });
  }
  for (const auto& [job, output] : seen_by_host_) {
    if (job->wants_logits()) logits_[output] = runner_.read_logits(output);
  }
  runner_.sample(samples_, edits_, masks);
}

Token StepSampler::launch_next(const Job& job) {
  SampleRow& sample = samples_.front();
  sample.noise_key = unedited_sample_row(job.request.sampling, job.length() + 1).noise_key;
  return runner_.forward_sample(sample, edits_);
}

void StepSampler::wait() {
  if (samples_.empty()) return runner_.synchronize();
  tokens_ = runner_.read_samples();
}

Sampled StepSampler::take(int output) { return {.token = tokens_[output], .logits = std::move(logits_[output])}; }

Sampled StepSampler::redraw(Job& job, int output) {
  Sampled sampled{.token = tokens_[output]};
  if (job.wants_logits()) sampled.logits = runner_.read_logits(output);
  std::vector<LogitEdit> edits;
  const SampleRow sample = sample_row(job.request.sampling, job.tokens, job.prompt_tokens, edits);
  const std::shared_ptr<Constraint>& constraint = job.request.constraint;
  std::vector<uint32_t> allowed(constraint ? mask_words() : 0);
  std::vector<RowMask> masks;
  if (constraint && constraint->restrict(allowed)) masks.push_back({0, allowed});
  if (edits.empty() && masks.empty()) return sampled;
  runner_.sample({&sample, 1}, edits, masks, output);
  sampled.token = runner_.read_samples().front();
  return sampled;
}

}  // namespace tidepool
