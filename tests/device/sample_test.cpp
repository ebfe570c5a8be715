#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <set>
#include <vector>

#include "device/testing/random_tensor.h"
#include "device/transfer.h"
#include "support/devices.h"

namespace tidepool::testing {
namespace {

constexpr int kLargeVocabulary = 248320;
constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

SampleRow warm(float temperature, int top_k = 0, float top_p = 1, float min_p = 0) {
  return {temperature, top_k, top_p, min_p, 0, 0, 0};
}

// The smallest logit that survives the cuts.
float reference_cut(std::vector<float> sorted, const SampleRow& row) {
  std::ranges::sort(sorted, std::greater());
  if (row.top_k > 0 && row.top_k < std::ssize(sorted))
    std::erase_if(sorted, [last = sorted[row.top_k - 1]](float logit) { return logit < last; });
  const auto weight = [&](double logit) { return std::exp((logit - sorted[0]) / row.temperature); };
  double total = 0;
  for (const float logit : sorted) total += weight(logit);
  size_t kept = 1;
  for (double mass = 1; kept < sorted.size(); mass += weight(sorted[kept++])) {
    if ((row.top_p < 1 && mass >= row.top_p * total) || weight(sorted[kept]) < row.min_p) break;
  }
  return sorted[kept - 1];
}

Token reference_draw(const std::vector<float>& logits, float cut, const SampleRow& row) {
  Token best = 0;
  double best_score = -kInfinity;
  for (Token token = 0; token < std::ssize(logits); ++token) {
    if (logits[token] < cut) continue;
    const double uniform = sampling_uniform(row.noise_key, token);
    const double score = double{logits[token]} / row.temperature - std::log(-std::log(uniform));
    if (score > best_score) best = token;
    best_score = std::max(best_score, score);
  }
  return best;
}

std::vector<SampleRow> with_keys(const SampleRow& row, int count) {
  std::vector<SampleRow> rows(count, row);
  Noise noise(count);
  for (SampleRow& keyed : rows) keyed.noise_key = noise.bits();
  return rows;
}

std::vector<float> logits_of(std::vector<float> probabilities) {
  for (float& value : probabilities) value = std::log(value);
  return probabilities;
}

class SampleTest : public DeviceTest {
 protected:
  // Every row starts from the same logits.
  std::vector<Token> draw(const std::vector<float>& logits, const std::vector<SampleRow>& rows,
                          const std::vector<LogitEdit>& edits = {}) {
    const auto count = static_cast<int>(rows.size());
    const auto vocabulary = static_cast<int>(logits.size());
    std::vector<float> all;
    for (int row = 0; row < count; ++row) all.insert(all.end(), logits.begin(), logits.end());
    device().reserve({.rows = count, .generated_rows = count, .sampled_rows = count, .vocabulary = vocabulary});
    logits_ = upload(device(), all);
    const Buffer settings = upload(device(), rows);
    const Buffer changes = upload(device(), edits);
    const Buffer out = upload(device(), std::vector<Token>(count, -1));
    drawn_logits_ = device().allocate(sizeof(float) * count);
    device().sample({logits_.data<float>(), count, vocabulary, settings.data<SampleRow>(), changes.data<LogitEdit>(),
                     out.data<Token>(), drawn_logits_.data<float>()});
    return download(device(), out.data<Token>(), count);
  }

  std::set<Token> kept(const std::vector<float>& logits, const SampleRow& row) {
    const std::vector<Token> tokens = draw(logits, with_keys(row, 256));
    return {tokens.begin(), tokens.end()};
  }

  std::vector<float> edited_logits() {
    return download(device(), logits_.data<float>(), logits_.bytes() / sizeof(float));
  }

  std::vector<float> drawn_logits() {
    return download(device(), drawn_logits_.data<float>(), drawn_logits_.bytes() / sizeof(float));
  }

