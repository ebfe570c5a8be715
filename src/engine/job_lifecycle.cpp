#include "engine/job_lifecycle.h"

#include <utility>
#include <vector>

namespace tidepool {
namespace {

void add_reply_tokens(const Job& job, EngineTotals& totals) {
  totals.generated_tokens += job.generated;
  totals.drafted_tokens += job.reply.drafted_tokens;
  totals.accepted_tokens += job.reply.accepted_tokens;
}

RequestStatus status_of(const Job& job) {
  return {.number = job.number,
          .phase = job.phase(),
          .background = job.background,
          .prompt_tokens = job.prompt_tokens,
          .cached_tokens = job.reply.cached_tokens,
          .computed_tokens = job.computed,
          .reply_tokens = job.generated,
          .seconds = job.age.seconds(),
          .decode_tokens_per_second = job.reply.decode_tokens_per_second(),
          .tokens_per_step = job.reply.tokens_per_step()};
}

}  // namespace

Job JobLifecycle::make_job(Request request) const {
  KvConfig kv = plan_.limits.kv;
  if (request.budget) kv.recall = plan_.recall_with_budget(*request.budget);
  Job job;
  job.number = submitted_;
  job.background = request.background;
  job.budget = kv.budget();
  job.context_per_budget = kv.recall.context_per_budget;
  job.prompt_tokens = job.reply.prompt_tokens = static_cast<int>(request.prompt.size());
  job.max_tokens = request.max_tokens.value_or(kv.context);
  job.sparse_end = request.exact_prefill ? 0 : kv.prefill.sparse_end(job.prompt_tokens);
  job.root = cache_.root_for(request);
  job.recall = kv.recall;
  job.dense_length = kv.first_partial_position();
  job.pinned_tokens = plan_.limits.kv.pins ? request.system_tokens : 0;
  job.resumable = request.read_cache && request.write_cache;
  job.rescores = plan_.rescores();
  job.tokens = request.prompt;
  job.reply.compressed = request.compressed;
  job.request = std::move(request);
  return job;
}

void JobLifecycle::submit(Request request) {
  Job job = make_job(std::move(request));
  Job& stored = jobs_[submitted_++] = std::move(job);
  try {
    if (Schedulable* crowded_out = scheduler_.add(stored)) Job::of(*crowded_out).finish = Finish::cancelled;
  } catch (const std::bad_alloc&) {
    jobs_.erase(submitted_ - 1);
    throw;
  }
}

void JobLifecycle::start(std::span<const ScheduledRows> step) {
  for (const ScheduledRows& scheduled : step) {
    Job& job = Job::of(*scheduled.job);
    if (job.started()) continue;
    job.paging_at_start = runner_.read_stats();
    if (job.request.on_start) job.guarded([&] { job.request.on_start(job.reply.cached_tokens); });
  }
}

void JobLifecycle::notice_cancellations() {
  for (auto& entry : jobs_) {
    Job& job = entry.second;
    job.guarded([&] {
      if (!job.finish && job.is_cancelled()) job.finish = Finish::cancelled;
    });
  }
}

void JobLifecycle::cancel_background() {
  for (auto& [number, job] : jobs_) {
    if (job.background && !job.finish) job.finish = Finish::cancelled;
  }
  retire_finished();
}

void JobLifecycle::retire_finished() {
  std::vector<Job*> finished;
  for (Schedulable* each : scheduler_.jobs()) {
    Job& job = Job::of(*each);
    if (!job.finish) continue;
    finished.push_back(&job);
    if (job.started()) {
      read_paging();
      job.reply.paging = totals_.paging - *job.paging_at_start;
    }
    if (job.running) space_.detach(job);
  }
  retire(finished);
}

void JobLifecycle::abandon(const std::optional<std::string>& failure) {
  std::vector<Job*> all;
  for (Schedulable* each : scheduler_.jobs()) {
    Job& job = *all.emplace_back(&Job::of(*each));
    if (job.running && !failure) space_.detach(job);
    job.finish = failure ? Finish::failed : Finish::cancelled;
    job.reply.failure = failure.value_or("");
  }
  retire(all);
}

// Jobs stay scheduled while the device may throw, so that abandon() finds them. All leave before any is reported, so
// that a callback finds the engine settled.
void JobLifecycle::retire(std::span<Job* const> jobs) {
  std::vector<Job> retired;
  retired.reserve(jobs.size());
  for (Job* job : jobs) {
    scheduler_.remove(*job);
    job->reply.finish = job->finish.value();
    count(*job);
    retired.push_back(std::move(jobs_.extract(job->number).mapped()));
  }
  for (Job& job : retired) {
    if (job.request.on_finish) job.guarded([&] { job.request.on_finish(job.reply); });
  }
}

void JobLifecycle::count(const Job& job) {
  add_reply_tokens(job, totals_);
  if (job.background) return;
  const Reply& reply = job.reply;
  ++totals_.requests;
  totals_.cancelled += reply.finish == Finish::cancelled ? 1 : 0;
  totals_.prompt_tokens += reply.prompt_tokens;
  totals_.cached_tokens += reply.cached_tokens;
  if (job.started()) ++(reply.cached_tokens > 0 ? lookups_.hits : lookups_.misses);
  lookups_.approximate_hits += reply.moved_tokens + reply.reused_tokens > 0 ? 1 : 0;
}

void JobLifecycle::count_steps(int steps, int prefill_rows, double seconds) {
  totals_.steps += steps;
  totals_.prefill_tokens += prefill_rows;
  (prefill_rows > 0 ? totals_.prefill_seconds : totals_.decode_seconds) += seconds;
}

EngineStatus JobLifecycle::status() const {
  EngineStatus status{.cache = lookups_, .totals = totals_};
  cache_.describe(status.cache);
  for (const Schedulable* each : scheduler_.jobs()) {
    status.requests.push_back(status_of(Job::of(*each)));
    add_reply_tokens(Job::of(*each), status.totals);
  }
  return status;
}

EngineStatus JobLifecycle::status_with_residency() {
  read_paging();
  EngineStatus all = status();
  for (RequestStatus& request : all.requests) {
    if (const Job& job = jobs_.at(request.number); job.running)
      request.residency = runner_.kv().read_residency(job.sequence);
  }
  return all;
}

}  // namespace tidepool
