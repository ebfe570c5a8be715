#include "engine/engine.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>

#include "base/error.h"
#include "engine/engine_rig.h"

namespace tidepool::testing {
namespace {

class EngineTest : public ::testing::Test {
 protected:
  Engine engine(bool recurrent, std::vector<Token> stops = {}, std::optional<int> budget = {}, int pool = 512) {
    Model model = (recurrent ? hybrid_ : dense_).make();
    const Settings settings{.device = DeviceName(),
                            .threads = 1,
                            .context = 1024,
                            .pool = {PoolRequest::Kind::tokens, pool},
                            .budget = budget};
    const Plan plan = make_plan(model, settings, find_resources(settings));
    return {std::move(model), tokenizer_stopping_at(std::move(stops)), plan};
  }

  // One row for each token of the reply.
  static std::vector<std::vector<float>> logits_of(Engine& engine, Request asked) {
    std::vector<std::vector<float>> rows;
    asked.logit_rows = asked.max_tokens.value();
    asked.on_logits = [&](std::span<const float> row) { rows.emplace_back(row.begin(), row.end()); };
    generate(engine, std::move(asked));
    return rows;
  }

 private:
  TinyModel dense_{false};
  TinyModel hybrid_{true};
};

TEST_F(EngineTest, ASecondTurnPrefillsAgainOnlyWhatWasDecodedUnderPartialAttention) {
  Engine warm = engine(false);
  const std::vector<Token> prompt = TinyModel::tokens(490, 1);
  const Reply first = generate(warm, request(prompt, 60));
  EXPECT_EQ(first.partial_steps, 490 + 59 - 512);

  const Request second = request(joined({prompt, first.tokens, {1, 2, 3}}), 40);
  const Reply reply = generate(warm, second);
  EXPECT_EQ(reply.cached_tokens, 512);
  EXPECT_EQ(reply.tokens, generate(engine(false), second).tokens);
}

TEST_F(EngineTest, ABudgetBeyondThePoolGivesTheLogitsOfAPoolThatHoldsIt) {
  const Request asked = request(TinyModel::tokens(750, 1), 80);
  Engine small = engine(false, {}, 768);
  Engine large = engine(false, {}, 768, 768);
  Engine usual = engine(false);
  const auto logits = logits_of(small, asked);
  EXPECT_EQ(logits, logits_of(large, asked));
  EXPECT_NE(logits, logits_of(usual, asked));
  EXPECT_GT(generate(small, asked).partial_steps, 0);
}

TEST_F(EngineTest, BackgroundRequestsDoNotRefillACacheThatWasCleared) {
  Engine cleared = engine(false);
  for (const int seed : {1, 2}) {
    Request ahead = request(TinyModel::tokens(600, seed), 0);
    ahead.background = true;
    cleared.submit(std::move(ahead));
  }
  cleared.step();
  cleared.clear_cache();
  while (cleared.has_requests()) cleared.step();
  EXPECT_EQ(cleared.status().cache.cached_tokens, 0);
}

TEST_F(EngineTest, ARecurrentModelResumesFromTheStablePrefixOrStartsAgain) {
  Engine warm = engine(true);
  const std::vector<Token> stable = TinyModel::tokens(300, 1);
  Request first = request(joined({stable, {5, 6}}), 20);
  first.stable_tokens = 300;
  generate(warm, first);

  const Request second = request(joined({stable, {7, 8, 9}}), 20);
  const Reply resumed = generate(warm, second);
  EXPECT_EQ(resumed.cached_tokens, 300);
  EXPECT_EQ(resumed.tokens, generate(engine(true), second).tokens);

  Request edited = second;
  edited.prompt[100] ^= 1;
  const Reply restarted = generate(warm, edited);
  EXPECT_EQ(restarted.cached_tokens, 0);
  EXPECT_EQ(restarted.tokens, generate(engine(true), edited).tokens);
}

TEST_F(EngineTest, ACancelledPrefillKeepsItsProgress) {
  Engine warm = engine(true);
  const Request whole = request(TinyModel::tokens(700, 1), 10);
  Request cut = whole;
  cut.cancelled = [steps = 0]() mutable { return ++steps > 2; };
  EXPECT_EQ(generate(warm, cut).finish, Finish::cancelled);

  const Reply reply = generate(warm, whole);
  EXPECT_EQ(reply.cached_tokens, 512);
  EXPECT_EQ(reply.tokens, generate(engine(true), whole).tokens);
}

TEST_F(EngineTest, RepliesEndAtAStopTokenTheLimitOrTheContextLength) {
  Engine endless = engine(false);
  const Reply limited = generate(endless, request({1, 2, 3}, 30));
  ASSERT_EQ(limited.tokens.size(), 30U);
  EXPECT_EQ(limited.finish, Finish::length);
  EXPECT_NE(generate(endless, request({1, 2, 3}, 30, 2)).tokens, limited.tokens);

  const Token stop = limited.tokens[10];
  const Reply stopped = generate(engine(false, {stop}), request({1, 2, 3}, 30));
  EXPECT_EQ(stopped.finish, Finish::stop);
  EXPECT_EQ(stopped.tokens,
            std::vector(limited.tokens.begin(), std::find(limited.tokens.begin(), limited.tokens.end(), stop)));

  const Reply full = generate(endless, request(TinyModel::tokens(1020, 1), 30));
  EXPECT_EQ(full.finish, Finish::context_length);
  EXPECT_EQ(full.tokens.size(), 4U);
  EXPECT_THROW(generate(endless, request(TinyModel::tokens(1024, 1), 1)), Error);
  EXPECT_THROW(generate(endless, request({TinyModel::kVocabulary}, 1)), Error);
}

TEST_F(EngineTest, ForcedTokensAreDecodedAsSampledOnesAre) {
  Engine first = engine(true);
  const Request sampled = request(text(600, 1), 20);
  const Tokens reply = generate(first, sampled).tokens;
  Request forced = request(sampled.prompt, 20, 2);
  ASSERT_NE(generate(first, forced).tokens, reply);
  for (int i = 0; i < 20; ++i) forced.forced_tokens[i] = reply[i];
  Engine second = engine(true, {reply[5]});
  EXPECT_EQ(generate(second, forced).tokens, reply);
  EXPECT_EQ(logits_of(second, forced), logits_of(first, sampled));
}

TEST_F(EngineTest, ForcedTokensMayFillTheContextAndNoMore) {
  Engine full = engine(false);
  Request asked = request(text(1022, 1), 10);
  asked.forced_tokens = {{0, 7}, {1, 8}};
  EXPECT_EQ(logits_of(full, asked).size(), 3U);
  for (const auto& wrong : {std::pair{2, 9}, {-1, 9}, {0, TinyModel::kVocabulary}}) {
    asked.forced_tokens = {wrong};
    EXPECT_THROW(full.submit(asked), Error);
  }
}

TEST_F(EngineTest, ARequestsBudgetActsAsThePlansWouldAndOnItAlone) {
  Engine usual = engine(false);
  Engine small = engine(false, {}, 256);
  const Request plain = request(text(900, 1), 10);
  Request own = plain;
  own.budget = 256;
  const auto before = logits_of(usual, plain);
  ASSERT_NE(logits_of(small, plain), before);
  EXPECT_EQ(logits_of(usual, own), logits_of(small, plain));
  EXPECT_EQ(logits_of(usual, plain), before);
  for (const int wrong : {kMinBudget - 1, 513}) {
    own.budget = wrong;
    EXPECT_THROW(usual.submit(own), Error);
  }
}

TEST_F(EngineTest, ARequestMayTakeFromTheCacheAndLeaveNothingInIt) {
  Engine warm = engine(true);
  generate(warm, request(text(300, 1), 0));
  const CacheStatus before = warm.status().cache;
  Request asked = request(joined({text(300, 1), text(150, 2)}), 40);
  asked.write_cache = false;
  const Reply reply = generate(warm, asked);
  EXPECT_EQ(reply.cached_tokens, 300);
  EXPECT_EQ(warm.status().cache.cached_tokens, before.cached_tokens);
  EXPECT_EQ(warm.status().cache.checkpoints, before.checkpoints);
  EXPECT_EQ(reply.tokens, generate(engine(true), asked).tokens);
}

TEST(Sampling, ABiasJoinsThePenaltyOfItsToken) {
  const Sampling sampling{.presence_penalty = 1, .logit_bias = {{2, 5.0F}, {7, -3.0F}}};
  std::vector<LogitEdit> edits;
  ASSERT_EQ(sample_row(sampling, Tokens{2}, 0, edits).edits, 2);
  EXPECT_EQ(std::pair(edits[0].token, edits[0].bias), std::pair(2, 4.0F));
  EXPECT_EQ(std::pair(edits[1].token, edits[1].bias), std::pair(7, -3.0F));
}

TEST(Sampling, PenaltiesSeeTheWindowAndCountOnlyTheReply) {
  const Sampling sampling{
      .repetition_penalty = 2, .presence_penalty = 1, .frequency_penalty = 0.25F, .penalty_window = 5};
  const std::vector<Token> history = {9, 1, 2, 2, 3, 3};
  std::vector<LogitEdit> edits(1);
  const SampleRow row = sample_row(sampling, history, 3, edits);
  EXPECT_EQ(row.first_edit, 1);
  ASSERT_EQ(row.edits, 3);
  const std::array biases = {0.0F, -1.25F, -1.5F};
  for (Token token = 1; token <= 3; ++token) {
    EXPECT_EQ(edits[token].token, token);
    EXPECT_EQ(edits[token].penalty, 2);
    EXPECT_EQ(edits[token].bias, biases[token - 1]);
  }
}

}  // namespace
}  // namespace tidepool::testing
