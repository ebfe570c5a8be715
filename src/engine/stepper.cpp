#include "engine/stepper.h"

#include <algorithm>

#include "engine/cache/moved_text.h"

namespace tidepool {
namespace {

// The interval between two choices of chunks grows with the history, at this rate.
constexpr int kHistoryPerRescoredToken = 45;

bool wants_logits(const Job& job) {
  return job.request.on_logprobs || (job.request.on_first_logits && job.reply.tokens.empty());
}

}  // namespace

Stepper::Stepper(Runner& runner, const Plan& plan, const Tokenizer& tokenizer, PrefixCache& cache,
                 const Progress& progress)
    : runner_(runner), plan_(plan), tokenizer_(tokenizer), cache_(cache) {
  if (plan.scorer) scorer_ = std::make_unique<Scorer>(*plan.scorer, plan.device, tokenizer, progress);
}

int Stepper::run(std::span<const Turn> turns) {
  std::vector<Extension> extensions;
  // For each row that yields logits, the job that wants a token of it. One that was set aside knows its next already.
  std::vector<Job*> outputs;
  int prompt_rows = 0;
  for (const Turn& turn : turns) {
    Job& job = *turn.job;
    const bool at_end = job.held + turn.rows == std::ssize(job.tokens);
    if (!job.reading()) {
      extensions.push_back(reply_row(job));
      outputs.push_back(at_end ? &job : nullptr);
      continue;
    }
    const size_t first = extensions.size();
    add_prompt_rows(turn, extensions);
    for (const Extension& span : std::span(extensions).subspan(first))
      prompt_rows += static_cast<int>(span.tokens.size());
    if (at_end && job.request.max_tokens != 0) {
      extensions.back().outputs = 1;
      outputs.push_back(&job);
    }
  }

  const std::vector<std::vector<float>> logits = forward_and_sample(extensions, outputs);
  const std::vector<Token> sampled = outputs.empty() ? std::vector<Token>() : runner_.read_samples();
  if (outputs.empty()) runner_.synchronize();
  for (const Turn& turn : turns) advance(*turn.job, turn.rows);
  for (size_t row = 0; row < outputs.size(); ++row) {
    Job* job = outputs[row];
    if (job != nullptr && !job->finish) job->guarded([&] { accept(*job, sampled[row], logits[row]); });
  }
  return prompt_rows;
}

std::vector<float> Stepper::force(Job& job) {
  const Extension row = reply_row(job);
  runner_.forward({&row, 1});
  ++job.held;
  return runner_.read_logits();
}

// The row is exact if it and all before it attend to everything.
Extension Stepper::reply_row(Job& job) {
  const bool partial = !plan_.limits.kv.recall.candidates(job.held, job.pinned_tokens).empty();
  if (partial && plan_.limits.kv.scored() && job.held >= job.next_rescore) rescore(job);
  if (!partial && job.exact()) ++job.exactness.tokens;
  if (job.held + 1 == std::ssize(job.tokens)) {
    job.reply.partial_steps += partial ? 1 : 0;
    ++job.reply.decode_steps;
  }
  return {.sequence = job.sequence,
          .kind = SpanKind::reply,
          .tokens = std::span(job.tokens).subspan(job.held, 1),
          .pinned_tokens = job.pinned_tokens};
}

// Tokens newer than a choice rank first, so they must not come to fill the budget.
void Stepper::rescore(Job& job) {
  if (scorer_) {
    runner_.kv().set_scores(job.sequence,
                            scorer_->score(job.sequence, job.root, std::span(job.tokens).first(job.held + 1)));
  } else {
    runner_.kv().rescore(job.sequence, job.held);
  }
  const int grown = std::min(job.held / kHistoryPerRescoredToken, plan_.limits.kv.budget() / 4);
  job.next_rescore = job.held + std::max(plan_.settings.rescore_tokens, grown);
}

void Stepper::add_prompt_rows(const Turn& turn, std::vector<Extension>& extensions) {
  Job& job = *turn.job;
  const bool may_move = plan_.limits.moves_text && job.request.read_cache && !job.request.exact_only &&
                        !runner_.kv().store().any_pageable();
  const std::vector<Extension> spans =
      may_move ? reuse_moved_text(runner_, cache_.memory().finder(), plan_.settings.cache, job, turn.rows)
               : std::vector{
                     Extension{.sequence = job.sequence, .tokens = std::span(job.tokens).subspan(job.held, turn.rows)}};
  int moved = 0;
  int position = job.held;
  for (const Extension& span : spans) {
    moved += span.skipped;
    if (moved == 0 && job.exactness.tokens == position) job.exactness.tokens += static_cast<int>(span.tokens.size());
    position += span.skipped + static_cast<int>(span.tokens.size());
  }
  job.exactness.moved |= moved > 0;
  job.reply.moved_tokens += moved;
  if (job.reply.tokens.empty()) {
    job.reply.cached_tokens += moved;
    job.reply.read_tokens += turn.rows - moved;
  }
  extensions.insert(extensions.end(), spans.begin(), spans.end());
}

// Returns the logits of those rows whose jobs want them.
std::vector<std::vector<float>> Stepper::forward_and_sample(std::span<const Extension> extensions,
                                                            std::span<Job* const> outputs) {
  std::vector<SampleRow> samples;
  std::vector<LogitEdit> edits;
  bool plain = true;
  for (const Job* job : outputs) {
    samples.push_back(job != nullptr ? sample_row(job->request.sampling, job->tokens, job->prompt_size(), edits)
                                     : SampleRow{});
    plain &= job == nullptr || !(job->request.guide || wants_logits(*job));
  }
  std::vector<std::vector<float>> logits(outputs.size());
  if (plain) {
    runner_.forward(extensions, samples, edits);
    return logits;
  }

  // The guides work while the device does.
  runner_.forward(extensions);
  const auto words = static_cast<size_t>(ceil_div(runner_.model().vocabulary, 32));
  std::vector<uint32_t> bits(outputs.size() * words);
  std::vector<RowMask> masks;
  for (int row = 0; row < std::ssize(outputs); ++row) {
    Job* job = outputs[row];
    if (job == nullptr || !job->request.guide) continue;
    const std::span<uint32_t> allowed = std::span(bits).subspan(row * words, words);
    job->guarded([&] {
      if (job->request.guide->restrict(allowed)) masks.push_back({row, allowed});
    });
  }
  for (int row = 0; row < std::ssize(outputs); ++row) {
    if (outputs[row] != nullptr && wants_logits(*outputs[row])) logits[row] = runner_.read_logits(row);
  }
  runner_.sample(samples, edits, masks);
  return logits;
}

void Stepper::advance(Job& job, int rows) {
  const bool was_reading = job.reading();
  job.held += rows;
  const bool saves = !job.save_points.empty() && job.save_points.front() == job.held;
  if (saves) job.save_points.erase(job.save_points.begin());
  // Others may be waiting for the whole prompt, as when a request has several choices.
  if (saves || (was_reading && !job.reading() && !runner_.recurrent())) {
    cache_.enter_all(job);
  } else if (job.held / kChunkTokens > (job.held - rows) / kChunkTokens) {
    cache_.enter_full_chunks(job);
  }
  if (!was_reading || !job.reply.tokens.empty()) return;

  Reply& reply = job.reply;
  reply.prefill_seconds = job.age.seconds() - reply.queue_seconds;
  if (!job.reading() && job.request.max_tokens == 0) job.finish = Finish::length;
  if (job.request.progress) {
    job.guarded([&] {
      job.request.progress("reading the prompt", reply.read_tokens, reply.read_tokens + job.prompt_size() - job.held);
    });
  }
}

void Stepper::accept(Job& job, Token token, std::span<const float> logits) const {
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
  if (request.guide) request.guide->accept(token);
  if (request.on_logprobs) request.on_logprobs(logprobs_of(logits, token, request.top_logprobs));
  if (request.on_token) request.on_token(token);
  if (request.max_tokens == std::ssize(reply.tokens)) {
    job.finish = Finish::length;
  } else if (std::ssize(job.tokens) >= plan_.limits.kv.context) {
    job.finish = Finish::window;
  }
}

}  // namespace tidepool
