#include "engine/step/step_executor.h"

#include <algorithm>
#include <bit>
#include <optional>
#include <vector>

namespace tidepool {
namespace {

constexpr uint64_t kAnchorRow = 1;  // in a set of a draft's rows

}  // namespace

StepExecutor::StepExecutor(Runner& runner, const Plan& plan, const Tokenizer& tokenizer, PrefixCache& cache,
                           const Wakeup& wakeup)
    : runner_(runner),
      plan_(plan),
      speculator_(runner, plan, cache.memory()),
      inputs_(runner, plan, cache.memory()),
      advancer_(tokenizer, cache, plan.limits.kv.context, runner.stateful()),
      masks_(tokenizer, runner.model().vocabulary, plan.limits.kv.sequences, wakeup) {}

StepExecutor::Done StepExecutor::run(std::span<const ScheduledRows> step) {
  runner_.set_recall(Job::of(*step.front().job).recall);
  for (const auto& [job, rows] : step) {
    if (job->prefilling()) inputs_.prepare_prefill(Job::of(*job), rows);
  }
  const std::vector<Draft> drafts = speculator_.draft(step);

  Done done;
  StepSampler sampler(runner_, masks_);
  std::vector<SequenceInput> batch;
  std::vector<std::optional<int>> outputs(step.size());  // of each job's next token, if the step reaches it
  for (size_t i = 0; i < step.size(); ++i) {
    Job& job = Job::of(*step[i].job);
    if (job.computed + step[i].rows == job.length() && job.max_tokens > 0) outputs[i] = sampler.add_output(job);
    if (job.prefilling()) {
      for (const SequenceInput& span : inputs_.prefill(job, step[i].rows)) {
        batch.push_back(span);
        done.prefill_rows += static_cast<int>(span.tokens.size());
      }
      batch.back().outputs = outputs[i] ? 1 : 0;
    } else {
      batch.push_back(StepInputs::decode(job, drafts[i]));
      if (!outputs[i]) sampler.add_unused_output();
      sampler.add_draft_outputs(drafts[i]);
    }
  }

  sampler.launch(batch);
  if (batch.size() == 1 && batch.front().kind == SpanKind::reply && outputs.front())
    done.steps += run_ahead(Job::of(*step.front().job), sampler);
  sampler.wait();

  std::vector<uint64_t> accepted(step.size(), kAnchorRow);
  for (size_t i = 0; i < step.size(); ++i) {
    Job& job = Job::of(*step[i].job);
    if (drafts[i].candidates() > 0) {
      accepted[i] = verify(job, drafts[i], *outputs[i], sampler);
      runner_.accept(job.sequence, accepted[i]);
      advancer_.add_rows(job, std::popcount(accepted[i]));
    } else {
      advancer_.add_rows(job, step[i].rows);
      if (outputs[i]) take_token(job, *outputs[i], sampler);
    }
  }
  speculator_.learn(drafts, accepted);
  return done;
}

void StepExecutor::take_late_token(Job& job) {
  if (!job.mask_is_late || job.finish || !is_ready(job.mask)) return;
  StepSampler sampler(runner_, masks_);
  sampler.draw_held(job);
  sampler.wait();
  take_token(job, 0, sampler);
}

void StepExecutor::take_token(Job& job, int output, StepSampler& sampler) {
  if (job.finish || !sampler.is_drawn(output)) return;
  job.guarded([&] {
    advancer_.add_token(job, sampler.take(output));
    sampler.ask_next_mask(output);
  });
}

// Takes the target's token at each row, as plain decoding would, and goes on for as long as the draft holds it.
// Returns the rows passed, a bit for each.
uint64_t StepExecutor::verify(Job& job, const Draft& draft, int first_output, StepSampler& sampler) {
  uint64_t passed = kAnchorRow;
  job.reply.drafted_tokens += draft.candidates();
  if (job.finish || !sampler.is_drawn(first_output)) return passed;
  job.guarded([&] {
    advancer_.add_token(job, sampler.take(first_output));
    for (int row = 0; !job.finish && (row = draft.child(row, job.tokens.back())) > 0;) {
      if (!sampler.is_drawn(first_output + row) || job.is_cancelled()) break;
      passed |= uint64_t{1} << row;
      job.count_decode_row(job.length() - 1);
      ++job.reply.accepted_tokens;
      advancer_.add_token(job, sampler.take(first_output + row));
    }
    sampler.ask_next_mask(first_output);
  });
  return passed;
}

// Those steps must need no decision that depends on a token, no new chunk, and no other kind of attention.
int StepExecutor::steps_ahead(const Job& job) const {
  const KvConfig& kv = plan_.limits.kv;
  if (job.request.sampling.penalizes() || !job.save_points.empty()) return 0;
  int most = std::min(plan_.steps_ahead, job.tokens_left() - 1);
  const auto& forced = job.request.forced_tokens;
  if (const auto next = forced.lower_bound(job.generated); next != forced.end())
    most = std::min(most, next->first - job.generated);
  int last = std::min({job.computed + most, kv.context - 2, round_up(job.computed + 1, kChunkTokens) - 1});
  if (plan_.rescores() && job.is_partial(job.computed)) last = std::min(last, job.next_rescore - 1);
  return last > job.computed && job.is_partial(last) == job.is_partial(job.computed) ? last - job.computed : 0;
}

// Follows a step that is under way, and leaves another under way. If the reply ends meanwhile, that one only makes the
// sequence hold the reply's last token too. Returns the steps that it launched.
int StepExecutor::run_ahead(Job& job, StepSampler& sampler) {
  int steps = 0;
  for (const int most = steps_ahead(job); steps < most && !job.finish && sampler.is_drawn(0); ++steps) {
    const Token token = sampler.launch_next();
    advancer_.add_rows(job, 1);
    job.guarded([&] {
      advancer_.add_token(job, sampler.result(0, token));
      if (!job.finish && job.is_cancelled()) job.finish = Finish::cancelled;
      sampler.ask_next_mask(0);
    });
    if (job.finish == Finish::stop) job.tokens.push_back(token);
    job.count_decode_row(job.computed);
    sampler.draw_next();
    if (!job.finish && speculator_.finds_match(job)) return steps + 1;
  }
  return steps;
}

}  // namespace tidepool
