#include <algorithm>

#include "base/error.h"
#include "engine/engine_rig.h"

namespace tidepool::testing {
namespace {

class Batching : public EngineSuite {};

TEST_P(Batching, AReplyIsTheSameAloneOrInABatch) {
  std::vector<Request> requests;
  for (int i = 0; i < 6; ++i) requests.push_back(request(text(30 + 45 * i * (i == 5 ? 4 : 1), i), 50 - 5 * i, i));
  Engine shared = engine();
  std::vector<std::shared_ptr<Heard>> heard;
  for (const Request& each : requests) {
    heard.push_back(submit(shared, each));
    shared.step();
  }
  drain(shared);
  EXPECT_LT(shared.status().totals.steps, shared.status().totals.generated_tokens);
  for (size_t i = 0; i < requests.size(); ++i) expect_as_if_cold(*heard[i], requests[i]);
}

TEST_P(Batching, RequestsInFlightPrefillTheirCommonPrefixOnce) {
  const Tokens common = text(900, 1);
  const std::vector requests = {request(joined({common, text(40, 2)}), 8), request(joined({common, text(50, 3)}), 8),
                                request(joined({common, text(50, 3)}), 8, 2)};
  Engine shared = engine();
  std::vector<std::shared_ptr<Heard>> heard;
  for (const Request& each : requests) heard.push_back(submit(shared, each));
  drain(shared);
  EXPECT_LE(shared.status().totals.prefill_tokens, 900U + 40 + 2 * (50 + 4));
  for (size_t i = 0; i < requests.size(); ++i) expect_as_if_cold(*heard[i], requests[i]);
}

TEST_P(Batching, AShortRequestIsAnsweredDuringALongPrefill) {
  Engine shared = engine();
  const auto slow = submit(shared, request(text(2000, 1), 1));
  shared.step();
  const auto quick = submit(shared, request(text(20, 2), 1));
  for (int i = 0; i < 2; ++i) shared.step();
  EXPECT_TRUE(quick->reply && !slow->reply);
}

TEST_P(Batching, AShortRequestDisplacesALongPrefillWhichLosesNothing) {
  settings.parallel = 1;
  const std::vector requests = {request(text(1500, 1), 3), request(text(20, 2), 1)};
  Engine shared = engine();
  const auto slow = submit(shared, requests[0]);
  for (int i = 0; i < 2; ++i) shared.step();
  const auto quick = submit(shared, requests[1]);
  for (int i = 0; i < 2; ++i) shared.step();
  ASSERT_TRUE(quick->reply && !slow->reply);
  drain(shared);
  EXPECT_EQ(shared.status().totals.prefill_tokens, 1520U);
  EXPECT_EQ(slow->reply->cached_tokens, 0);
  expect_as_if_cold(*slow, requests[0]);
}

// Decoded together, the two would miss a third of their pages.
TEST_P(Batching, RepliesThatOverfillThePoolDecodeInTimeSlices) {
  settings.pool = {PoolRequest::Kind::tokens, GetParam().paged ? 1024 : 8192};
  const std::vector requests = {request(text(800, 1), 200), request(text(800, 2), 200)};
  Engine shared = engine();
  const std::array heard = {submit(shared, requests[0]), submit(shared, requests[1])};
  drain(shared);
  const EngineTotals totals = shared.status().totals;
  EXPECT_LT(totals.paging.miss_share(), 0.15);
  EXPECT_EQ(totals.steps > 390, GetParam().paged);
  for (size_t i = 0; i < requests.size(); ++i) expect_as_if_cold(*heard[i], requests[i]);
}

TEST_P(Batching, APreemptedReplyThatIsNotCachedComesBackByPrefill) {
  settings.live_tokens = 2560;
  std::vector requests = {request(text(100, 1), 1300), request(text(200, 2), 1300)};
  requests[1].write_cache = false;
  settings.pool = {PoolRequest::Kind::off};
  Engine shared = engine();
  const std::array heard = {submit(shared, requests[0]), submit(shared, requests[1])};
  drain(shared);
  EXPECT_GT(shared.status().totals.prefill_tokens, 1400U);
  EXPECT_LT(shared.status().totals.steps, 1600U);
  expect_as_if_cold(*heard[1], requests[1]);
}

TEST_P(Batching, RequestsBeyondTheLiveTokensWaitOrArePreemptedUnharmed) {
  settings.live_tokens = 2560;
  if (GetParam().paged) {  // the two replies must grow together, so both must fit the pool
    settings.pool.tokens = 1024;
    settings.dense = 512;
    settings.budget = 256;
  }
  const std::vector requests = {request(text(100, 1), 1300), request(text(200, 2), 1300), request(text(1500, 3), 5)};
  Engine shared = engine();
  std::vector<std::shared_ptr<Heard>> heard;
  for (const Request& each : requests) heard.push_back(submit(shared, each));
  bool preempted = false;
  while (shared.has_requests()) {
    shared.step();
    const EngineStatus status = shared.status();
    ASSERT_LE(status.cache.used_tokens, 2560);
    for (const RequestStatus& each : status.requests)
      preempted |= each.phase == Phase::waiting && each.reply_tokens > 0;
  }
  EXPECT_TRUE(preempted);
  for (size_t i = 0; i < requests.size(); ++i) expect_as_if_cold(*heard[i], requests[i]);
}

TEST_P(Batching, BackgroundWorkYieldsAndLosesNothing) {
  Engine shared = engine();
  Request ahead = request(text(1000, 1), 0);
  ahead.background = true;
  const auto background = submit(shared, ahead);
  for (int i = 0; i < 3; ++i) shared.step();
  const uint64_t prefilled_before = shared.status().totals.prefill_tokens;
  const auto urgent = submit(shared, request(text(10, 2), 5));
  while (!urgent->reply) shared.step();
  EXPECT_EQ(shared.status().totals.prefill_tokens, prefilled_before + 10);
  drain(shared);
  EXPECT_EQ(shared.status().totals.prefill_tokens, 1010U);
  EXPECT_EQ(background->reply->finish, Finish::length);
}

TEST_P(Batching, ACancelledOrFailingRequestEndsWithinAStepAndAlone) {
  Engine shared = engine();
  bool cancelled = false;
  Request leaving = request(text(50, 1), 100);
  leaving.cancelled = [&] { return cancelled; };
  Request failing = request(text(60, 2), 100);
  failing.on_token = [](Token /*token*/) { fail("the callback's own trouble"); };
  const Request staying = request(text(70, 3), 20);
  const std::array heard = {submit(shared, leaving), submit(shared, failing), submit(shared, staying)};
  for (int i = 0; i < 5; ++i) shared.step();
  cancelled = true;
  shared.step();
  EXPECT_EQ(heard[0]->reply.value().finish, Finish::cancelled);
  EXPECT_EQ(heard[1]->reply.value().failure, "the callback's own trouble");
  drain(shared);
  expect_as_if_cold(*heard[2], staying);
  EXPECT_EQ(shared.status().cache.used_tokens, 0);
}

TEST_P(Batching, AConstraintBindsItsOwnRowOnly) {
  struct Counting : Constraint {
    bool restrict(std::span<uint32_t> allowed) override {
      std::ranges::fill(allowed, 0);
      allowed[next / 32] = 1U << next % 32;
      return true;
    }
    void accept(Token token) override { next = token + 1; }
    std::unique_ptr<Constraint> fork() const override { return std::make_unique<Counting>(*this); }
    Token next = 30;
  };
  Engine shared = engine();
  const Request free = request(text(40, 1), 5);
  Request constrained = free;
  constrained.constraint = std::make_shared<Counting>();
  const std::array heard = {submit(shared, free), submit(shared, constrained)};
  drain(shared);
  EXPECT_EQ(heard[1]->reply->tokens, (Tokens{30, 31, 32, 33, 34}));
  EXPECT_TRUE(std::isfinite(heard[1]->first_logits[0]));
  expect_as_if_cold(*heard[0], free);
}

INSTANTIATE_TEST_SUITE_P(, Batching, engine_cases(), ::testing::PrintToStringParamName());

}  // namespace
}  // namespace tidepool::testing
