#include "engine/schedule/time_slicer.h"

#include <algorithm>
#include <utility>

namespace tidepool {
namespace {

// A slice lasts so many times as long as its first step, which refills the pool.
constexpr double kUsualLength = 10;
constexpr double kLeastLength = 7;
// Where that is short, a slice grows to this. Past the dense length, a job's pages come back over many steps.
constexpr double kUnnoticedSeconds = 0.25;
// Slices shrink towards their least length so that no job waits longer.
constexpr double kPatienceSeconds = 1.7;

bool is_dense(const Schedulable& job) { return job.computed < job.dense_length; }

}  // namespace

void TimeSlicer::choose_jobs(std::span<Schedulable* const> running, double now) {
  const bool is_over = first_step_seconds_ && now >= slice_began_at_ + slice_seconds(*first_step_seconds_);
  std::vector<Schedulable*> members;
  std::vector<Schedulable*> others;
  for (Schedulable* job : running) {
    const bool decodes = job->phase() == Phase::decode;
    if (decodes) (job->in_slice && !is_over ? members : others).push_back(job);
    if (!decodes || job->in_slice) job->waiting_since = now;
    job->in_slice = false;
  }
  const bool begins = members.empty();
  const auto decoding = std::ssize(members) + std::ssize(others);
  if (all_fit(running)) {
    members.insert(members.end(), others.begin(), others.end());
  } else {
    fill_slice(members, std::move(others));
  }
  for (Schedulable* job : members) job->in_slice = true;
  const int were_left_out = std::exchange(left_out_, static_cast<int>(decoding - std::ssize(members)));
  if (!begins || were_left_out + left_out_ == 0) return;
  slice_began_at_ = now;
  first_step_seconds_.reset();
}

void TimeSlicer::charge(double seconds) { first_step_seconds_ = first_step_seconds_.value_or(seconds); }

// While all jobs fit, they are chosen anew for each step, since they grow.
double TimeSlicer::slice_seconds(double first_step) const {
  if (left_out_ == 0) return 0;
  return std::clamp(kPatienceSeconds / left_out_, kLeastLength * first_step,
                    std::max(kUsualLength * first_step, kUnnoticedSeconds));
}

// The usual case, which needs no search for shared chunks.
bool TimeSlicer::all_fit(std::span<Schedulable* const> running) const {
  if (!limits_.pool) return true;
  int64_t tokens = 0;
  for (const Schedulable* job : running) tokens += job->phase() == Phase::decode ? tokens_kept(*job) : 0;
  return tokens <= limits_.pool->capacity;
}

// A new slice goes to the job that has waited longest. Then come those that need no more than an even share of the
// pool. A job that does not fit joins even so, if its misses cost less than the step that it would otherwise need.
void TimeSlicer::fill_slice(std::vector<Schedulable*>& members, std::vector<Schedulable*> others) const {
  if (others.empty()) return;
  const PoolLimits& pool = limits_.pool.value();
  std::ranges::stable_sort(others, {}, &Schedulable::waiting_since);
  std::stable_partition(others.begin() + (members.empty() ? 1 : 0), others.end(),
                        [&](const Schedulable* job) { return tokens_kept(*job) <= pool.capacity / limits_.sequences; });
  int room = pool.capacity;
  for (size_t i = 0; i < members.size(); ++i)
    room = std::max(0, room - tokens_kept(*members[i], std::span(members).first(i)));
  for (Schedulable* job : others) {
    const int kept = tokens_kept(*job, members);
    if (!members.empty() && std::min(kept - room, job->tokens_read()) > pool.step_cost) continue;
    members.push_back(job);
    room = std::max(0, room - kept);
  }
}

// What a job adds to the pages that should stay in the pool. Those of a shared prefix are there only once.
int TimeSlicer::tokens_kept(const Schedulable& job, std::span<Schedulable* const> beside) const {
  if (!is_dense(job))
    return std::min(job.computed, job.pinned_tokens + limits_.pool.value().budgets_kept * job.grown_budget());
  int shared_chunks = 0;
  for (const Schedulable* other : beside) {
    if (is_dense(*other)) shared_chunks = std::max(shared_chunks, space_.common_chunks(job, *other));
  }
  return std::max(0, job.computed - shared_chunks * limits_.chunk_tokens);
}

}  // namespace tidepool
