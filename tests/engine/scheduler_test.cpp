#include "engine/schedule/scheduler.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <deque>
#include <map>
#include <optional>
#include <random>
#include <set>
#include <utility>

#include "base/arithmetic.h"

// The scheduler alone: no model, and a space that only counts.
namespace tidepool {
namespace {

constexpr int kChunk = 16;

class CountedSpace final : public KvSpace {
 public:
  explicit CountedSpace(int chunks) : chunks_(chunks) {}

  int used_chunks() const override {
    int used = 0;
    for (const Schedulable* job : attached_) used += ceil_div(job->computed, kChunk);
    return used;
  }
  int cached_tokens(const Schedulable& job) override { return cache[job.number]; }
  int common_chunks(const Schedulable& /*one*/, const Schedulable& /*other*/) const override { return common / kChunk; }
  int shared_chunks(const Schedulable& /*job*/) override { return shared; }
  int common_tokens(const Schedulable& /*follower*/, const Schedulable& /*leader*/) const override { return common; }

  void attach(Schedulable& job) override {
    attached_.insert(&job);
    job.computed = cache[job.number];
  }
  void catch_up(Schedulable& job) override {
    for (const Schedulable* other : attached_) job.computed = std::max(job.computed, std::min(common, other->computed));
  }
  void detach(Schedulable& job) override {
    attached_.erase(&job);
    job.computed = 0;
  }

  Vacancy make_room(std::span<const ScheduledRows> step) override {
    int chunks = used_chunks();
    for (const auto& [job, rows] : step)
      chunks += copies + ceil_div(job->computed + rows, kChunk) - ceil_div(job->computed, kChunk);
    return chunks > chunks_ ? Vacancy::lacking : chunks + lent > chunks_ ? Vacancy::coming : Vacancy::enough;
  }
  void unshare_chunk() override { --copies; }

  int common = 0;  // tokens with which all prompts begin
  int shared = 0;
  int lent = 0;                   // chunks that will be free
  std::map<uint64_t, int> cache;  // tokens, by a job's number
  int copies = 0;                 // chunks that a job must copy before it writes

 private:
  int chunks_;
  std::set<const Schedulable*> attached_;
};

class SchedulerTest : public ::testing::Test {
 protected:
  using Rows = std::vector<std::pair<uint64_t, int>>;  // a job's number, and how many it got

  // The limits hold from the first call on.
  CountedSpace& space() { return space_ ? *space_ : space_.emplace(limits.chunks); }
  Scheduler& scheduler() {
    return scheduler_ ? *scheduler_ : scheduler_.emplace(limits, space(), [this] { return now; });
  }

  // Jobs are numbered from 0.
  Schedulable& add(Schedulable job) {
    job.number = jobs_.size();
    crowded_out = scheduler().add(jobs_.emplace_back(std::move(job)));
    return jobs_.back();
  }
  Schedulable& add(int prompt_tokens, int max_tokens) {
    return add({.prompt_tokens = prompt_tokens, .max_tokens = max_tokens});
  }

  // Does to the counts what a model's step would.
  Rows step(double seconds = 0) {
    Rows given;
    for (const auto& [job, rows] : scheduler().schedule()) {
      given.emplace_back(job->number, rows);
      job->computed += rows;
      std::erase(job->save_points, job->computed);
      if (job->computed < job->prompt_tokens + job->generated) continue;
      job->generated = std::min(job->generated + 1, job->max_tokens);
      if (job->generated < job->max_tokens) continue;
      space().detach(*job);
      scheduler().remove(*job);
    }
    now += seconds;
    scheduler().charge(seconds);
    return given;
  }

  ScheduleLimits limits{
      .sequences = 4, .context_length = 4096, .step_rows = 128, .chunks = 256, .chunk_tokens = kChunk};
  Schedulable* crowded_out = nullptr;
  double now = 0;

