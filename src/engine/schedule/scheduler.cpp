#include "engine/schedule/scheduler.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/error.h"

namespace tidepool {
namespace {

// Clients ask for far longer replies than they get, so only this much is promised. Should chunks run out after all,
// the newest job is preempted, and later computes its tokens again.
constexpr int kPromisedReplyTokens = 1024;
constexpr size_t kMaxBackgroundJobs = 16;

}  // namespace

Scheduler::Scheduler(Runner& runner, const Plan& plan, const Tokenizer& tokenizer, Scorer* scorer)
    : runner_(runner),
      plan_(plan),
      cache_(runner, plan),
      batcher_(plan.limits.kv.step_rows, runner.stateful()),
      executor_(runner, plan, tokenizer, cache_, scorer) {
  for (int sequence = plan.limits.kv.sequences - 1; sequence >= 0; --sequence) free_sequences_.push_back(sequence);
}

std::shared_ptr<Job> Scheduler::submit(Request request) {
  if (last_) release(*std::exchange(last_, nullptr));
  auto job = std::make_shared<Job>();
  job->number = submitted_++;
  job->root = cache_.root_for(request);
  job->tokens = request.prompt;
  job->reply.prompt_tokens = static_cast<int>(request.prompt.size());
  job->reply.compressed = request.compressed;
  job->sparse_end = request.exact_prefill ? 0 : plan_.limits.kv.prefill.sparse_end(job->prompt_size());
  job->pinned_tokens = plan_.settings.pin ? request.system_tokens : 0;
  job->request = std::move(request);
  (job->request.background ? background_ : waiting_).push_back(job);
  if (background_.size() > kMaxBackgroundJobs)
    background_[background_.size() - 1 - kMaxBackgroundJobs]->finish = Finish::cancelled;
  return job;
}

void Scheduler::step() {
  notice_cancellations();
  retire_finished();
  admit();

  std::vector<ScheduledRows> turns;
  do {
    if (running_.empty()) return;
    std::vector<Job*> jobs;
    for (const auto& job : running_) {
      if (job->prefilling() && running_.size() > 1) cache_.catch_up(*job, false);
      jobs.push_back(job.get());
    }
    turns = batcher_.plan(jobs);
  } while (!make_room(turns));

  // Takes the replies' counts from the totals, or adds them.
  const auto count_replies = [&](int64_t sign) {
    for (const ScheduledRows& turn : turns) {
      totals_.generated_tokens += sign * std::ssize(turn.job->reply.tokens);
      totals_.drafted_tokens += sign * turn.job->reply.drafted_tokens;
      totals_.accepted_tokens += sign * turn.job->reply.accepted_tokens;
    }
  };
  for (const ScheduledRows& turn : turns) {
    if (!turn.job->started) start(*turn.job);
  }
  count_replies(-1);
  const Stopwatch watch;
  const auto [steps, prompt_rows] = executor_.run(turns);
  batcher_.charge(watch.seconds());
  count_replies(1);
  totals_.steps += steps;
  totals_.prefill_tokens += prompt_rows;
  (prompt_rows > 0 ? totals_.prefill_seconds : totals_.decode_seconds) += watch.seconds();
  retire_finished();
}

void Scheduler::notice_cancellations() {
  for (const Queue* queue : {&running_, &waiting_, &background_}) {
    for (const auto& job : *queue) {
      if (job->finish || !job->request.cancelled) continue;
      job->guarded([&] {
        if (job->request.cancelled()) job->finish = Finish::cancelled;
      });
    }
  }
}

void Scheduler::admit() {
  const auto runs_in_background = [&] { return !running_.empty() && running_.front()->request.background; };
  if (!waiting_.empty() && runs_in_background()) preempt_newest();
  Queue& queue = running_.empty() && waiting_.empty() ? background_ : waiting_;
  while (!queue.empty() && !free_sequences_.empty() && !runs_in_background() && has_room_for(*queue.front())) {
    Job& job = *running_.emplace_back(std::move(queue.front()));
    queue.pop_front();
    job.sequence = free_sequences_.back();
    free_sequences_.pop_back();
    if (!job.started) job.reply.queue_seconds = job.age.seconds();
    cache_.catch_up(job, true);
  }
}

int Scheduler::chunks_wanted(const Job& job) const {
  const int rest = job.request.max_tokens.value_or(plan_.limits.kv.context) - static_cast<int>(job.reply.tokens.size());
  const int tokens = static_cast<int>(job.tokens.size()) + std::min(rest, kPromisedReplyTokens);
  return ceil_div(std::min(tokens, plan_.limits.kv.context), kChunkTokens);
}

bool Scheduler::has_room_for(const Job& job) {
  if (running_.empty()) return true;
  int chunks = runner_.kv().store().used_chunks() + chunks_wanted(job);
  for (const auto& other : running_) chunks += chunks_wanted(*other) - ceil_div(other->computed, kChunkTokens);
  const int capacity = plan_.limits.kv.chunks();
  return chunks <= capacity || chunks - cache_.shared_chunks(job) <= capacity;
}

void Scheduler::start(Job& job) {
  job.started = true;
  job.paging_before = runner_.read_stats();
  if (job.request.on_start) job.guarded([&] { job.request.on_start(job.reply.cached_tokens); });
}

// False means that the step must be planned again. A job that runs alone always gets its room in the end.
bool Scheduler::make_room(std::span<const ScheduledRows> turns) {
  int chunks = 0;
  for (const auto& [job, rows] : turns)
    chunks += runner_.kv().chunks_needed(job->sequence, job->computed, job->computed + rows);
  if (cache_.memory().make_room(chunks, nullptr, running_.size() == 1)) return true;
  if (running_.size() > 1) preempt_newest();
  return false;
}

void Scheduler::preempt_newest() {
  std::shared_ptr<Job> job = running_.back();
  cache_.enter_all(*job);
  release(*job);
  running_.pop_back();
  Queue& queue = job->request.background ? background_ : waiting_;
  queue.push_front(std::move(job));
}

void Scheduler::release(Job& job) {
  runner_.rewind(job.sequence, {});
  free_sequences_.push_back(std::exchange(job.sequence, -1));
  job.computed = job.next_rescore = 0;
  job.exactness = {};
}

// Jobs stay queued while anything may throw, so that abandon() finds them. Callbacks may submit, so the queues are
// settled before any is called.
void Scheduler::retire_finished() {
  const auto has_finished = [](const auto& job) { return job->finish.has_value(); };
  const std::array queues = {&running_, &waiting_, &background_};
  std::vector<std::shared_ptr<Job>> finished;
  for (const Queue* queue : queues) std::ranges::copy_if(*queue, std::back_inserter(finished), has_finished);
  const bool none_remain = finished.size() == running_.size() + waiting_.size() + background_.size();
  for (const auto& job : finished) {
    if (job->started) {
      update_paging();
      job->reply.paging = totals_.paging - job->paging_before;
    }
    if (job->sequence < 0) continue;
    cache_.enter_all(*job);
    if (keeps_last_ && none_remain && job == finished.back()) {
      last_ = job;
    } else {
      release(*job);
    }
  }
  for (Queue* queue : queues) std::erase_if(*queue, has_finished);
  for (const auto& job : finished) report(*job);
  if (DraftRunner* drafter = runner_.drafter();
      drafter != nullptr && !busy() && plan_.settings.draft.residency == Residency::request_scoped)
    drafter->unload();
}

void Scheduler::report(Job& job) {
  Reply& reply = job.reply;
  reply.finish = job.finish.value();
  if (!job.request.background) {
    ++totals_.requests;
    totals_.cancelled += reply.finish == Finish::cancelled ? 1 : 0;
    totals_.prompt_tokens += reply.prompt_tokens;
    totals_.cached_tokens += reply.cached_tokens;
    if (job.started) ++(reply.cached_tokens > 0 ? cache_status_.hits : cache_status_.misses);
    cache_status_.approximate_hits += reply.moved_tokens + reply.reused_tokens > 0 ? 1 : 0;
  }
  if (job.request.on_finish) job.guarded([&] { job.request.on_finish(reply); });
}

void Scheduler::abandon(const std::optional<std::string>& failure) {
  for (Queue* queue : {&running_, &waiting_, &background_}) {
    for (const auto& job : std::exchange(*queue, {})) {
      if (job->sequence >= 0 && !failure) {
        cache_.enter_all(*job);
        release(*job);
      }
      job->finish = failure ? Finish::failed : Finish::cancelled;
      job->reply.failure = failure.value_or("");
      report(*job);
    }
  }
}

std::vector<float> Scheduler::force(Token token) {
  if (!last_ || last_->computed >= plan_.limits.kv.context) fail("there is no reply to go on with; generate one first");
  last_->tokens.resize(last_->computed);
  last_->tokens.push_back(token);
  while (!cache_.memory().make_room(runner_.kv().chunks_needed(last_->sequence, last_->computed, last_->computed + 1),
                                    nullptr, true)) {
  }
  return executor_.force(*last_);
}

EngineStatus Scheduler::status(bool with_residency) {
  cache_.describe(cache_status_);
  EngineStatus status{.cache = cache_status_, .totals = totals_};
  for (const Queue* queue : {&running_, &waiting_, &background_}) {
    for (const auto& job : *queue) {
      const bool runs = job->sequence >= 0;
      status.requests.push_back(
          {.number = job->number,
           .phase = !runs               ? Phase::waiting
                    : job->prefilling() ? Phase::prefill
                                        : Phase::decode,
           .background = job->request.background,
           .prompt_tokens = job->prompt_size(),
           .cached_tokens = job->reply.cached_tokens,
           .computed_tokens = job->computed,
           .reply_tokens = static_cast<int>(job->reply.tokens.size()),
           .seconds = job->age.seconds(),
           .decode_tokens_per_second = job->reply.decode_tokens_per_second(),
           .tokens_per_step = job->reply.tokens_per_step(),
           .residency = runs && with_residency ? runner_.kv().read_residency(job->sequence) : std::vector<float>()});
    }
  }
  return status;
}

}  // namespace tidepool
