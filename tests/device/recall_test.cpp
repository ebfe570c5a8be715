#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <optional>
#include <ostream>
#include <vector>

#include "device/attention_reference.h"
#include "support/devices.h"

namespace tidepool::testing {
namespace {

using enum SpanKind;
using Pages = std::vector<int>;

Pages range(int begin, int end) {
  Pages pages(end - begin);
  std::iota(pages.begin(), pages.end(), begin);
  return pages;
}

Pages operator+(Pages first, const Pages& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

class Choice : public DeviceTest {};

// The ranked pages must be the best, but for differences as small as rounding.
void expect_best_pages(const AttentionRig& rig, int row, double slack, int pages_grown = 0) {
  const Recall& recall = rig.options.recall;
  const int ranked_pages = recall.ranked_pages + pages_grown;
  const Span& span = rig.host_batch().spans()[rig.host_batch().rows()[row].span];
  const int first = std::max(recall.first_pages, (span.pinned_tokens + kPageTokens - 1) / kPageTokens);
  const int first_recent = rig.host_batch().rows()[row].position / kPageTokens + 1 - recall.recent_pages;
  const Pages recent = range(first_recent, (span.start + row - span.first_row) / kPageTokens + 1);
  for (int kv_head = 0; kv_head < rig.options.shape.kv_heads; ++kv_head) {
    const Pages pages = chosen_pages(rig, row, kv_head);
    ASSERT_EQ(pages.size(), first + ranked_pages + recent.size());
    const Pages ranked(pages.begin() + first, pages.begin() + first + ranked_pages);
    ASSERT_EQ(pages, range(0, first) + ranked + recent);
    ASSERT_TRUE(std::ranges::adjacent_find(pages, std::greater_equal()) == pages.end());
    const Vector ranks = page_ranks(rig, row, kv_head, first, first_recent);
    Vector priorities = ranks;
    for (int page = first; page < first_recent; ++page)
      priorities[page - first] -= recall.noise_scale * std::log(double{page_noise_uniform(0, kv_head, page)});
    Vector sorted = priorities;
    std::ranges::sort(sorted, std::greater());
    for (const int page : ranked) ASSERT_GT(priorities[page - first], sorted[ranked_pages] - slack) << page;

    const std::vector<float> log_weights = chosen_log_weights(rig, row, kv_head);
    for (int i = 0; i < std::ssize(pages); ++i) {
      const bool drawn = i >= first && i < first + ranked_pages && recall.noise_scale > 0;
      const double wanted = drawn ? (sorted[ranked_pages - 1] - ranks[pages[i] - first]) / recall.noise_scale : 0;
      ASSERT_NEAR(log_weights[i], std::clamp<double>(wanted, 0, recall.max_log_weight), 4 * slack) << i;
    }
  }
}

// Of what the index says, as a share of the keys' spread around the middle that they all have.
double index_error(Device& device, const AttentionShape& shape, float middle) {
  AttentionRig rig(device, {.shape = shape});
  const Buffer offset = upload(device, Noise(2).bells(static_cast<size_t>(shape.kv_heads) * shape.head_size, middle));
  rig.key_offset = offset.data<float>();
  rig.write_history(0, 2 * kChunkTokens);
  const StoredHead stored(rig, 0, shape.kv_heads - 1, 2 * kChunkTokens);
  double errors = 0, spread = 0;
  for (int token = 0; token < 2 * kChunkTokens; ++token) {
    const Vector key = stored.key(token), indexed = stored.indexed_key(token), other = stored.key(token ^ 1);
    for (size_t i = 0; i < key.size(); ++i) {
      errors += std::pow(key[i] - indexed[i], 2);
      spread += std::pow(key[i] - other[i], 2) / 2;
    }
  }
  return errors / spread;
}

// Even steps leave 0.363, 0.119 and 0.0115 of a normal variance (Max, 1960). Keeping the length makes that 0.404, 0.123
// and 0.0116, and a scale of one byte adds 0.001. Without centres, keys twice as far from zero would lose five times
// that.
TEST_P(Choice, TheIndexIsAsCloseAsItsBitsAllowWhereverTheKeysLie) {
  for (const auto& [bits, least_error] : {std::pair{1, 0.404}, {2, 0.124}, {4, 0.0126}}) {
    for (int size = 64; size * bits <= kMaxCodeBits; size *= 2) {
      for (const float middle : {0.0F, 2.0F}) {
        const AttentionShape shape{.heads = 3, .kv_heads = 3, .head_size = size, .index_bits = bits};
        EXPECT_NEAR(index_error(device(), shape, middle) / least_error, 1, 0.2) << bits << " " << size << " " << middle;
      }
    }
  }
}

TEST_P(Choice, ABudgetGrowsWithEachRowsPosition) {
  AttentionRig rig(device(), {.shape = {4, 2, 64},
                              .sequences = 2,
                              .context = 2560,
                              .recall = {.recent_pages = 5,
                                         .ranked_pages = 6,
                                         .first_pages = 1,
                                         .noise_scale = 0.75F,
                                         .max_log_weight = 3,
                                         .context_per_budget = 8},
                              .capacity = 24});
  rig.write_history(0, 2430);
  rig.write_history(1, 620);
  BatchBuilder builder;
  builder.add(draft, 0, 2430, std::vector<Token>(5));
  builder.add(reply, 1, 620, std::vector<Token>(1));
  rig.set_batch(builder);
  rig.draw_projections(1);
  rig.step();
  expect_best_pages(rig, 1, 1e-4, 18 - 12);
  expect_best_pages(rig, 2, 1e-4, 19 - 12);  // an eighth of 2,432 tokens
  expect_best_pages(rig, 5, 1e-4);
  EXPECT_LT(attention_error(rig, 1), attention_tolerance(on_gpu()));
}

TEST_P(Choice, TakesTheBestPages) {
  for (const AttentionShape& shape : {AttentionShape{12, 2, 256},
                                      {.heads = 16, .kv_heads = 1, .head_size = 128, .index_bits = 2},
                                      {.heads = 9, .kv_heads = 3, .head_size = 64, .index_bits = 2},
                                      {.heads = 4, .kv_heads = 2, .head_size = 64, .index_bits = 4},
                                      {.heads = 6, .kv_heads = 1, .head_size = 256, .index_bits = 2},
                                      {1, 1, 128},
                                      {4, 1, 512},
                                      {8, 1, 64}}) {
    SCOPED_TRACE(shape.heads);
    AttentionRig rig(device(), {.shape = shape,
                                .sequences = 3,
                                .context = 2560,
                                .recall = {.dense = 256,
                                           .recent_pages = 5,
                                           .ranked_pages = 11,
                                           .first_pages = 1,
                                           .noise_scale = shape.heads % 4 == 0 ? 0.75F : 0,
                                           .max_log_weight = 3},
                                .capacity = 28});
    rig.write_history(0, 2500);
    rig.write_history(1, 620);
    BatchBuilder builder;
    Pages parents(20, 0);
    parents[0] = -1;
    builder.add(draft, 1, 620, std::vector<Token>(parents.size()), parents);
    builder.pin_last_span(100);
    builder.add(reply, 0, 2500, std::vector<Token>(1));
    builder.add(prompt, 2, 0, std::vector<Token>(5));
    rig.set_batch(builder);
    rig.draw_projections(1);
    rig.step();
    for (const int row : {0, 9, 10, 19, 20}) expect_best_pages(rig, row, 1e-4);
    EXPECT_LT(attention_error(rig, 4), attention_tolerance(on_gpu()));

    // Heads so sharp that all shares but the best round to zero outside the log domain.
    rig.score_scale *= 300;
    rig.append();
    rig.choose_pages();
    expect_best_pages(rig, 20, 1e-2);
  }
}

// On a GPU, more candidates than registers hold, and more rounds in a split than a warp has lanes.
TEST_P(Choice, RanksManyPages) {
  const int position = on_gpu() && !emulated() ? 300000 : 30000;
  AttentionRig rig(device(),
                   {.shape = {2, 1, 64},
                    .context = position + 128,
                    .rows = 4096,
                    .recall = {.recent_pages = 16, .ranked_pages = 1200, .noise_scale = 0.75F, .max_log_weight = 2},
                    .capacity = 1222});
  rig.write_history(0, position);
  rig.set_span(reply, 0, position, 20);
  rig.step();
  expect_best_pages(rig, 19, 1e-4);
  EXPECT_LT(attention_error(rig, 20), attention_tolerance(on_gpu()));
  rig.choice.capacity = 0;
  rig.attend();
  EXPECT_LT(attention_error(rig, 20), attention_tolerance(on_gpu()));
}

// Where attention is even, the ends would otherwise get ten times their share.
TEST_P(Choice, DrawnPagesCountAsMuchAsAllCandidates) {
  AttentionRig rig(device(), {.shape = {2, 1, 64},
                              .context = 8192,
                              .rows = 2048,
                              .recall = {.recent_pages = 4, .ranked_pages = 50, .noise_scale = 1, .max_log_weight = 10},
                              .capacity = 60});
  rig.write_history(0, 508 * kPageTokens - 1);
  rig.score_scale /= 100;
  rig.set_span(reply, 0, 508 * kPageTokens - 1, 1);
  rig.step();
  double pages = 0;
  for (const float log_weight : chosen_log_weights(rig, 0, 0)) pages += std::exp(log_weight);
  EXPECT_NEAR(pages, 508, 25);
}

// Of a row's true attention in all heads, what falls on pages that were not chosen.
double true_unread_share(const AttentionRig& rig, int sequence, int row, int position) {
  const AttentionShape& shape = rig.options.shape;
  double unread = 0;
  for (int head = 0; head < shape.heads; ++head) {
    const StoredHead stored(rig, sequence, head / shape.group(), position + 1);
    const Pages chosen = chosen_pages(rig, row, head / shape.group());
    const auto query =
        download(rig.device(), rig.queries + row * rig.output_size() + static_cast<size_t>(head) * shape.head_size,
                 shape.head_size);
    double all = 0, left = 0;
    for (int token = 0; token <= position; ++token) {
      const double weight = std::exp(std::inner_product(query.begin(), query.end(), stored.key(token).begin(), 0.0));
      all += weight;
      left += std::ranges::binary_search(chosen, token / kPageTokens) ? 0 : weight;
    }
    unread += left / all / shape.heads;
  }
  return unread;
}

// Only the second sequence is at a position that is sampled. The sharper its heads, the less they leave unread.
TEST_P(Choice, EstimatesTheShareOfAttentionThatGoesUnread) {
  constexpr int kPosition = 7 * 300;
  for (const float sharpness : {0.5F, 4.0F}) {
    AttentionRig rig(device(),
                     {.shape = {.heads = 12, .kv_heads = 4, .head_size = 64, .index_bits = 4},
                      .sequences = 2,
                      .context = 2560,
                      .recall = {.recent_pages = 6, .ranked_pages = 40, .noise_scale = 1, .max_log_weight = 10},
                      .capacity = 52});
    BatchBuilder builder;
    for (const int sequence : {0, 1}) {
      rig.write_history(sequence, kPosition - 1 + sequence);
      builder.add(draft, sequence, kPosition - 1 + sequence, std::vector<Token>(3));
    }
    rig.set_batch(builder);
    rig.score_scale *= sharpness;
    rig.step();
    const std::vector<UnreadTotals> totals = download(device(), rig.unread_totals, 2);
    EXPECT_EQ(totals[0].heads, 0U);
    ASSERT_EQ(totals[1].heads, 12U);
    const double share = static_cast<double>(totals[1].units) / UnreadTotals::kUnits / 12;
    EXPECT_NEAR(share / true_unread_share(rig, 1, 3, kPosition), 1, 0.15) << sharpness;
  }
}

TEST_P(Choice, WeighsTokensByTheAttentionOfTheLastRows) {
  constexpr int kTokens = 555;
  constexpr int kRows = 19;
  for (const AttentionShape& shape :
       {AttentionShape{14, 2, 256}, {2, 1, 512}, {16, 1, 128}, {3, 1, 64, 100, KvType::tq3_0}}) {
    AttentionRig rig(device(), {.shape = shape, .context = 576});
    rig.write_history(0, kTokens - kRows);
    rig.move_to_host(0, 128);
    if (rig.kv.pageable) GTEST_SKIP() << "the op needs pinned memory";
    rig.set_span(prompt, 0, kTokens - kRows, kRows);
    rig.append();
    const Buffer weights = upload(device(), std::vector<float>(kTokens, 1));
    device().weigh_tokens({rig.kv, 0, kTokens, kRows, rig.queries, weights.data<float>()});

    const std::vector<float> queries = download(device(), rig.queries, kRows * rig.output_size());
    Vector wanted(kTokens, 1);
    for (size_t line = 0; line < size_t{kRows} * shape.heads; ++line) {
      const StoredHead stored(rig, 0, static_cast<int>(line % shape.heads) / shape.group(), kTokens);
      const int position = kTokens - kRows + static_cast<int>(line / shape.heads);
      Vector shares(kTokens);
      for (int token = shape.first_visible(position); token <= position; ++token) {
        const Vector key = stored.key(token);
        shares[token] = std::exp(std::inner_product(key.begin(), key.end(), &queries[line * key.size()], 0.0));
      }
      const double sum = std::accumulate(shares.begin(), shares.end(), 0.0);
      for (int token = 0; token < kTokens; ++token) wanted[token] += shares[token] / sum;
    }
    const std::vector<float> got = download(device(), weights.data<float>(), kTokens);
    for (int token = 0; token < kTokens; ++token)
      ASSERT_NEAR(got[token], wanted[token], attention_tolerance(on_gpu()) * wanted[token]) << token;
  }
}

TEST_P(Choice, BreaksTiesTowardsLaterPages) {
  constexpr int kRows = 3000;
  AttentionRig rig(device(), {.shape = {2, 1, 64},
                              .context = kRows,
                              .rows = kRows,
                              .rope = {},
                              .recall = {.recent_pages = 5, .ranked_pages = 7},
                              .capacity = 16});
  std::vector<float> in(kRows * rig.row_size(), 1);
  std::fill_n(&in[(20 * kPageTokens + 3) * rig.row_size()], rig.row_size(), -1);
  std::fill_n(&in[(kRows - 1) * rig.row_size()], rig.output_size(), -1);  // a query for that one key
  const Buffer projections = upload(device(), in);
  rig.set_span(prompt, 0, 0, kRows - 1);
  rig.projections.data = projections.data<float>();
  rig.append();
  rig.index_history(0, kRows - 1);
  rig.set_span(reply, 0, kRows - 1, 1);
  rig.projections.data += (kRows - 1) * rig.row_size();
  rig.append();
  rig.choose_pages();
  Pages pages = chosen_pages(rig, 0, 0);
  std::erase_if(pages, [](int page) { return page > 20 && page < 24; });  // with another centre, they do not tie
  EXPECT_EQ(pages, range(0, 4) + Pages{20} + range(193 - static_cast<int>(pages.size()), 188));
}

TEST_P(Choice, ScoresAChunkByTheBestCosineOfItsMeanKey) {
  constexpr AttentionShape kShape{4, 2, 512};
  constexpr int kChunks = 3;
  AttentionRig rig(device(), {.shape = kShape});
  const Buffer last_queries = device().allocate(rig.output_size() * sizeof(float));
  const Buffer summaries = device().allocate(size_t{16} * kShape.kv_heads * kShape.head_size);
  const Buffer scores = upload(device(), std::vector<float>(kChunks, 10));
  rig.write_history(0, 200);
  device().summarize({rig.kv, rig.batch(), rig.queries, last_queries.data<float>(), summaries.data<int8_t>()});
  device().score_chunks(
      {rig.kv, 0, kChunks, last_queries.data<float>(), summaries.data<int8_t>(), true, scores.data<float>()});

  const std::vector<float> queries = download(device(), rig.queries + 199 * rig.output_size(), rig.output_size());
  for (int chunk = 0; chunk < kChunks; ++chunk) {
    double best = -1;
    for (int head = 0; head < kShape.heads; ++head) {
      const StoredHead stored(rig, 0, head / kShape.group(), 200);
      Vector sum(kShape.head_size);
      for (int token = 0; token < kChunkTokens; ++token)
        std::ranges::transform(sum, stored.key(chunk * kChunkTokens + token), sum.begin(), std::plus());
      const float* query = &queries[static_cast<size_t>(head) * kShape.head_size];
      const auto dot = [](const auto* a, const auto* b) { return std::inner_product(a, a + 512, b, 0.0); };
      best = std::max(best, dot(query, sum.data()) / std::sqrt(dot(query, query) * dot(sum.data(), sum.data())));
    }
    EXPECT_NEAR(download(device(), scores.data<float>() + chunk, 1)[0], 10 + best, 0.01);  // summaries are int8
  }
}

TEST_P(Choice, RanksByChunkScoresWithoutAnIndex) {
  AttentionRig rig(
      device(),
      {.shape = {4, 2, 64}, .sequences = 2, .recall = {.recent_pages = 3, .ranked_pages = 10}, .capacity = 20});
  rig.kv.index = nullptr;
  std::vector<float> scores(32, -2);
  float* second = &scores[16];
  scores[5] = second[0] = second[15] = 9;  // another sequence's chunk, the first, and one still to come
  second[2] = 3;
  second[4] = NAN;
  second[7] = -1;
  second[9] = 0.5F;
  const Buffer on_device = upload(device(), scores);
  rig.set_span(reply, 1, 900, 1);
  device().choose_pages({.kv = rig.kv,
                         .batch = rig.batch(),
                         .recall = rig.options.recall,
                         .choice = rig.choice,
                         .chunk_scores = on_device.data<float>()});
  for (const int kv_head : {0, 1})
    EXPECT_EQ(chosen_pages(rig, 0, kv_head),
              range(0, 4) + range(8, 12) + range(30, 32) + range(36, 40) + range(54, 57));
}

TEST_P(Choice, ListsEverythingAWindowOrOnlyTheEnds) {
  const auto choose = [&](int window, Recall recall, int position) {
    AttentionRig rig(device(), {.shape = {2, 1, 64, window}, .recall = recall, .capacity = 64});
    rig.write_history(0, position);
    rig.set_span(reply, 0, position, 1);
    rig.draw_projections(1);
    rig.append();
    rig.choose_pages();
    return chosen_pages(rig, 0, 0);
  };
  EXPECT_EQ(choose(0, {512, 5, 3}, 0), range(0, 1));
  EXPECT_EQ(choose(0, {512, 5, 3}, 511), range(0, 32));
  EXPECT_EQ(choose(0, {512, 5, 3}, 512).size(), 12);
  EXPECT_EQ(choose(0, {0, 5, 3}, 191), range(0, 12));
  EXPECT_EQ(choose(0, {0, 5, 0}, 900), range(0, 4) + range(52, 57));
  EXPECT_EQ(choose(100, {0, 5, 3}, 899), range(50, 57));
  EXPECT_EQ(choose(100, {0, 5, 3}, 898), range(49, 57));
}

TIDEPOOL_ON_ALL_DEVICES(Choice);

class Pool : public DeviceTest {
 protected:
  static constexpr int kKvHeads = 2;

  // Pages below 1,248 are on the host.
  AttentionRig& open_rig(int slots) {
    rig_.emplace(device(),
                 RigOptions{.shape = {kKvHeads, kKvHeads, 64}, .context = 20480, .capacity = 1280, .slots = slots});
    rig_->write_history(0, 20480);
    rig_->move_to_host(0, 1248 * kPageTokens);
    return *rig_;
  }

  struct Fetched {
    int missed;   // per KV head
    int in_pool;  // entries of one KV head's lists

    bool operator==(const Fetched&) const = default;
    friend std::ostream& operator<<(std::ostream& out, Fetched f) { return out << f.missed << ", " << f.in_pool; }
  };

  // Fetches one list for each row, the same in both KV heads, and checks the bytes at every address.
  Fetched fetch(const std::vector<Pages>& rows) {
    AttentionRig& rig = *rig_;
    const size_t capacity = rig.choice.capacity;
    const size_t page_bytes = rig.options.shape.page_bytes();
    rig.set_span(reply, 0, 20000, static_cast<int>(rows.size()));
    size_t chosen = 0;
    for (size_t list = 0; list < rows.size() * kKvHeads; ++list) {
      const Pages& pages = rows[list / kKvHeads];
      const auto count = static_cast<int32_t>(pages.size());
      device().copy(rig.choice.counts + list, &count, sizeof count);
      device().copy(rig.choice.pages + list * capacity, pages.data(), pages.size() * sizeof(int32_t));
      chosen += pages.size();
    }
    rig.choice.slots = nullptr;  // no attention follows
    const PoolCounters before = rig.counters();
    rig.fetch_pages();
    EXPECT_EQ(rig.counters().chosen - before.chosen, chosen);

    const auto slots = download(device(), rig.pool.pages, page_bytes * kKvHeads * rig.pool.slots);
    int in_pool = 0;
    for (size_t list = 0; list < rows.size() * kKvHeads; ++list) {
      const Pages& pages = rows[list / kKvHeads];
      const auto addresses = download(device(), rig.choice.addresses + list * capacity, pages.size());
      for (size_t i = 0; i < pages.size(); ++i) {
        const std::byte* backing = rig.page_backing(0, static_cast<int>(list % kKvHeads), pages[i]);
        if (addresses[i] == backing) continue;
        const size_t at = addresses[i] - rig.pool.pages;
        EXPECT_TRUE(pages[i] < 1248 && at < slots.size() && std::equal(backing, backing + page_bytes, &slots[at]))
            << pages[i];
        ++in_pool;
      }
    }
    return {static_cast<int>(rig.counters().missed - before.missed) / kKvHeads, in_pool / kKvHeads};
  }

 private:
  void TearDown() override { rig_.reset(); }

  std::optional<AttentionRig> rig_;
};

TEST_P(Pool, EvictsTheLeastRecentlyUsed) {
  open_rig(4);
  for (const int page : {10, 20, 30, 40}) EXPECT_EQ(fetch({{page}}), (Fetched{1, 1}));
  EXPECT_EQ(fetch({{10}}), (Fetched{0, 1}));
  EXPECT_EQ(fetch({{5, 20}}), (Fetched{1, 2}));  // 20 is the oldest, but needed: 30 goes
  EXPECT_EQ(fetch({{50}}), (Fetched{1, 1}));     // then 40
  EXPECT_EQ(fetch({{5, 10, 20, 50}}), (Fetched{0, 4}));
  EXPECT_EQ(fetch({{30, 40}}), (Fetched{2, 2}));
}

TEST_P(Pool, KeepsItsOrderOverManyStepsAndSlots) {
  AttentionRig& rig = open_rig(1100);
  EXPECT_EQ(fetch({range(0, 100)}), (Fetched{100, 100}));
  for (int step = 0; step < 255; ++step) rig.fetch_pages();
  EXPECT_EQ(fetch({range(100, 1100)}), (Fetched{1000, 1000}));
  for (int step = 0; step < 20; ++step) EXPECT_EQ(fetch({range(0, 50)}), (Fetched{0, 50}));
  EXPECT_EQ(fetch({range(1100, 1150)}), (Fetched{50, 50}));
  EXPECT_EQ(fetch({range(0, 50) + range(100, 1150)}), (Fetched{0, 1100}));
}

TEST_P(Pool, FetchesASharedPageOnceAndLeavesDevicePages) {
  open_rig(8);
  EXPECT_EQ(fetch({{1, 2, 3, 1250}, {2, 3, 4, 1250}, {3}}), (Fetched{4, 7}));
}

TEST_P(Pool, LeavesInTheBackingStoreWhatFindsNoSlot) {
  open_rig(8);
  EXPECT_EQ(fetch({range(0, 6)}), (Fetched{6, 6}));
  for (const int missed : {26, 24, 24}) EXPECT_EQ(fetch({range(0, 32), range(0, 32)}), (Fetched{missed, 16}));
  open_rig(0);
  EXPECT_EQ(fetch({range(1240, 1252)}), (Fetched{8, 0}));
}

TEST_P(Pool, SizeChangesNoBit) {
  const auto run = [&](int slots) {
    AttentionRig rig(device(), {.shape = {12, 2, 256},
                                .sequences = 4,
                                .recall = {.recent_pages = 5, .ranked_pages = 7},
                                .capacity = 16,
                                .slots = slots});
    std::vector<std::vector<float>> outputs;
    for (int sequence = 0; sequence < 4; ++sequence) {
      rig.write_history(sequence, 960);
      rig.move_to_host(sequence, 960);
    }
    for (int position = 960; position < 970; ++position) {
      BatchBuilder builder;
      for (int sequence = 0; sequence < 4; ++sequence) builder.add(reply, sequence, position, std::vector<Token>(1));
      rig.set_batch(builder);
      rig.draw_projections(position);
      rig.step();
      outputs.push_back(output_of(rig));
    }
    EXPECT_LT(attention_error(rig), attention_tolerance(on_gpu()));
    return outputs;
  };
  const auto roomy = run(256);
  for (const int slots : {0, 15, 64}) EXPECT_TRUE(run(slots) == roomy) << slots;  // a step takes 60 from the host
}

TEST_P(Pool, HoldsWhatAStepOfRepliesMissed) {
  for (const KvType type : {KvType::f16, KvType::q8_0, KvType::q5_1, KvType::tq3_0}) {
    AttentionRig rig(device(),
                     {.shape = {.heads = 8, .kv_heads = 2, .head_size = 128, .key_type = type, .value_type = type},
                      .recall = {.recent_pages = 5, .ranked_pages = 7},
                      .capacity = 16,
                      .slots = 16});
    rig.write_history(0, 960);
    rig.move_to_host(0, 960);
    rig.set_span(reply, 0, 960, 1);
    rig.step();
    const std::vector<float> from_backings = output_of(rig);
    const auto missed = rig.counters().missed;
    rig.step();
    EXPECT_GT(missed, 0U);
    EXPECT_EQ(rig.counters().missed, missed);
    EXPECT_EQ(output_of(rig), from_backings);
  }
}

TIDEPOOL_ON_ALL_DEVICES(Pool);

}  // namespace
}  // namespace tidepool::testing
