#include "engine/schedule/batcher.h"

#include <algorithm>
#include <utility>

namespace tidepool {
namespace {

constexpr int kMostStepsPassedOver = 8;
// While anyone waits for tokens, or may arrive to find a background job running, steps are so much shorter.
constexpr int kShortStepDivisor = 4;
// Beyond a short step, other prefills make a step at most so many times as long as the shortest needs.
constexpr int kMostSlowdown = 4;
// After a step of a long prefill, decoding gets this share of its time in steps of its own.
constexpr double kDecodeShare = 0.5;

int rows_to_next_stop(const Schedulable& job) {
  const int end = job.computed < job.prompt_tokens ? job.prompt_tokens : job.prefill_end();
  const int stop = job.save_points.empty() ? end : job.save_points.front();
  return (job.computed < job.sparse_end ? std::min(stop, job.sparse_end) : stop) - job.computed;
}

// Unless there is one less than `reach` before it.
void add_save_point(std::vector<int>& points, int position, int reach) {
  const auto next = std::ranges::upper_bound(points, position);
  if (next == points.begin() || position - *std::prev(next) >= reach) points.insert(next, position);
}

}  // namespace

std::vector<ScheduledRows> Batcher::choose_rows(std::span<Schedulable* const> running, double now) {
  slicer_.choose_jobs(running, now);
  std::vector<ScheduledRows> step;
  std::vector<Schedulable*> prefills;
  for (Schedulable* job : running) {
    if (!job->ready()) continue;
    if (job->phase() == Phase::decode && job->in_slice) step.push_back({.job = job, .rows = 1});
    if (job->phase() == Phase::prefill && !waits_for_shared_prefix(*job, running)) prefills.push_back(job);
  }
  last_had_decode_ = !step.empty();
  if (last_had_decode_ && slicer_.refills_pool()) prefills.clear();  // they would spoil its measure
  const auto decode_rows = static_cast<int>(step.size());
  if (decode_rows == 0) seconds_owed_to_decode_ = 0;
  const bool is_short = decode_rows > 0 || running.front()->background;
  const int most_rows = is_short ? short_step_rows() : rows_worth_sharing(prefills);
  add_prefills(std::move(prefills), std::min(most_rows, limits_.step_rows - decode_rows), step);
  return step;
}

int Batcher::short_step_rows() const { return std::max(1, limits_.step_rows / kShortStepDivisor); }

int Batcher::rows_worth_sharing(std::span<Schedulable* const> prefills) const {
  int shortest = limits_.step_rows;
  for (const Schedulable* job : prefills) shortest = std::min(shortest, job->left_to_prefill());
  return std::max(short_step_rows(), kMostSlowdown * shortest);
}

// Whether an earlier job is about to prefill a chunk or more of this one's prompt, which it can then take from the
// cache. For that, a stateful model must save its state where the two part. A short job does not wait for one that is
// being passed over.
bool Batcher::waits_for_shared_prefix(const Schedulable& job, std::span<Schedulable* const> running) {
  for (Schedulable* leader : running) {
    if (leader == &job) break;
    if (!leader->prefilling() || (leader->steps_passed_over > 0 && !is_long(job))) continue;
    const int common = space_.common_tokens(job, *leader);
    if (common - std::max(job.computed, leader->computed) < limits_.chunk_tokens) continue;
    if (limits_.stateful) add_save_point(leader->save_points, common, limits_.chunk_tokens);
    return true;
  }
  return false;
}

// Shortest first, but now and then one that has long been passed over goes before them all.
void Batcher::sort_prefills(std::vector<Schedulable*>& prefills) const {
  std::ranges::stable_sort(prefills, {}, &Schedulable::left_to_prefill);
  const auto neglected = std::ranges::max_element(prefills, {}, &Schedulable::steps_passed_over);
  if (neglected == prefills.end() || std::min((*neglected)->steps_passed_over, steps_in_order_) < kMostStepsPassedOver)
    return;
  std::rotate(prefills.begin(), neglected, std::next(neglected));
}

// A prefill that is longer than the whole step joins no other, since that would only hold the other up.
void Batcher::add_prefills(std::vector<Schedulable*> prefills, int most_rows, std::vector<ScheduledRows>& step) {
  sort_prefills(prefills);
  int free_rows = most_rows;
  const size_t decode_rows = step.size();
  last_had_long_prefill_ = false;
  for (Schedulable* job : prefills) {
    if (is_long(*job) && seconds_owed_to_decode_ > 0) continue;
    if (free_rows == 0 || (job->left_to_prefill() > most_rows && step.size() > decode_rows)) {
      ++job->steps_passed_over;
      continue;
    }
    const int rows = std::min(rows_to_next_stop(*job), free_rows);
    step.push_back({.job = job, .rows = rows});
    free_rows -= rows;
    last_had_long_prefill_ |= is_long(*job);
    if (std::exchange(job->steps_passed_over, 0) >= kMostStepsPassedOver) steps_in_order_ = 0;
  }
  if (step.size() > decode_rows) steps_in_order_ = std::min(steps_in_order_ + 1, kMostStepsPassedOver);
}

void Batcher::charge(double seconds) {
  if (last_had_decode_) slicer_.charge(seconds);
  seconds_owed_to_decode_ = last_had_long_prefill_ ? seconds * kDecodeShare : seconds_owed_to_decode_ - seconds;
}

}  // namespace tidepool
