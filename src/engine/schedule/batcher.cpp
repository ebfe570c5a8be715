#include "engine/schedule/batcher.h"

#include <algorithm>
#include <utility>

namespace tidepool {
namespace {

constexpr int kMostStepsPassedOver = 8;
// While anyone waits for tokens, or may arrive to find a background job running, steps are so much shorter.
constexpr int kShortStepDivisor = 4;
// After a step of a long prefill, decoding gets this share of its time in steps of its own.
constexpr double kDecodeShare = 0.5;

int rows_to_next_stop(const Schedulable& job) {
  const int stop = job.save_points.empty() ? job.prompt_tokens : job.save_points.front();
  return (job.computed < job.sparse_end ? std::min(stop, job.sparse_end) : stop) - job.computed;
}

// Unless there is one less than `reach` before it.
void add_save_point(std::vector<int>& points, int position, int reach) {
  const auto next = std::ranges::upper_bound(points, position);
  if (next == points.begin() || position - *std::prev(next) >= reach) points.insert(next, position);
}

}  // namespace

std::vector<ScheduledRows> Batcher::choose_rows(std::span<Schedulable* const> running) {
  std::vector<ScheduledRows> step;
  std::vector<Schedulable*> prefills;
  for (Schedulable* job : running) {
    if (!job->ready()) continue;
    if (job->phase() == Phase::decode) step.push_back({.job = job, .rows = 1});
    if (job->phase() == Phase::prefill && !waits_for_shared_prefix(*job, running)) prefills.push_back(job);
  }
  const auto decode_rows = static_cast<int>(step.size());
  if (decode_rows == 0) seconds_owed_to_decode_ = 0;
  const bool is_short = decode_rows > 0 || running.front()->background;
  const int most_rows = is_short ? std::max(1, limits_.step_rows / kShortStepDivisor) : limits_.step_rows;
  add_prefills(std::move(prefills), std::min(most_rows, limits_.step_rows - decode_rows), step);
  return step;
}

// Whether an earlier job is about to prefill a chunk or more of this one's prompt, which it can then take from the
// cache. For that, a stateful model must save its state where the two part.
bool Batcher::waits_for_shared_prefix(const Schedulable& job, std::span<Schedulable* const> running) {
  for (Schedulable* leader : running) {
    if (leader == &job) break;
    if (!leader->prefilling()) continue;
    const int common = space_.common_tokens(job, *leader);
    if (common - std::max(job.computed, leader->computed) < limits_.chunk_tokens) continue;
    if (limits_.stateful) add_save_point(leader->save_points, common, limits_.chunk_tokens);
    return true;
  }
  return false;
}

// Those that have been passed over too often go first, and then the shortest. A long prefill, one of several steps,
// joins no other, since that would hold the other up.
void Batcher::add_prefills(std::vector<Schedulable*> prefills, int free_rows, std::vector<ScheduledRows>& step) {
  std::ranges::stable_sort(prefills, {}, [](const Schedulable* job) {
    return std::pair(job->steps_passed_over < kMostStepsPassedOver, job->left_to_prefill());
  });
  const size_t decode_rows = step.size();
  last_had_long_prefill_ = false;
  for (Schedulable* job : prefills) {
    const bool is_long = job->left_to_prefill() > limits_.step_rows;
    if (is_long && seconds_owed_to_decode_ > 0) continue;
    if (free_rows == 0 || (is_long && step.size() > decode_rows)) {
      ++job->steps_passed_over;
      continue;
    }
    const int rows = std::min(rows_to_next_stop(*job), free_rows);
    step.push_back({.job = job, .rows = rows});
    free_rows -= rows;
    job->steps_passed_over = 0;
    last_had_long_prefill_ |= is_long;
  }
}

void Batcher::charge(double seconds) {
  seconds_owed_to_decode_ = last_had_long_prefill_ ? seconds * kDecodeShare : seconds_owed_to_decode_ - seconds;
}

}  // namespace tidepool