 private:
  Buffer logits_;
  Buffer drawn_logits_;
};

TEST_P(SampleTest, TheDrawnLogitIsReportedAsItWasBeforeTheEdits) {
  std::vector<float> logits(5000, -1);
  logits[3] = 2;
  logits[4500] = 0.5F;
  std::vector<LogitEdit> edits = {{3, 1, -9}};
  for (Token token = 4200; token <= 4500; ++token) edits.push_back({token, 1, 2});
  const std::vector<SampleRow> rows = {
      {.top_p = 1}, {.top_p = 1, .first_edit = 0, .edits = 1}, {.top_p = 1, .first_edit = 1, .edits = 301}};
  EXPECT_EQ(draw(logits, rows, edits), (std::vector<Token>{3, 4500, 4500}));
  EXPECT_EQ(drawn_logits(), (std::vector<float>{2, 0.5F, 0.5F}));
}

TEST_P(SampleTest, GreedyTakesTheLowestOfTheLargest) {
  for (const int vocabulary : {5, 261, kLargeVocabulary}) {
    std::vector<float> logits = Noise(1).bells(vocabulary, 1, -20);
    for (const Token token : {vocabulary - 1, vocabulary / 2, 1, 0}) {
      logits[token] = -3;
      EXPECT_EQ(draw(logits, {warm(0, 3, 0.5F, 0.1F)})[0], token);
    }
  }
}

TEST_P(SampleTest, EditsApplyToTheirRowInPlace) {
  std::vector<SampleRow> rows = {warm(0), warm(0), warm(1, 1)};
  rows[1].edits = rows[2].first_edit = 2;
  rows[2].edits = 2;
  EXPECT_EQ(draw({4, -1, 3, 0}, rows, {{0, 2, 0.5F}, {1, 2, 0}, {3, 1, 9}, {0, 1, -kInfinity}}),
            (std::vector<Token>{0, 2, 3}));
  EXPECT_EQ(edited_logits(), (std::vector<float>{4, -1, 3, 0, 2.5F, -2, 3, 0, -kInfinity, -1, 3, 9}));
}

TEST_P(SampleTest, CutsKeepTheRightTokens) {
  using Set = std::set<Token>;
  const std::vector<float> logits = logits_of({0.1F, 0.35F, 0, 0.05F, 0.25F, 0.1F, 0.15F});
  const Set all = {0, 1, 3, 4, 5, 6};
  const Set with_ties = {0, 1, 4, 5, 6};
  EXPECT_EQ(kept(logits, warm(1)), all);
  EXPECT_EQ(kept(logits, warm(1, 100)), all);
  EXPECT_EQ(kept(logits, warm(1, 1)), (Set{1}));
  EXPECT_EQ(kept(logits, warm(1, 3)), (Set{1, 4, 6}));
  EXPECT_EQ(kept(logits, warm(1, 4)), with_ties);
  EXPECT_EQ(kept(logits, warm(1, 0, 0)), (Set{1}));
  EXPECT_EQ(kept(logits, warm(1, 0, 0.55F)), (Set{1, 4}));
  EXPECT_EQ(kept(logits, warm(1, 0, 0.8F)), with_ties);
  EXPECT_EQ(kept(logits, warm(1, 0, 1, 0.4F)), (Set{1, 4, 6}));
  EXPECT_EQ(kept(logits, warm(1, 0, 1, 1)), (Set{1}));
  // Top-p sees what temperature and top-k leave, and min-p comes too late to change it.
  EXPECT_EQ(kept(logits, warm(0.5F, 0, 0.7F)), (Set{1, 4}));
  EXPECT_EQ(kept(logits, warm(1, 3, 0.7F)), (Set{1, 4}));
  EXPECT_EQ(kept(logits, warm(1, 0, 0.7F, 0.4F)), (Set{1, 4, 6}));
}

TEST_P(SampleTest, DrawsFollowTheDistribution) {
  const std::vector<float> probabilities = {0.5F, 0.02F, 0.3F, 0.08F, 0.1F};
  std::vector<float> logits = logits_of(probabilities);
  for (float& logit : logits) logit = 2 * logit + 50;
  const int draws = 4000;
  const std::vector<Token> tokens = draw(logits, with_keys(warm(2), draws));
  for (Token token = 0; token < std::ssize(logits); ++token) {
    const double mean = double{probabilities[token]} * draws;
    EXPECT_NEAR(std::ranges::count(tokens, token), mean, 4 * std::sqrt(mean * (1 - probabilities[token])));
  }
}

TEST_P(SampleTest, DrawsEqualTheReference) {
  for (const int vocabulary : {1001, kLargeVocabulary}) {
    const std::vector<float> logits = Noise(2).bells(vocabulary, 3);
    std::vector<SampleRow> rows;
    std::vector<Token> expected;
    for (const SampleRow& settings : {warm(1), warm(0.7F, 20, 0.8F), warm(1.5F, 0, 0.6F), warm(1, 0, 1, 0.05F),
                                      warm(3, 900), warm(0.6F, 5000, 0.95F, 0.01F), warm(1e-4F)}) {
      const float cut = reference_cut(logits, settings);
      for (const SampleRow& row : with_keys(settings, vocabulary == kLargeVocabulary ? 3 : 30)) {
        rows.push_back(row);
        expected.push_back(reference_draw(logits, cut, row));
      }
    }
    EXPECT_EQ(draw(logits, rows), expected);
  }
}

TEST_P(SampleTest, EqualLogitsAllStay) {
  const std::vector<float> logits(kLargeVocabulary, 1.5F);
  const std::vector<SampleRow> rows = with_keys(warm(1, 20, 0.5F), 1);
  EXPECT_EQ(draw(logits, rows)[0], reference_draw(logits, 0, rows[0]));
}

TEST_P(SampleTest, BrokenLogitsStillGiveATokenOfTheVocabulary) {
  const int vocabulary = 1001;
  for (const float broken : {kNan, kInfinity, -kInfinity}) {
    for (const int stride : {1, 7}) {
      std::vector<float> logits = Noise(3).bells(vocabulary);
      for (int token = 0; token < vocabulary; token += stride) logits[token] = broken;
      for (const Token token : draw(logits, {warm(0), warm(1), warm(1, 20), warm(1, 0, 0.9F), warm(1, 20, 0.9F, 0.1F)}))
        EXPECT_TRUE(token >= 0 && token < vocabulary) << token << " with " << broken;
    }
  }
}

TIDEPOOL_ON_ALL_DEVICES(SampleTest);

}  // namespace
}  // namespace tidepool::testing
