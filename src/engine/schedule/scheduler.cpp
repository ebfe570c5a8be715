#include "engine/schedule/scheduler.h"

#include <algorithm>

#include "base/arithmetic.h"

namespace tidepool {
namespace {

// Clients ask for far longer replies than they get, so only this much more is promised to each.
constexpr int kPromisedReplyTokens = 1024;
constexpr size_t kMaxBackgroundJobs = 16;

}  // namespace

Scheduler::Scheduler(const ScheduleLimits& limits, KvSpace& space)
    : limits_(limits), space_(space), batcher_(limits, space) {
  for (int sequence = limits.sequences - 1; sequence >= 0; --sequence) free_sequences_.push_back(sequence);
}

Schedulable* Scheduler::add(Schedulable& job) {
  queue_for(job).push_back(&job);
  return background_.size() > kMaxBackgroundJobs ? background_.rbegin()[kMaxBackgroundJobs] : nullptr;
}

void Scheduler::remove(Schedulable& job) {
  if (!job.running) {
    std::erase(queue_for(job), &job);
    return;
  }
  std::erase(running_, &job);
  free_sequences_.push_back(job.sequence);
  job.running = false;
}

std::vector<ScheduledRows> Scheduler::schedule() {
  admit();
  while (!running_.empty()) {
    for (Schedulable* job : running_) {
      if (job->loading || (job->prefilling() && running_.size() > 1)) space_.catch_up(*job);
    }
    std::vector<ScheduledRows> step = batcher_.choose_rows(running_);
    if (make_room(step)) return step;
    if (running_.size() > 1) {
      preempt(*running_.back());
    } else {
      space_.unshare_chunk();  // a whole context fits, so a lone job gets its room in the end
    }
  }
  return {};
}

void Scheduler::admit() {
  if (!waiting_.empty() && !running_.empty() && running_.front()->background) preempt(*running_.front());
  Queue& queue = running_.empty() && waiting_.empty() ? background_ : waiting_;
  while (!queue.empty() && can_admit(*queue.front())) {
    Schedulable& job = *running_.emplace_back(queue.front());
    queue.pop_front();
    job.running = true;
    job.sequence = free_sequences_.back();
    free_sequences_.pop_back();
    space_.attach(job);
  }
}

bool Scheduler::can_admit(const Schedulable& job) {
  if (running_.empty()) return true;
  if (free_sequences_.empty() || job.background || job.budget != running_.front()->budget) return false;
  int chunks = space_.used_chunks() + chunks_promised(job);
  for (const Schedulable* other : running_)
    chunks += chunks_promised(*other) - ceil_div(other->computed, limits_.chunk_tokens);
  // Finding the shared chunks is a search, so it comes last.
  return chunks <= limits_.chunks || chunks - space_.shared_chunks(job) <= limits_.chunks;
}

int Scheduler::chunks_promised(const Schedulable& job) const {
  const int reply_tokens = std::min(job.max_tokens, job.generated + kPromisedReplyTokens);
  return ceil_div(std::min(job.prompt_tokens + reply_tokens, limits_.context_length), limits_.chunk_tokens);
}

bool Scheduler::make_room(std::span<const ScheduledRows> step) {
  int chunks = 0;
  for (const ScheduledRows& scheduled : step) chunks += space_.chunks_needed(scheduled);
  return space_.make_room(chunks);
}

// It goes on from whatever the cache still has of it by then.
void Scheduler::preempt(Schedulable& job) {
  space_.detach(job);
  remove(job);
  queue_for(job).push_front(&job);
}

std::vector<Schedulable*> Scheduler::jobs() const {
  std::vector<Schedulable*> all = running_;
  for (const Queue* queue : {&waiting_, &background_}) all.insert(all.end(), queue->begin(), queue->end());
  return all;
}

}  // namespace tidepool
