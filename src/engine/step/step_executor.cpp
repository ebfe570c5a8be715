#include "engine/step/step_executor.h"

#include <algorithm>
#include <bit>

#include "engine/cache/moved_text.h"

namespace tidepool {
namespace {

// The interval between two choices of chunks grows with the history, at this rate.
constexpr int kHistoryPerRescoredToken = 45;

bool wants_logits(const Job& job) {
  return job.request.on_logprobs || (job.request.on_first_logits && job.reply.tokens.empty());
}

}  // namespace

StepExecutor::StepExecutor(Runner& runner, const Plan& plan, const Tokenizer& tokenizer, PrefixCache& cache,
                           Scorer* scorer)
    : runner_(runner), plan_(plan), tokenizer_(tokenizer), cache_(cache), speculator_(runner, plan, cache.memory()) {
  if (scorer != nullptr && scorer->plan().policy_sequences > 0)
    scorer_ = std::make_unique<ChunkScorer>(*scorer, tokenizer, plan.device.threads);
}

StepExecutor::Done StepExecutor::run(std::span<const ScheduledRows> turns) {
  for (const ScheduledRows& turn : turns) {
    if (turn.job->prefilling() && may_move(*turn.job))
      choose_recomputed(runner_, cache_.memory(), plan_.settings.cache, *turn.job, turn.rows);
  }
  const std::vector<Draft> drafts = speculator_.draft(turns);
  std::vector<SequenceInput> inputs;
  std::vector<Output> outputs;
  std::vector<int> first_outputs;  // per turn; -1 if it wants no token
  int prompt_rows = 0;
  for (size_t i = 0; i < turns.size(); ++i) {
    Job& job = *turns[i].job;
    const bool wants_token = job.computed + turns[i].rows == std::ssize(job.tokens) && job.request.max_tokens != 0;
    first_outputs.push_back(wants_token ? static_cast<int>(outputs.size()) : -1);
    if (wants_token || !job.prefilling()) outputs.push_back({wants_token ? &job : nullptr});
    if (!job.prefilling()) {
      inputs.push_back(reply_rows(job, drafts[i]));
      for (int row = 1; row < drafts[i].rows(); ++row) outputs.push_back({&job, drafts[i].depth(row)});
      continue;
    }
    const size_t first = inputs.size();
    add_prompt_rows(turns[i], inputs);
    for (const SequenceInput& span : std::span(inputs).subspan(first))
      prompt_rows += static_cast<int>(span.tokens.size());
    inputs.back().outputs = wants_token ? 1 : 0;
  }

  const Sampled sampled = forward_and_sample(inputs, outputs);
  std::vector<uint64_t> kept(turns.size(), 1);
  for (size_t i = 0; i < turns.size(); ++i) {
    Job& job = *turns[i].job;
    const int first = first_outputs[i];
    if (drafts[i].guesses() > 0) {
      kept[i] = walk(job, drafts[i], first, sampled);
      runner_.accept(job.sequence, kept[i]);
      advance(job, std::popcount(kept[i]));
    } else {
      advance(job, turns[i].rows);
      if (first >= 0 && !job.finish) job.guarded([&] { accept(job, sampled.tokens[first], sampled.logits[first]); });
    }
  }
  speculator_.learn(drafts, kept);
  return {sampled.steps, prompt_rows};
}

// Takes the target's token at each row, as plain decoding would, and goes on for as long as the draft holds it.
// Returns the rows passed.
uint64_t StepExecutor::walk(Job& job, const Draft& draft, int first_output, const Sampled& sampled) {
  uint64_t passed = 1;
  job.reply.drafted_tokens += draft.guesses();
  if (job.finish) return passed;
  job.guarded([&] {
    accept(job, sampled.tokens[first_output], sampled.logits[first_output]);
    for (int row = 0; !job.finish && (row = draft.child(row, job.tokens.back())) > 0;) {
      if (job.request.cancelled && job.request.cancelled()) return;
      passed |= uint64_t{1} << row;
      count_reply_row(job, static_cast<int>(job.tokens.size()) - 1);
      ++job.reply.accepted_tokens;
      const int output = first_output + row;
      const std::vector<float> logits = wants_logits(job) ? runner_.read_logits(output) : std::vector<float>();
      accept(job, sample_again(job, output, sampled.tokens[output]), logits);
    }
  });
  return passed;
}

// Penalties and constraints depend on the tokens before a row, so deeper rows were sampled without them.
Token StepExecutor::sample_again(Job& job, int output, Token unedited) {
  std::vector<LogitEdit> edits;
  const SampleRow sample = sample_row(job.request.sampling, job.tokens, job.prompt_size(), edits);
  std::vector<uint32_t> allowed(job.request.constraint ? ceil_div(runner_.model().vocabulary, 32) : 0);
  std::vector<RowMask> masks;
  if (job.request.constraint && job.request.constraint->restrict(allowed)) masks.push_back({0, allowed});
  if (edits.empty() && masks.empty()) return unedited;
  runner_.sample({&sample, 1}, edits, masks, output);
  return runner_.read_samples().front();
}

std::vector<float> StepExecutor::force(Job& job) {
  const SequenceInput row = reply_rows(job, {});
  runner_.forward({&row, 1});
  ++job.computed;
  return runner_.read_logits();
}

SequenceInput StepExecutor::reply_rows(Job& job, const Draft& draft) {
  const KvConfig& kv = plan_.limits.kv;
  if (kv.scored() && job.computed >= job.next_rescore && !kv.recall.candidates(job.computed, job.pinned_tokens).empty())
    rescore(job);
  count_reply_row(job, job.computed);
  if (draft.guesses() > 0) return {job.sequence, SpanKind::draft, draft.tokens, draft.parents, 0, job.pinned_tokens};
  return {job.sequence, SpanKind::reply, std::span(job.tokens).subspan(job.computed, 1), {}, 0, job.pinned_tokens};
}

bool StepExecutor::is_partial(const Job& job, int position) const {
  return !plan_.limits.kv.recall.candidates(position, job.pinned_tokens).empty();
}

// The row is exact if it and all before it attend to everything.
void StepExecutor::count_reply_row(Job& job, int position) const {
  const bool partial = is_partial(job, position);
  if (!partial && job.exactness.tokens == position) ++job.exactness.tokens;
  if (position + 1 < std::ssize(job.tokens) || job.finish) return;
  job.reply.partial_steps += partial ? 1 : 0;
  ++job.reply.decode_steps;
}

// Tokens newer than a choice rank first, so they must not come to fill the budget.
void StepExecutor::rescore(Job& job) {
  if (scorer_) {
    runner_.kv().set_scores(job.sequence,
                            scorer_->score(job.sequence, job.root, std::span(job.tokens).first(job.computed + 1)));
  } else {
    runner_.kv().rescore(job.sequence, job.computed);
  }
  const int grown = std::min(job.computed / kHistoryPerRescoredToken, plan_.limits.kv.budget() / 4);
  job.next_rescore = job.computed + std::max(plan_.settings.rescore_tokens, grown);
}

bool StepExecutor::may_move(const Job& job) const {
  return plan_.limits.moves_text && job.request.read_cache && !job.request.exact_only && !runner_.kv().any_pageable();
}

void StepExecutor::add_prompt_rows(const ScheduledRows& turn, std::vector<SequenceInput>& inputs) {
  Job& job = *turn.job;
  std::vector<SequenceInput> spans =
      may_move(job) ? reuse_moved_text(runner_, cache_.memory(), plan_.settings.cache, job, turn.rows)
                    : std::vector{SequenceInput{.sequence = job.sequence,
                                                .tokens = std::span(job.tokens).subspan(job.computed, turn.rows)}};
  int moved = 0;
  int position = job.computed;
  const bool sparse = plan_.limits.kv.prefill.is_sparse(job.computed, job.sparse_end);
  for (SequenceInput& span : spans) {
    span.sparse = sparse;
    span.pinned_tokens = job.pinned_tokens;
    moved += span.skipped;
    if (moved == 0 && job.exactness.tokens == position) job.exactness.tokens += static_cast<int>(span.tokens.size());
    position += span.skipped + static_cast<int>(span.tokens.size());
  }
  job.exactness.moved |= moved > 0;
  // A job that was preempted may move the same tokens again.
  job.reply.moved_tokens = std::min(job.reply.moved_tokens + moved, job.prompt_size() - 1);
  if (job.reply.tokens.empty()) {
    job.reply.cached_tokens = std::min(job.reply.cached_tokens + moved, job.prompt_size() - 1);
    job.reply.prefill_tokens += turn.rows - moved;
    job.reply.sparse_tokens += sparse ? turn.rows : 0;
  }
  inputs.insert(inputs.end(), spans.begin(), spans.end());
}

StepExecutor::Sampled StepExecutor::forward_and_sample(std::span<const SequenceInput> inputs,
                                                       std::span<const Output> outputs) {
  std::vector<SampleRow> samples;
  std::vector<LogitEdit> edits;
  std::vector<int> attended;  // outputs whose logits are to be masked or read before sampling
  for (const auto& [job, depth] : outputs) {
    if (job != nullptr && depth == 0 && (job->request.constraint || wants_logits(*job)))
      attended.push_back(static_cast<int>(samples.size()));
    samples.push_back(job == nullptr ? SampleRow{}
                      : depth == 0   ? sample_row(job->request.sampling, job->tokens, job->prompt_size(), edits)
                                     : unedited_sample_row(job->request.sampling, job->tokens.size() + depth));
  }
  Sampled sampled{.logits = std::vector<std::vector<float>>(outputs.size())};
  if (attended.empty()) {
    runner_.forward(inputs, samples, edits);
    if (inputs.size() == 1 && inputs.front().kind == SpanKind::reply && outputs.front().job != nullptr)
      sampled.steps += run_ahead(*outputs.front().job, samples.front(), edits);
  } else {
    // The constraints work while the device does.
    runner_.forward(inputs);
    const auto words = static_cast<size_t>(ceil_div(runner_.model().vocabulary, 32));
    std::vector<uint32_t> bits(attended.size() * words);
    std::vector<RowMask> masks;
    for (const int row : attended) {
      Job& job = *outputs[row].job;
      const std::span<uint32_t> allowed = std::span(bits).subspan(masks.size() * words, words);
      job.guarded([&] {
        if (job.request.constraint && job.request.constraint->restrict(allowed)) masks.push_back({row, allowed});
      });
    }
    for (const int row : attended) {
      if (wants_logits(*outputs[row].job)) sampled.logits[row] = runner_.read_logits(row);
    }
    runner_.sample(samples, edits, masks);
  }
  if (outputs.empty()) {
    runner_.synchronize();
  } else {
    sampled.tokens = runner_.read_samples();
  }
  return sampled;
}

// Those steps must need no decision that depends on a token, no new chunk, and no other kind of attention.
int StepExecutor::steps_ahead(const Job& job) const {
  const KvConfig& kv = plan_.limits.kv;
  if (job.request.sampling.penalizes() || !job.save_points.empty()) return 0;
  const int tokens_left = job.request.max_tokens.value_or(kv.context) - static_cast<int>(job.reply.tokens.size());
  int last = std::min({job.computed + plan_.steps_ahead, job.computed + tokens_left - 1, kv.context - 2,
                       round_up(job.computed + 1, kChunkTokens) - 1});
  if (kv.scored() && is_partial(job, job.computed)) last = std::min(last, job.next_rescore - 1);
  return last > job.computed && is_partial(job, last) == is_partial(job, job.computed) ? last - job.computed : 0;
}

// Follows a step that is under way, and leaves another under way. If the reply ends meanwhile, that one only makes the
// sequence hold the reply's last token too. Returns the steps that it launched.
int StepExecutor::run_ahead(Job& job, SampleRow sample, std::span<const LogitEdit> edits) {
  int steps = 0;
  for (const int most = steps_ahead(job); steps < most && !job.finish; ++steps) {
    sample.noise_key = unedited_sample_row(job.request.sampling, job.tokens.size() + 1).noise_key;
    const Token token = runner_.forward_sample(sample, edits);
    advance(job, 1);
    job.guarded([&] {
      accept(job, token, {});
      if (!job.finish && job.request.cancelled && job.request.cancelled()) job.finish = Finish::cancelled;
    });
    if (job.finish == Finish::stop) job.tokens.push_back(token);
    count_reply_row(job, job.computed);
  }
  return steps;
}

void StepExecutor::advance(Job& job, int rows) {
  const bool was_reading = job.prefilling();
  job.computed += rows;
  const bool saves = !job.save_points.empty() && job.save_points.front() == job.computed;
  if (saves) job.save_points.erase(job.save_points.begin());
  // Others may be waiting for the whole prompt, as when a request has several choices.
  if (saves || (was_reading && !job.prefilling() && !runner_.stateful())) {
    cache_.enter_all(job);
  } else if (job.computed / kChunkTokens > (job.computed - rows) / kChunkTokens) {
    cache_.enter_full_chunks(job);
  }
  if (!was_reading || !job.reply.tokens.empty()) return;

  Reply& reply = job.reply;
  reply.prefill_seconds = job.age.seconds() - reply.queue_seconds;
  if (!job.finish && !job.prefilling() && job.request.max_tokens == 0) job.finish = Finish::length;
  if (job.request.progress) {
    job.guarded([&] {
      job.request.progress("reading the prompt", reply.prefill_tokens,
                           reply.prefill_tokens + job.prompt_size() - job.computed);
    });
  }
}

void StepExecutor::accept(Job& job, Token token, std::span<const float> logits) const {
  const Request& request = job.request;
  Reply& reply = job.reply;
  reply.decode_seconds = job.age.seconds() - reply.queue_seconds - reply.prefill_seconds;
  if (request.on_first_logits && reply.tokens.empty()) request.on_first_logits(logits);
  if (tokenizer_.ends_generation(token)) {
    job.finish = Finish::stop;
    return;
  }
  job.tokens.push_back(token);
  reply.tokens.push_back(token);
  if (request.constraint) request.constraint->accept(token);
  if (request.on_logprobs) request.on_logprobs(logprobs_of(logits, token, request.top_logprobs));
  if (request.on_token) request.on_token(token);
  if (request.max_tokens == std::ssize(reply.tokens)) {
    job.finish = Finish::length;
  } else if (std::ssize(job.tokens) >= plan_.limits.kv.context) {
    job.finish = Finish::context_length;
  }
}

}  // namespace tidepool