 private:
  std::optional<CountedSpace> space_;
  std::optional<Scheduler> scheduler_;
  std::deque<Schedulable> jobs_;
};

TEST_F(SchedulerTest, AJobWaitsPrefillsInWholeStepsAndThenDecodes) {
  const Schedulable& job = add(300, 3);
  EXPECT_EQ(job.phase(), Phase::waiting);
  EXPECT_EQ(step(), (Rows{{0, 128}}));
  EXPECT_EQ(job.phase(), Phase::prefill);
  EXPECT_EQ(step(), (Rows{{0, 128}}));
  EXPECT_EQ(step(), (Rows{{0, 44}}));
  EXPECT_EQ(job.phase(), Phase::decode);
  EXPECT_EQ(step(), (Rows{{0, 1}}));
  EXPECT_EQ(step(), (Rows{{0, 1}}));
  EXPECT_EQ(step(), Rows());
}

TEST_F(SchedulerTest, WhileChunksAreLentOnlyTheJobsThatNeedThemWait) {
  const Schedulable& at_chunk_end = add(kChunk, 50);
  add(3, 50);
  step();
  const Schedulable& prefill = add(100, 1);
  space().lent = limits.chunks - 2;
  EXPECT_EQ(step(), (Rows{{1, 1}}));
  --space().lent;
  EXPECT_EQ(step(), (Rows{{1, 1}, {0, 1}}));
  space().lent = 0;
  EXPECT_EQ(step(), (Rows{{1, 1}, {0, 1}, {2, 32}}));
  EXPECT_EQ(at_chunk_end.preemptions + prefill.preemptions, 0);
}

TEST_F(SchedulerTest, AStepEndsAtASavePointAndWhereSparsePrefillDoes) {
  add({.prompt_tokens = 200, .max_tokens = 1, .sparse_end = 70, .save_points = {30, 199}});
  for (const int rows : {30, 40, 128, 1, 1}) EXPECT_EQ(step(), (Rows{{0, rows}}));
}

TEST_F(SchedulerTest, DecodeRowsComeFirstAndShortenThePrefillBesideThem) {
  add(30, 1);
  add(10, 50);
  EXPECT_EQ(step(), (Rows{{1, 10}, {0, 30}}));
  add(100, 1);
  EXPECT_EQ(step(), (Rows{{1, 1}, {2, 32}}));
}

TEST_F(SchedulerTest, DecodingGetsHalfTheTimeOfALongPrefillsStepToItself) {
  add(10, 50);
  step();
  add(1000, 1);
  EXPECT_EQ(step(1.0), (Rows{{0, 1}, {1, 32}}));
  for (int i = 0; i < 4; ++i) EXPECT_EQ(step(0.125), (Rows{{0, 1}}));
  EXPECT_EQ(step(), (Rows{{0, 1}, {1, 32}}));
}

TEST_F(SchedulerTest, ShortPromptsPassALongOneButNotForEver) {
  add(1000, 1);
  for (uint64_t number = 1; number <= 8; ++number) {
    add(20, 1);
    EXPECT_EQ(step(), (Rows{{number, 20}}));
  }
  add(20, 1);
  EXPECT_EQ(step(), (Rows{{0, 80}}));
  EXPECT_EQ(step(), (Rows{{9, 20}}));
}

TEST_F(SchedulerTest, PrefillsShareAStepOnlyWithThoseOfAboutTheirLength) {
  for (const int prompt_tokens : {5, 20, 50, 70}) add(prompt_tokens, 1);
  EXPECT_EQ(step(), (Rows{{0, 5}, {1, 20}}));
  EXPECT_EQ(step(), (Rows{{2, 50}, {3, 70}}));
}

TEST_F(SchedulerTest, AJobSitsStepsOutWhileItsChunksAreChosen) {
  Schedulable& scored = add({.prompt_tokens = 10, .max_tokens = 9, .dense_length = 11, .rescores = true});
  add(10, 9);
  EXPECT_EQ(step(), (Rows{{0, 10}, {1, 10}}));
  EXPECT_EQ(step(), (Rows{{0, 1}, {1, 1}}));
  EXPECT_EQ(step(), (Rows{{1, 1}}));
  scored.next_rescore = 12;
  EXPECT_EQ(step(), (Rows{{0, 1}, {1, 1}}));
  EXPECT_EQ(step(), (Rows{{1, 1}}));
}

TEST_F(SchedulerTest, AJobThatIsNotReadySitsStepsOut) {
  Schedulable& constrained = add(10, 5);
  step();
  Schedulable& loading = add({.prompt_tokens = 20, .max_tokens = 5, .loading = true});
  EXPECT_EQ(step(), (Rows{{0, 1}}));
  EXPECT_EQ(loading.phase(), Phase::loading);
  constrained.mask_is_late = true;
  EXPECT_EQ(step(), Rows());
  loading.loading = false;
  EXPECT_EQ(step(), (Rows{{1, 20}}));
  constrained.mask_is_late = false;
  EXPECT_EQ(step(), (Rows{{0, 1}, {1, 1}}));
}

TEST_F(SchedulerTest, AJobWaitsForASequence) {
  limits.sequences = 2;
  const Schedulable& first = add(10, 1);
  const Schedulable& second = add(10, 5);
  const Schedulable& third = add(10, 5);
  EXPECT_EQ(step(), (Rows{{0, 10}, {1, 10}}));
  EXPECT_EQ(step(), (Rows{{1, 1}, {2, 10}}));
  EXPECT_NE(second.sequence, first.sequence);
  EXPECT_EQ(third.sequence, first.sequence);
}

TEST_F(SchedulerTest, AJobIsAdmittedIfItsPromptAndSomeOfItsReplyFitAndOtherwiseBlocksNoOther) {
  add(1024, 4000);                             // is promised half of the chunks
  const Schedulable& fitting = add(1000, 24);  // a quarter
  step();
  const Schedulable& too_long = add(1000, 25);
  step(1000);
  const Schedulable& later = add(1000, 1);
  step();
  EXPECT_TRUE(fitting.running && later.running);
  EXPECT_FALSE(too_long.running);
}

TEST_F(SchedulerTest, TheJobWithTheLeastWorkLeftIsAdmittedFirst) {
  limits.sequences = 1;
  space().cache[2] = 2990;
  for (const int prompt_tokens : {100, 50, 3000}) add(prompt_tokens, 1);
  for (const Rows::value_type& only : Rows{{2, 10}, {1, 50}, {0, 100}}) EXPECT_EQ(step(), Rows{only});
}

TEST_F(SchedulerTest, AJobThatNeedsAllChunksEndsThoughShortOnesKeepComing) {
  add(10, 20);
  const Schedulable& whole = add(4090, 6);
  for (int steps = 0; whole.generated < 6; ++steps) {
    ASSERT_LT(steps, 5000);
    if (steps % 10 == 0) add(10, 20);
    step(0.01);
  }
}

// With the step that it arrives in, that is under two full ones. Its save point makes it take two steps of its own.
TEST_F(SchedulerTest, AShortJobBehindFiveLongOnesWaitsForFewerRowsThanAStepHas) {
  limits.chunks = 2048;
  for (int i = 0; i < 5; ++i) add(1000 + 37 * i, 1);
  for (int pause = 0; !scheduler().jobs().empty(); pause = (pause + 1) % 3) {
    for (int i = 0; i < pause; ++i) step(1);
    const Schedulable& quick = add({.prompt_tokens = 9, .max_tokens = 1, .save_points = {5}});
    int rows = 0;
    while (quick.generated == 0) {
      for (const auto& [number, own] : step(1)) rows += own;
    }
    ASSERT_LT(rows, limits.step_rows);
  }
}

TEST_F(SchedulerTest, AShortJobDisplacesThePrefillWithMostLeftUnlessThatWouldLoseItsWork) {
  limits.sequences = 2;
  limits.chunks = 1024;
  const Schedulable& uncached = add({.prompt_tokens = 3000, .max_tokens = 1, .resumable = false});
  for (int i = 0; i < 2; ++i) step();
  const Schedulable& shorter = add(1000, 1);
  step();
  add(5, 1);
  EXPECT_EQ(step(), (Rows{{2, 5}}));
  EXPECT_TRUE(uncached.running && !shorter.running);
}

TEST_F(SchedulerTest, APreemptedReplyIsPrefilledUpToItsDenseLength) {
  limits.sequences = 2;
  add(16, 3000);
  const Schedulable& newest = add({.prompt_tokens = 16, .max_tokens = 3000, .dense_length = 200});
  while (newest.preemptions == 0 || scheduler().jobs().size() == 2) step();
  for (const int rows : {16, 128, 56, 1, 1}) EXPECT_EQ(step(), (Rows{{1, rows}}));
}

TEST_F(SchedulerTest, ChunksThatJobsShareCountOnce) {
  add(2048, 1);
  const Schedulable& second = add(2048, 1);
  space().shared = 1;
  step();
  EXPECT_FALSE(second.running);
  space().shared = 2;
  step();
  EXPECT_TRUE(second.running);
}

TEST_F(SchedulerTest, JobsWithDifferentBudgetsRunApart) {
  for (const int budget : {256, 256, 512}) add({.budget = budget, .prompt_tokens = 10, .max_tokens = 1});
  EXPECT_EQ(step(), (Rows{{0, 10}, {1, 10}}));
  EXPECT_EQ(step(), (Rows{{2, 10}}));
}

TEST_F(SchedulerTest, WhenChunksRunOutTheNewestIsPreemptedAndGoesBeforeThoseThatWait) {
  limits.sequences = 2;
  Schedulable& oldest = add(16, 3000);
  Schedulable& newest = add(16, 3000);
  step(1);
  Schedulable& waiting = add(3000, 1);
  while (step().size() == 2) ASSERT_LE(space().used_chunks(), limits.chunks);
  EXPECT_EQ(oldest.computed, 2049);
  EXPECT_EQ(newest.phase(), Phase::waiting);
  EXPECT_EQ(newest.computed, 0);
  EXPECT_EQ(newest.generated, 2033);
  EXPECT_EQ(scheduler().jobs(), (std::vector{&oldest, &newest, &waiting}));
}

TEST_F(SchedulerTest, ALoneJobIsNeverPreempted) {
  limits.chunks = 8;
  add(128, 0);
  space().copies = 2;
  EXPECT_EQ(step(), (Rows{{0, 128}}));
  EXPECT_EQ(space().copies, 0);
}

TEST_F(SchedulerTest, AJobWaitsForAnotherToPrefillTheirCommonPrefix) {
  limits.stateful = true;
  space().common = 200;
  const Schedulable& leader = add(300, 1);
  now += 1;
  add(210, 1);
  EXPECT_EQ(step(), (Rows{{0, 128}}));
  EXPECT_EQ(leader.save_points, std::vector{200});
  EXPECT_EQ(step(), (Rows{{0, 72}}));
  EXPECT_EQ(step(), (Rows{{1, 10}}));
  EXPECT_EQ(step(), (Rows{{0, 100}}));
}

TEST_F(SchedulerTest, LessThanAChunkInCommonIsNotWorthWaitingFor) {
  space().common = kChunk - 1;
  add(40, 1);
  add(50, 1);
  EXPECT_EQ(step(), (Rows{{0, 40}, {1, 50}}));
}

TEST_F(SchedulerTest, BackgroundJobsRunAloneInShortStepsAndYieldAtOnce) {
  for (int i = 0; i < 2; ++i) add({.background = true, .prompt_tokens = 40});
  EXPECT_EQ(step(), (Rows{{0, 32}}));
  add(10, 2);
  for (const Rows::value_type& only : Rows{{2, 10}, {2, 1}, {0, 32}, {0, 8}, {1, 32}}) EXPECT_EQ(step(), Rows{only});
}

TEST_F(SchedulerTest, TheOldestOfTooManyBackgroundJobsIsCrowdedOut) {
  const Schedulable background{.background = true, .prompt_tokens = 40};
  const Schedulable& oldest = add(background);
  for (int i = 1; i < 16; ++i) add(background);
  EXPECT_EQ(crowded_out, nullptr);
  add(background);
  EXPECT_EQ(crowded_out, &oldest);
}

// The 27B shape on an H200: a step takes 7.8 ms, and a token's pages are 34 KiB.
class TimeSlices : public SchedulerTest {
 protected:
  struct Outcome {
    double speed = 0;                 // of all jobs, where one alone has 1
    std::map<uint64_t, double> gaps;  // the longest, by a job's number
  };

