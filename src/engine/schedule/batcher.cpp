#include "engine/schedule/batcher.h"

#include <algorithm>
#include <utility>

namespace tidepool {
namespace {

constexpr int kMostStepsPassedOver = 8;
// While anyone waits for tokens, or may arrive to find a background job running, steps are so much shorter.
constexpr int kShortStepDivisor = 4;
// After a step of a long prompt, writers get this share of its time in steps of their own.
constexpr double kWritersShare = 0.5;

int rows_to_next_stop(const Job& job) {
  const int stop = job.save_points.empty() ? job.prompt_size() : job.save_points.front();
  return (job.computed < job.sparse_end ? std::min(stop, job.sparse_end) : stop) - job.computed;
}

}  // namespace

// Whether an earlier job is about to read a chunk or more of this one's prompt. If so it waits, and takes that over.
bool Batcher::follows_another(Job& job, std::span<Job* const> running) const {
  for (Job* other : running) {
    if (other == &job || !job.request.read_cache) break;
    if (!other->prefilling() || other->root != job.root) continue;
    const int shared = std::min(shared_prefix(job.request.prompt, other->request.prompt), job.prompt_size() - 1);
    if (shared - std::max(job.computed, other->computed) < kChunkTokens) continue;
    std::vector<int>& points = other->save_points;
    const auto next = std::ranges::upper_bound(points, shared);
    const bool saved_nearby = next != points.begin() && shared - *std::prev(next) < kChunkTokens;
    if (stateful_ && !saved_nearby) points.insert(next, shared);
    return true;
  }
  return false;
}

std::vector<ScheduledRows> Batcher::plan(std::span<Job* const> running) {
  std::vector<ScheduledRows> turns;
  std::vector<Job*> readers;
  for (Job* job : running) {
    if (!job->prefilling()) {
      turns.push_back({job, 1});
    } else if (!follows_another(*job, running)) {
      readers.push_back(job);
    }
  }
  const size_t writers = turns.size();
  const bool brief = writers > 0 || running.front()->request.background;
  int room =
      std::min(step_rows_ - static_cast<int>(writers), std::max(1, step_rows_ / (brief ? kShortStepDivisor : 1)));
  if (writers == 0) seconds_owed_to_writers_ = 0;

  // The shortest first, so that a short request need not wait for a long one; and no long one joins it in its step.
  std::ranges::stable_sort(readers, {}, [](const Job* job) {
    return std::pair(job->steps_passed_over < kMostStepsPassedOver, job->prompt_size() - job->computed);
  });
  last_read_long_prompt_ = false;
  for (Job* job : readers) {
    const int wanted = rows_to_next_stop(*job);
    const bool is_long = job->prompt_size() - job->computed > step_rows_;
    if (is_long && seconds_owed_to_writers_ > 0) continue;
    if (room == 0 || (is_long && turns.size() > writers)) {
      ++job->steps_passed_over;
      continue;
    }
    turns.push_back({job, std::min(wanted, room)});
    room -= turns.back().rows;
    job->steps_passed_over = 0;
    last_read_long_prompt_ |= is_long;
  }
  return turns;
}

void Batcher::charge(double seconds) {
  seconds_owed_to_writers_ = last_read_long_prompt_ ? seconds * kWritersShare : seconds_owed_to_writers_ - seconds;
}

}  // namespace tidepool
