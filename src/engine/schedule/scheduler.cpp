#include "engine/schedule/scheduler.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "base/arithmetic.h"

namespace tidepool {
namespace {

// Clients ask for far longer replies than they get, so only this much more is promised to each.
constexpr int kPromisedReplyTokens = 1024;
constexpr size_t kMaxBackgroundJobs = 16;
// For so long, a job lets later ones go first. That is 25 s for 100,000 tokens.
constexpr double kPatienceSecondsPerToken = 250e-6;
constexpr int kMostPreemptions = 8;

int work_left(const Schedulable& job) {
  return job.prompt_tokens + job.generated - (job.running ? job.computed : job.cached);
}

// Of jobs that come together the shortest goes first, and yet every job is the first in the end.
double deadline(const Schedulable* job) { return job->arrived_at + kPatienceSecondsPerToken * work_left(*job); }

}  // namespace

Scheduler::Scheduler(const ScheduleLimits& limits, KvSpace& space, Clock clock)
    : limits_(limits), space_(space), clock_(std::move(clock)), batcher_(limits, space) {
  for (int sequence = limits.sequences - 1; sequence >= 0; --sequence) free_sequences_.push_back(sequence);
}

Schedulable* Scheduler::add(Schedulable& job) {
  job.arrived_at = clock_();
  job.cached = space_.cached_tokens(job);
  queue_for(job).push_back(&job);
  may_admit_ = true;
  return background_.size() > kMaxBackgroundJobs ? background_.rbegin()[kMaxBackgroundJobs] : nullptr;
}

void Scheduler::remove(Schedulable& job) {
  may_admit_ = true;
  if (!job.running) {
    std::erase(queue_for(job), &job);
    return;
  }
  std::erase(running_, &job);
  free_sequences_.push_back(job.sequence);
  job.running = job.in_slice = false;
}

std::vector<ScheduledRows> Scheduler::schedule() {
  if (may_admit_) admit_waiting();
  if (running_.empty() && !background_.empty()) admit(*background_.front());
  may_admit_ = false;
  while (!running_.empty()) {
    for (Schedulable* job : running_) {
      if (job->loading || (job->prefilling() && running_.size() > 1)) space_.catch_up(*job);
    }
    std::vector<ScheduledRows> step = batcher_.choose_rows(running_, clock_());
    if (const Vacancy vacancy = space_.make_room(step); vacancy != Vacancy::lacking) {
      if (vacancy == Vacancy::coming) step = those_with_room(step);
      may_admit_ |= !step.empty() && step.back().job->prefilling();
      return step;
    }
    if (running_.size() > 1) {
      preempt(*running_.back());
    } else {
      space_.unshare_chunk();  // a whole context fits, so a lone job gets its room in the end
    }
  }
  return {};
}

// The others sit the step out. Decode rows come first, and so get the first chunks that are free.
std::vector<ScheduledRows> Scheduler::those_with_room(std::span<const ScheduledRows> step) {
  std::vector<ScheduledRows> kept;
  for (const ScheduledRows& scheduled : step) {
    kept.push_back(scheduled);
    if (space_.make_room(kept) != Vacancy::enough) kept.pop_back();
  }
  return kept;
}

void Scheduler::admit_waiting() {
  if (!waiting_.empty() && !running_.empty() && running_.front()->background) preempt(*running_.front());
  if (!free_sequences_.empty()) {
    for (Schedulable* job : waiting_) job->cached = space_.cached_tokens(*job);
  }
  std::ranges::stable_sort(waiting_, {}, deadline);
  const Schedulable* blocked = nullptr;  // the first that stays behind
  for (Schedulable* job : Queue(waiting_)) {
    if (blocked != nullptr && !may_pass(*job, *blocked)) continue;
    if (fits(*job, nullptr)) {
      admit(*job);
    } else if (Schedulable* victim = victim_for(*job); victim != nullptr && fits(*job, victim)) {
      preempt(*victim);
      admit(*job);
    } else if (blocked == nullptr) {
      blocked = job;
    }
  }
}

void Scheduler::admit(Schedulable& job) {
  std::erase(queue_for(job), &job);
  running_.push_back(&job);
  job.running = true;
  job.waiting_since = clock_();
  job.sequence = free_sequences_.back();
  free_sequences_.pop_back();
  space_.attach(job);
}

// Beside the running jobs, but for the one that is `leaving`, if any.
bool Scheduler::fits(const Schedulable& job, const Schedulable* leaving) {
  if (running_.empty()) return true;
  if ((free_sequences_.empty() && leaving == nullptr) || job.budget != running_.front()->budget) return false;
  int chunks = space_.used_chunks() + chunks_promised(job) - (leaving != nullptr ? chunks_promised(*leaving) : 0);
  for (const Schedulable* other : running_)
    chunks += chunks_promised(*other) - ceil_div(other->computed, limits_.chunk_tokens);
  // Finding the shared chunks is a search, so it comes last.
  return chunks <= limits_.chunks || chunks - space_.shared_chunks(job) <= limits_.chunks;
}

// Jobs that come after a blocked one's deadline leave room for it, so that it waits only for those that came before.
bool Scheduler::may_pass(const Schedulable& job, const Schedulable& blocked) const {
  const auto came_late = [&](const Schedulable& each) { return each.arrived_at > deadline(&blocked); };
  if (!came_late(job)) return true;
  int chunks = chunks_promised(blocked) + chunks_promised(job);
  for (const Schedulable* other : running_) chunks += came_late(*other) ? chunks_promised(*other) : 0;
  return chunks <= limits_.chunks && job.budget == blocked.budget;
}

// The long prefill that a new, short job may displace, or null. One that would lose its work is spared. So is the last
// of them if it has often given way, which ensures that the most urgent one ends.
Schedulable* Scheduler::victim_for(const Schedulable& job) const {
  if (job.generated > 0 || work_left(job) > limits_.step_rows) return nullptr;
  std::vector<Schedulable*> prefills;
  std::ranges::copy_if(running_, std::back_inserter(prefills), [&](const Schedulable* each) {
    return each->phase() == Phase::prefill && batcher_.is_long(*each) &&
           (each->resumable || each->computed <= limits_.step_rows);
  });
  if (prefills.empty() || (prefills.size() == 1 && prefills.front()->preemptions >= kMostPreemptions)) return nullptr;
  return std::ranges::max(prefills, {}, deadline);
}

int Scheduler::chunks_promised(const Schedulable& job) const {
  const int reply_tokens = std::min(job.max_tokens, job.generated + kPromisedReplyTokens);
  return ceil_div(std::min(job.prompt_tokens + reply_tokens, limits_.context_length), limits_.chunk_tokens);
}

// It goes on from whatever the cache still has of it by then. The last token of a reply is decoded, for its logits.
void Scheduler::preempt(Schedulable& job) {
  space_.detach(job);
  remove(job);
  ++job.preemptions;
  job.steps_passed_over = 0;
  job.cached = space_.cached_tokens(job);
  job.reply_to_prefill = std::max(0, std::min(job.generated - 1, job.dense_length - job.prompt_tokens));
  queue_for(job).push_front(&job);
}

std::vector<Schedulable*> Scheduler::jobs() const {
  std::vector<Schedulable*> all = running_;
  for (const Queue* queue : {&waiting_, &background_}) all.insert(all.end(), queue->begin(), queue->end());
  return all;
}

}  // namespace tidepool