  TimeSlices() {
    limits.context_length = 1 << 18;
    limits.chunks = 1 << 20;
    limits.pool = {.capacity = 118'000, .budgets_kept = 2, .step_cost = 14'000};
  }

  Schedulable& add_cached(int tokens) {
    space().cache[added_++] = tokens - 1;
    return add({.budget = 8192, .prompt_tokens = tokens, .max_tokens = 100'000, .dense_length = 118'000});
  }

  // A job that sat the last step out finds none of its pages in the pool.
  Outcome run(double bus_bytes_per_second = 55e9) {
    constexpr double kStepSeconds = 7.8e-3;
    step();
    Outcome outcome;
    std::map<uint64_t, double> last_token_at;
    for (const Schedulable* job : scheduler().jobs()) last_token_at[job->number] = now;
    int tokens = 0;
    while (now < 30) {
      const std::vector<ScheduledRows> rows = scheduler().schedule();
      double seconds = kStepSeconds;
      for (const auto& [job, count] : rows)
        seconds += last_token_at[job->number] < now ? job->computed * 34.0 * 1024 / bus_bytes_per_second : 0;
      now += seconds;
      scheduler().charge(seconds);
      for (const auto& [job, count] : rows) {
        ++job->computed, ++job->generated, ++tokens;
        last_token_at[job->number] = now;
      }
      for (const auto& [number, at] : last_token_at)
        outcome.gaps[number] = std::max(outcome.gaps[number], now + seconds - at);
    }
    outcome.speed = tokens * kStepSeconds / now;
    return outcome;
  }

