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
  Engine engine(bool recurrent, std::vector<Token> stops = {}) {
    Model model = (recurrent ? hybrid_ : dense_).make();
    const Settings settings{
        .device = DeviceKind::cpu, .threads = 1, .context = 1024, .pool = {PoolRequest::Kind::tokens, 512}};
    const Plan plan = make_plan(model, settings, find_resources(settings));
    return {std::move(model), tokenizer_stopping_at(std::move(stops)), plan};
  }

 private:
  TinyModel dense_{false};
  TinyModel hybrid_{true};
};

TEST_F(EngineTest, ASecondTurnReadsAgainOnlyWhatWasWrittenUnderPartialAttention) {
  Engine warm = engine(false);
  const std::vector<Token> prompt = TinyModel::tokens(490, 1);
  const Reply first = warm.generate(request(prompt, 60));
  EXPECT_EQ(first.partial_steps, 490 + 59 - 512);

  const Request second = request(joined({prompt, first.tokens, {1, 2, 3}}), 40);
  const Reply reply = warm.generate(second);
  EXPECT_EQ(reply.cached_tokens, 512);
  EXPECT_EQ(reply.tokens, engine(false).generate(second).tokens);
}

TEST_F(EngineTest, ARecurrentModelResumesFromTheStablePrefixOrStartsAgain) {
  Engine warm = engine(true);
  const std::vector<Token> stable = TinyModel::tokens(300, 1);
  Request first = request(joined({stable, {5, 6}}), 20);
  first.stable_tokens = 300;
  warm.generate(first);

  const Request second = request(joined({stable, {7, 8, 9}}), 20);
  const Reply resumed = warm.generate(second);
  EXPECT_EQ(resumed.cached_tokens, 300);
  EXPECT_EQ(resumed.tokens, engine(true).generate(second).tokens);

  Request edited = second;
  edited.prompt[100] ^= 1;
  const Reply restarted = warm.generate(edited);
  EXPECT_EQ(restarted.cached_tokens, 0);
  EXPECT_EQ(restarted.tokens, engine(true).generate(edited).tokens);
}

TEST_F(EngineTest, ACancelledPrefillKeepsItsProgress) {
  Engine warm = engine(true);
  const Request whole = request(TinyModel::tokens(700, 1), 10);
  Request cut = whole;
  cut.cancelled = [steps = 0]() mutable { return ++steps > 2; };
  EXPECT_EQ(warm.generate(cut).finish, Finish::cancelled);

  const Reply reply = warm.generate(whole);
  EXPECT_EQ(reply.cached_tokens, 512);
  EXPECT_EQ(reply.tokens, engine(true).generate(whole).tokens);
}

TEST_F(EngineTest, RepliesEndAtAStopTokenTheLimitOrTheWindow) {
  Engine endless = engine(false);
  const Reply limited = endless.generate(request({1, 2, 3}, 30));
  ASSERT_EQ(limited.tokens.size(), 30U);
  EXPECT_EQ(limited.finish, Finish::length);
  EXPECT_NE(endless.generate(request({1, 2, 3}, 30, 2)).tokens, limited.tokens);

  const Token stop = limited.tokens[10];
  const Reply stopped = engine(false, {stop}).generate(request({1, 2, 3}, 30));
  EXPECT_EQ(stopped.finish, Finish::stop);
  EXPECT_EQ(stopped.tokens,
            std::vector(limited.tokens.begin(), std::find(limited.tokens.begin(), limited.tokens.end(), stop)));

  const Reply full = endless.generate(request(TinyModel::tokens(1020, 1), 30));
  EXPECT_EQ(full.finish, Finish::context_length);
  EXPECT_EQ(full.tokens.size(), 4U);
  EXPECT_THROW(endless.generate(request(TinyModel::tokens(1024, 1), 1)), Error);
  EXPECT_THROW(endless.generate(request({TinyModel::kVocabulary}, 1)), Error);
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
