#include <algorithm>

#include "engine/engine_rig.h"

// A lone reply may launch a step before it has read the last one's token.
namespace tidepool::testing {
namespace {

class RunAheadTest : public EngineSuite {
 protected:
  Engine engine_with(int steps) {
    change_plan = [steps](Plan& plan) { plan.steps_ahead = steps; };
    return engine();
  }
};

// The reply crosses chunks, and the end of the pool where there is one.
TEST_P(RunAheadTest, ChangesNothingButTheNumberOfCalls) {
  for (const Policy policy : {Policy::head, Policy::qk}) {
    settings.policy = policy;
    Request asked = request(text(450, 1), 150);
    asked.sampling.logit_bias = {{7, 3.0F}};
    asked.forced_tokens = {{3, 11}, {4, 12}, {100, 13}};
    Engine plain = engine_with(0);
    Engine ahead = engine_with(7);
    int calls = 0;
    const Reply expected = generate(plain, asked);
    const Reply reply = generate(ahead, asked, &calls);
    EXPECT_EQ(reply.tokens, expected.tokens);
    EXPECT_EQ(reply.tokens.at(100), 13);
    EXPECT_EQ(reply.finish, Finish::length);
    EXPECT_EQ(reply.decode_steps, expected.decode_steps);
    EXPECT_EQ(reply.partial_steps, expected.partial_steps);
    EXPECT_EQ(ahead.status().totals.steps, plain.status().totals.steps);
    EXPECT_LT(calls, 50);
  }
}

TEST_P(RunAheadTest, PenaltiesAndTheEndOfTheContextAreHeeded) {
  settings.context = 300;
  Request asked = request(text(270, 1), 100);
  for (const float penalty : {0.0F, 5.0F}) {
    asked.sampling.presence_penalty = penalty;
    Engine plain = engine_with(0);
    Engine ahead = engine_with(7);
    const Reply reply = generate(ahead, asked);
    EXPECT_EQ(reply.tokens, generate(plain, asked).tokens);
    EXPECT_EQ(reply.finish, Finish::context_length);
  }
}

TEST_P(RunAheadTest, AReplyThatEndsUnderWayLeavesACacheThatIsRight) {
  const Tokens prompt = text(130, 1);
  Engine plain = engine_with(0);
  const Tokens whole = generate(plain, request(prompt, 12)).tokens;
  const auto end = std::find(whole.begin(), whole.end(), whole[4]);
  ASSERT_GT(end - whole.begin(), 1);
  for (const Finish finish : {Finish::stop, Finish::cancelled}) {
    stops = finish == Finish::stop ? Tokens{*end} : Tokens{};
    Engine ahead = engine_with(7);
    Request asked = request(prompt, 12);
    Token last = -1;
    asked.on_token = [&](Token token) { last = token; };
    asked.cancelled = [&] { return last == *end; };
    const Reply reply = generate(ahead, asked);
    EXPECT_EQ(reply.finish, finish);
    EXPECT_EQ(reply.tokens, Tokens(whole.begin(), finish == Finish::stop ? end : end + 1));
    EXPECT_EQ(reply.decode_steps, end - whole.begin());

    const Request next = request(joined({prompt, {whole.begin(), end + 1}, text(20, 2)}), 5);
    const Heard heard = ask(ahead, next);
    EXPECT_EQ(heard.reply->cached_tokens, std::ssize(next.prompt) - 20);
    expect_as_if_cold(heard, next);
  }
}

INSTANTIATE_TEST_SUITE_P(, RunAheadTest, engine_cases(), ::testing::PrintToStringParamName());

}  // namespace
}  // namespace tidepool::testing
