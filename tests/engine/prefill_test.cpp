#include <gtest/gtest.h>

#include <utility>

#include "engine/compress/keep_ratio.h"
#include "engine/compress/passages.h"
#include "engine/compress/relevance.h"
#include "engine/engine_rig.h"
#include "text/unicode.h"

namespace tidepool::testing {
namespace {

class SparsePrefill : public EngineSuite {
 protected:
  SparsePrefill() { settings.dense = 512; }

  const Request asked = request(text(1300, 1), 4);
};

TEST_P(SparsePrefill, AtFullDensityItEqualsExactPrefill) {
  Engine exact = engine();
  settings.prefill = {Prefill::sparse, 0, 1};
  Engine sparse = engine();
  const Heard heard = ask(sparse, asked);
  EXPECT_GT(heard.reply->sparse_tokens, 0);
  expect_same(heard, asked, exact);
}

TEST_P(SparsePrefill, ItsChunksServeOnlyRequestsThatAllowThem) {
  use_disk();
  settings.prefill = {Prefill::sparse, 0, 0.2F};
  Request strict = asked;
  strict.exact_prefill = true;
  Heard rough;
  {
    Engine first = engine();
    rough = ask(first, asked);
    EXPECT_EQ(rough.reply->sparse_tokens, 1300 - 512 - PrefillConfig::kExactTail);
    EXPECT_FALSE(rough.reply->exact());
    const Heard again = ask(first, asked);
    EXPECT_GT(again.reply->cached_tokens, 1000);
    EXPECT_GT(again.reply->sparse_tokens, 0);

    const Heard heard = ask(first, strict);
    EXPECT_EQ(heard.reply->cached_tokens + heard.reply->sparse_tokens, 0);
    EXPECT_NE(heard.first_logits, rough.first_logits);
    const PrefillSettings own = std::exchange(settings.prefill, {});
    expect_as_if_cold(heard, asked);
    settings.prefill = own;
  }
  // The means come back from the disk with their chunks.
  const Request longer = request(joined({asked.prompt, text(600, 2)}), 4);
  Heard restarted;
  {
    Engine second = engine();
    ask(second, asked);
    restarted = ask(second, longer);
    EXPECT_GT(restarted.reply->cached_tokens, 1000);
  }
  settings.cache = {};
  Engine unbroken = engine();
  ask(unbroken, asked);
  ask(unbroken, asked);
  expect_same(restarted, longer, unbroken);
}

TEST_P(SparsePrefill, AWindowLeavesBlocksOutOfLongPromptsOnly) {
  settings.prefill.mode = Prefill::window;
  Engine windowed = engine();
  EXPECT_EQ(ask(windowed, request(text(700, 3), 0)).reply->sparse_tokens, 0);
  const Reply reply = *ask(windowed, asked).reply;
  EXPECT_GT(reply.sparse_tokens, 0);
  EXPECT_LT(reply.paging.block_density(), 1);
}

INSTANTIATE_TEST_SUITE_P(, SparsePrefill, engine_cases(), ::testing::PrintToStringParamName());

TEST(Passages, TheyCoverTheTextAndSplitNoCharacter) {
  for (const std::string_view unit : {"A short sentence. ", "潮汐。", "潮", "🦑x", "line\r\n", "\n", "x"}) {
    std::string whole;
    while (whole.size() < 3000) whole += unit;
    const std::vector<std::string_view> passages = cut_passages(whole);
    EXPECT_GT(passages.size(), 5U);
    for (const std::string_view passage : passages) EXPECT_TRUE(is_utf8(passage)) << unit;
    EXPECT_EQ(join_passages(passages, std::vector(passages.size(), true)), whole);
    EXPECT_TRUE(is_utf8(closing_question(whole + whole)));
  }
}

TEST(Passages, EachGapGetsOneMark) {
  const std::vector<std::string_view> passages = {"a", "b", "c", "d"};
  EXPECT_EQ(join_passages(passages, {true, false, false, true}), "a\n[...]\nd");
}

TEST(Passages, TheMostRelevantAreKeptWithWhatFollowsThem) {
  std::vector<Passage> passages(8, {std::vector<Token>(10)});
  passages[0].kept = true;
  passages[3].relevance = 9;
  passages[6].relevance = 1;
  EXPECT_FLOAT_EQ(keep_most_relevant(passages, 30), 0.9F);
  for (size_t i = 0; i < passages.size(); ++i) EXPECT_EQ(passages[i].kept, i == 0 || i == 3 || i == 4) << i;
}

TEST(KeepRatio, ACurveIsInterpolatedAndLevelBeyondItsEnds) {
  const CompressionSettings settings{.curve = {{1000, 0.5F}, {3000, 0.1F}}};
  EXPECT_FLOAT_EQ(keep_ratio_at(settings, 10), 0.5F);
  EXPECT_FLOAT_EQ(keep_ratio_at(settings, 1500), 0.4F);
  EXPECT_FLOAT_EQ(keep_ratio_at(settings, 9000), 0.1F);
}

TEST(KeepRatio, ASessionsRatioFollowsCoverageWithinBounds) {
  SessionRatio session;
  for (int i = 0; i < 100; ++i) session.learn(0);
  EXPECT_FLOAT_EQ(session.adapted(0.1F), 0.4F);
  EXPECT_FLOAT_EQ(session.adapted(0.5F), 1);
  for (int i = 0; i < 100; ++i) session.learn(1);
  EXPECT_FLOAT_EQ(session.adapted(0.1F), 0.05F);
  EXPECT_FLOAT_EQ(session.adapted(1), 1);
}

}  // namespace
}  // namespace tidepool::testing
