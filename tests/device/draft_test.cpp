#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "device/attention_reference.h"
#include "device/testing/uploaded_batch.h"
#include "support/devices.h"

namespace tidepool::testing {
namespace {

class DraftOps : public DeviceTest {
 protected:
  std::vector<DraftCandidate> top_tokens(const std::vector<float>& logits) {
    const Buffer in = upload(device(), logits);
    const Buffer out = device().allocate(kTopTokens * sizeof(DraftCandidate));
    device().top_tokens({in.data<float>(), 1, static_cast<int>(logits.size()), out.data<DraftCandidate>()});
    std::vector<DraftCandidate> guesses = download(device(), out.data<DraftCandidate>(), kTopTokens);
    std::ranges::sort(guesses, std::greater(), &DraftCandidate::logprob);
    return guesses;
  }
};

TEST_P(DraftOps, AcceptedRowsMoveToWhereAChainWouldLie) {
  constexpr int kStart = 59;
  for (const AttentionShape& shape : {AttentionShape{4, 2, 256}, {2, 1, 64, 0, KvType::q5_1, KvType::tq3_0, 4}}) {
    AttentionRig rig(device(), {.shape = shape});
    rig.write_history(0, kStart + 40);
    const int kv_head = shape.kv_heads - 1;
    const StoredHead before(rig, 0, kv_head, kStart + 40);
    device().accept_rows(
        {rig.kv, {{0, 0, 40, kStart, SpanKind::draft}, 0b10'0000'0000'0000'0000'0000'0000'0000'0110'1011}});
    const StoredHead after(rig, 0, kv_head, kStart + 40);
    int to = kStart - 1;
    for (const int row : {-1, 0, 1, 3, 5, 6, 37}) {
      EXPECT_EQ(after.key(to), before.key(kStart + row)) << row;
      EXPECT_EQ(after.value(to), before.value(kStart + row)) << row;
      ++to;
    }
  }
}

TEST_P(DraftOps, TopTokensAreTheLikeliest) {
  for (const int vocabulary : {kTopTokens, 1000, 248320}) {
    std::vector<float> logits = Noise(vocabulary).bells(vocabulary, 3);
    for (int token = 7; token < vocabulary && token < 4000; token += 1024)
      logits[token] = 20 + static_cast<float>(token) / 1000;
    std::vector<Token> order(vocabulary);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::partial_sort(order, order.begin() + kTopTokens, std::greater(),
                              [&](Token token) { return logits[token]; });
    double sum = 0;
    for (const float logit : logits) sum += std::exp(double{logit});
    const std::vector<DraftCandidate> guesses = top_tokens(logits);
    for (int i = 0; i < kTopTokens; ++i) {
      EXPECT_EQ(logits[guesses[i].token], logits[order[i]]);
      EXPECT_NEAR(guesses[i].logprob, logits[order[i]] - std::log(sum), 1e-4);
    }
  }
}

TEST_P(DraftOps, AsManyTopTokensAsLogProbabilitiesNeedComeWithTheTotal) {
  constexpr int kRows = 2;
  for (const int vocabulary : {5, 261, 40'001}) {
    const std::vector<float> logits = Noise(1).bells(kRows * vocabulary, 3, -2);
    const Buffer in = upload(device(), logits);
    const Buffer out = device().allocate(sizeof(DraftCandidate) * kRows * kMaxTopTokens);
    const Buffer totals = device().allocate(sizeof(float) * kRows);
    device().top_tokens(
        {in.data<float>(), kRows, vocabulary, out.data<DraftCandidate>(), kMaxTopTokens, totals.data<float>()});
    for (ptrdiff_t row = 0; row < kRows; ++row) {
      const std::span<const float> own = std::span(logits).subspan(row * vocabulary, vocabulary);
      double sum = 0;
      for (const float logit : own) sum += std::exp(double{logit});
      EXPECT_NEAR(download(device(), totals.data<float>(), kRows)[row], std::log(sum), 1e-4);
      std::vector sorted(own.begin(), own.end());
      std::ranges::sort(sorted, std::greater());
      std::vector<DraftCandidate> top =
          download(device(), out.data<DraftCandidate>() + row * kMaxTopTokens, std::min(vocabulary, kMaxTopTokens));
      std::ranges::sort(top, std::greater(), [&](const DraftCandidate& each) { return own[each.token]; });
      for (size_t i = 0; i < top.size(); ++i) {
        EXPECT_EQ(own[top[i].token], sorted[i]);
        EXPECT_NEAR(top[i].logprob, sorted[i] - std::log(sum), 1e-4);
      }
    }
  }
}

TEST_P(DraftOps, TopTokensOfRubbishAreStillTokens) {
  for (const float value : {NAN, INFINITY, -INFINITY}) {
    std::set<Token> tokens;
    for (const DraftCandidate& guess : top_tokens(std::vector<float>(300, value))) {
      EXPECT_TRUE(guess.token >= 0 && guess.token < 300 && !std::isnan(guess.logprob));
      tokens.insert(guess.token);
    }
    EXPECT_EQ(tokens.size(), kTopTokens);
  }
}

TEST_P(DraftOps, RowsTakeTheNormOfTheirParentOrOfWhatIsCarried) {
  BatchBuilder builder;
  builder.add(SpanKind::draft, 1, 9, std::vector<Token>(3), std::vector{-1, 0, 0});
  const UploadedBatch batch(device(), builder);
  const Buffer in = upload(device(), std::vector<float>{3, 4, 1, 1, 2, 2});
  const Buffer carried = upload(device(), std::vector<float>{9, 9, -5, 5});
  const Buffer norm = upload(device(), std::vector<float>{1, 2});
  const Buffer out = device().allocate(in.bytes());
  device().parent_rows(
      {batch.batch(), 2, in.data<float>(), carried.data<float>(), norm.data<float>(), 0, out.data<float>()});
  const float unit = 1 / std::sqrt(12.5F);
  const std::vector<float> wanted = {-1, 2, 3 * unit, 8 * unit, 3 * unit, 8 * unit};
  const std::vector<float> got = download(device(), out.data<float>(), wanted.size());
  for (size_t i = 0; i < wanted.size(); ++i) EXPECT_NEAR(got[i], wanted[i], 1e-5);
}

TIDEPOOL_ON_ALL_DEVICES(DraftOps);

}  // namespace
}  // namespace tidepool::testing
