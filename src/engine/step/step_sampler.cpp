#include "engine/step/step_sampler.h"

#include <algorithm>
#include <utility>

namespace tidepool {
namespace {

// How long the device may stand idle for masks. Holding logits and drawing later costs about the first of these.
constexpr std::chrono::microseconds kSharedStepPatience{200};
constexpr std::chrono::microseconds kLoneStepPatience{2000};
constexpr std::chrono::microseconds kDeviceCheckInterval{50};

}  // namespace

int StepSampler::add_output(Job& job) {
  samples_.emplace_back();
  job.guarded([&] {
    samples_.back() = sample_row(job.request.sampling, job.tokens, job.prompt_tokens, edits_);
    if (job.request.constraint && !job.mask.valid()) job.mask = masks_.first(job.request.constraint);
  });
  const Output& output = outputs_.emplace_back(Output{.job = &job, .index = job.generated, .mask = job.mask});
  if (output.mask.valid() || output.wants_logits() || output.wants_logprobs()) time_ = DrawTime::after_step;
  return static_cast<int>(outputs_.size()) - 1;
}

// Biases hold for every row alike. Penalties depend on the path, so redraw() makes those.
void StepSampler::add_draft_outputs(const Draft& draft) {
  if (draft.candidates() == 0) return;
  outputs_.back().drafted = true;
  Job& job = *outputs_.back().job;
  const SampleRow anchor = samples_.back();
  MaskMaker::DraftMasks masks;
  if (job.mask.valid()) job.guarded([&] { masks = draft_masks_.emplace_back(masks_.for_draft(job.mask, draft)); });
  for (int row = 1; row < draft.rows(); ++row) {
    const int depth = draft.depth(row);
    SampleRow& sample = samples_.emplace_back(unedited_sample_row(job.request.sampling, job.length() + depth));
    sample.first_edit = anchor.first_edit;
    sample.edits = job.request.sampling.penalizes() ? 0 : anchor.edits;
    outputs_.push_back(
        {.job = &job, .depth = depth, .index = job.generated + depth, .mask = masks ? (*masks)[row] : FutureMask()});
  }
}

void StepSampler::add_unused_output() {
  outputs_.emplace_back();
  samples_.emplace_back();
}

void StepSampler::launch(std::span<const SequenceInput> inputs) {
  shared_ = inputs.front().sequence != inputs.back().sequence;
  runner_.forward(inputs, samples_, edits_, time_);
  if (time_ == DrawTime::after_step) draw();
}

Token StepSampler::launch_next() {
  const Job& job = *outputs_.front().job;
  samples_.front().noise_key = unedited_sample_row(job.request.sampling, job.length() + 1).noise_key;
  return runner_.forward_sample(samples_.front(), edits_, time_);
}

void StepSampler::draw_next() {
  Job& job = *outputs_.front().job;
  outputs_.front() = {.job = &job, .index = job.generated, .mask = job.mask};
  if (time_ == DrawTime::after_step && !job.finish) draw();
}

// All that needs the logits as the model left them comes before the masks and edits.
void StepSampler::draw() {
  Sampler& sampler = runner_.sampler();
  const auto count = static_cast<int>(outputs_.size());
  int first_ranked = count;
  int end_ranked = 0;
  for (int i = 0; i < count; ++i) {
    if (Output& output = outputs_[i]; output.wants_logits())
      output.job->guarded([&] { output.logits = runner_.read_logits(i); });
    if (!outputs_[i].wants_logprobs()) continue;
    first_ranked = std::min(first_ranked, i);
    end_ranked = i + 1;
  }
  if (first_ranked < end_ranked) sampler.rank(first_ranked, end_ranked - first_ranked);

  await_masks();
  draft_masks_.clear();  // first, so that no draft goes on from a mask that is found late
  for (int i = 0; i < count; ++i) {
    if (outputs_[i].mask.valid()) outputs_[i].job->guarded([&] { settle_mask(i); });
    if (outputs_[i].job != nullptr && outputs_[i].drawn) outputs_[i].job->guarded([&] { apply_mask(i); });
  }
  sampler.draw(first_ranked < end_ranked ? Sampler::Yield::logprobs : Sampler::Yield::tokens);
}

void StepSampler::await_masks() const {
  std::optional<std::chrono::steady_clock::time_point> deadline;
  for (const Output& output : outputs_) {
    if (!output.mask.valid()) continue;
    while (!deadline && !is_ready(output.mask)) {
      if (runner_.sampler().device_is_busy()) {
        output.mask.wait_for(kDeviceCheckInterval);
      } else {
        deadline = std::chrono::steady_clock::now() + (shared_ ? kSharedStepPatience : kLoneStepPatience);
      }
    }
    if (deadline) output.mask.wait_until(*deadline);
  }
}

void StepSampler::settle_mask(int output) {
  Output& own = outputs_[output];
  own.drawn = false;
  if (is_ready(own.mask)) {
    own.drawn = own.mask.get() != nullptr;
  } else if (own.depth == 0) {
    own.job->held_logits = runner_.sampler().hold(output);
    own.job->mask_is_late = true;
  }
}

// The device reports the log probability of the token that it draws, so it is made to draw a forced one.
void StepSampler::apply_mask(int output) {
  const Output& own = outputs_[output];
  const auto& forced_tokens = own.job->request.forced_tokens;
  if (const auto forced = forced_tokens.find(own.index); forced != forced_tokens.end() && own.wants_logprobs()) {
    std::vector<uint32_t> only(ceil_div(runner_.model().vocabulary, 32));
    only[forced->second / 32] = 1U << forced->second % 32;
    runner_.sampler().mask(output, only);
  } else if (own.mask.valid() && !own.mask.get()->allowed.empty()) {
    runner_.sampler().mask(output, own.mask.get()->allowed);
  }
}

void StepSampler::wait() {
  if (samples_.empty()) return runner_.synchronize();
  tokens_ = runner_.sampler().read(static_cast<int>(samples_.size()));
}

Sampled StepSampler::take(int output) {
  const Output& own = outputs_[output];
  return result(output, own.depth > 0 && own.job->request.sampling.penalizes() ? redraw(output) : tokens_[output]);
}

Token StepSampler::redraw(int output) {
  const Job& job = *outputs_[output].job;
  std::vector<LogitEdit> edits;
  const SampleRow sample = sample_row(job.request.sampling, job.tokens, job.prompt_tokens, edits);
  runner_.prepare_draw(output, sample, edits);
  runner_.sampler().draw(outputs_[output].wants_logprobs() ? Sampler::Yield::logprobs : Sampler::Yield::tokens);
  return runner_.sampler().read(1, output).front();
}

Sampled StepSampler::result(int output, Token token) {
  Output& own = outputs_[output];
  Job& job = *own.job;
  if (own.mask.valid()) {
    job.mask = own.mask;
    own.mask.get()->constraint->on_draw();
  }
  Sampled sampled{.token = token, .logits = std::move(own.logits)};
  if (own.wants_logprobs()) {
    const Sampler::Ranking ranking = runner_.sampler().ranking(output);
    sampled.logprobs = logprobs_of({token, ranking.drawn_logprob}, ranking.top, job.request.top_logprobs);
  }
  return sampled;
}

void StepSampler::ask_next_mask(int output) {
  Job& job = *outputs_[output].job;
  if (!job.mask.valid() || job.finish) return;
  const Mask& last = *job.mask.get();
  const Token token = job.tokens.back();
  job.mask = outputs_[output].drafted ? masks_.next_on_fork(last, token) : masks_.next(last, token);
}

void StepSampler::draw_held(Job& job) {
  job.mask_is_late = false;
  add_output(job);
  runner_.sampler().restore(*std::exchange(job.held_logits, nullptr), 0);
  runner_.prepare_draw(0, samples_.front(), edits_);
  draw();
}

}  // namespace tidepool