 private:
  uint64_t added_ = 0;
};

TEST_F(TimeSlices, TwoLongConversationsKeepNineTenthsOfTheSpeed) {
  for (int i = 0; i < 2; ++i) add_cached(100'000);
  const Outcome outcome = run();
  EXPECT_GT(outcome.speed, 0.9);
  EXPECT_LT(outcome.speed, 1);
}

TEST_F(TimeSlices, FourLongConversationsWaitUnderTwoSeconds) {
  for (int i = 0; i < 4; ++i) add_cached(100'000);
  const Outcome outcome = run();
  EXPECT_GT(outcome.speed, 0.87);
  for (const auto& [number, gap] : outcome.gaps) EXPECT_TRUE(gap > 1 && gap < 2) << gap;
}

TEST_F(TimeSlices, GrowOnASlowerBus) {
  for (int i = 0; i < 4; ++i) add_cached(100'000);
  const Outcome outcome = run(12e9);
  EXPECT_GT(outcome.speed, 0.85);
  EXPECT_GT(outcome.gaps.at(0), 5);
}

TEST_F(TimeSlices, HoldAllTheJobsThatFitTogether) {
  for (int i = 0; i < 4; ++i) add_cached(50'000);
  EXPECT_GT(run().speed, 1.75);
}

TEST_F(TimeSlices, NeverLeaveOutASmallJobThatFits) {
  for (const int tokens : {80'000, 80'000, 34'000}) add_cached(tokens);
  const Schedulable& small = add_cached(25'000);
  for (int i = 1; i <= 1000; ++i) {
    step(0.01);
    ASSERT_EQ(small.generated, i);
  }
}

TEST_F(TimeSlices, CountASharedPrefixOnce) {
  space().common = 99'000;
  for (int i = 0; i < 4; ++i) add_cached(100'000);
  for (int i = 0; i < 3; ++i) EXPECT_EQ(step(1).size(), 4U);
}

TEST_F(TimeSlices, AreForPagedPlansOnly) {
  limits.pool.reset();
  for (int i = 0; i < 4; ++i) add_cached(100'000);
  for (int i = 0; i < 3; ++i) EXPECT_EQ(step(1).size(), 4U);
}

TEST_F(TimeSlices, LetAJobMissWhereThatCostsLessThanAStep) {
  limits.pool->capacity = 16'384;
  for (int i = 0; i < 4; ++i) add_cached(200'000);
  for (int i = 0; i < 3; ++i) EXPECT_EQ(step(1).size(), 4U);
}

TEST_F(TimeSlices, GiveAJobPastItsDenseLengthRoomForTwoBudgets) {
  limits.pool = {.capacity = 32'768, .budgets_kept = 2, .step_cost = 1000};
  for (int i = 0; i < 4; ++i) add_cached(200'000);
  step();
  for (int i = 0; i < 3; ++i) EXPECT_EQ(step(1).size(), 2U);
}

TEST_F(TimeSlices, EndByTheClockThoughTheirJobIsNotReady) {
  Schedulable& slow = add_cached(100'000);
  add_cached(100'000);
  step();
  EXPECT_EQ(step(0.1), (Rows{{0, 1}}));
  slow.mask_is_late = true;
  EXPECT_EQ(step(1), Rows());
  EXPECT_EQ(step(), (Rows{{1, 1}}));
}

TEST_F(SchedulerTest, AnyTrafficEndsAndKeepsWithinTheLimits) {
  limits.pool = {.capacity = 2048};
  std::mt19937 random(1);
  const auto below = [&](int bound) { return static_cast<int>(random() % bound); };
  std::map<const Schedulable*, Phase> last_phases;
  int preemptions = 0;
  for (int steps = 0, added = 0; added < 40 || !scheduler().jobs().empty(); ++steps) {
    ASSERT_LT(steps, 200'000);
    if (added < 40 && below(50) == 0) {
      add({.budget = 512, .prompt_tokens = 1 + below(600), .max_tokens = below(3400), .dense_length = 2048});
      ++added;
    }
    const bool idle = scheduler().jobs().empty();
    int rows = 0;
    for (const auto& [number, own] : step(0.01)) rows += own;
    ASSERT_EQ(rows == 0, idle);
    ASSERT_LE(rows, limits.step_rows);
    ASSERT_LE(space().used_chunks(), limits.chunks);
    std::set<int> sequences;
    for (const Schedulable* job : scheduler().jobs()) {
      ASSERT_TRUE(!job->running || (job->sequence < limits.sequences && sequences.insert(job->sequence).second));
      preemptions += std::exchange(last_phases[job], job->phase()) == Phase::decode && !job->running ? 1 : 0;
    }
  }
  EXPECT_GT(preemptions, 0);
}

}  // namespace
}  // namespace tidepool
