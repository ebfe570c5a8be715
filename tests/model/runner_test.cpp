#include "model/runner.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <array>
#include <numeric>

#include "model/precision.h"
#include "support/devices.h"
#include "support/page_choices.h"
#include "support/tiny_model.h"

// Output depends on the tokens and the settings, and on nothing else.
namespace tidepool::testing {
namespace {

using Logits = std::vector<float>;
using Tokens = std::span<const Token>;

constexpr int kContext = 2048;
constexpr int kStep = 256;
constexpr int kVocabulary = TinyModel::kVocabulary;
constexpr Recall kExact{kContext, 8, 0};
constexpr Recall kHead{512, 8, 20};
constexpr Recall kNewest{512, 28, 0};

void append(Logits& all, const Logits& more) { all.insert(all.end(), more.begin(), more.end()); }

Logits rows_of(const Logits& logits, int first, int count) {
  const auto begin = logits.begin() + static_cast<ptrdiff_t>(first) * kVocabulary;
  return {begin, begin + static_cast<ptrdiff_t>(count) * kVocabulary};
}

double mean_kl(const Logits& a, const Logits& b) {
  const auto log_total = [](const float* row) {
    return std::log(
        std::accumulate(row, row + kVocabulary, 0.0, [](double sum, double x) { return sum + std::exp(x); }));
  };
  double kl = 0;
  for (size_t row = 0; row < a.size(); row += kVocabulary) {
    const double total_a = log_total(&a[row]);
    const double total_b = log_total(&b[row]);
    for (size_t i = row; i < row + kVocabulary; ++i) kl += std::exp(a[i] - total_a) * (a[i] - total_a - b[i] + total_b);
  }
  return kl * kVocabulary / static_cast<double>(a.size());
}

// Runners record graphs, so each has devices of its own.
class Session {
 public:
  struct Options {
    int pool = 0;
    Recall recall = kExact;
    int sequences = 1;
    bool two_devices = false;
    bool pageable = false;
    bool pins = false;
    Offload offload;
  };

  Session(DeviceOptions device, const Options& options, PageChoices& choices) {
    if (options.pageable) device.max_pinned_bytes = 0;
    Model model = tiny_.make();
    device.precision = usual_precision(model);  // as a plan would set it
    const auto open = [&] { return devices_.emplace_back(new ChoiceSpy(open_device(device), choices)).get(); };
    std::vector<Runner::Placement> placements;
    if (options.two_devices) placements.push_back({open(), 2});
    placements.push_back({open(), static_cast<int>(model.layers.size())});
    const KvConfig kv{.context = kContext,
                      .sequences = options.sequences,
                      .step_rows = kStep,
                      .generated_rows = 16,
                      .pool_tokens = options.pool,
                      .recall = options.recall,
                      .pins = options.pins,
                      .ranking = options.recall.ranked_pages > 0 ? Ranking::index : Ranking::none};
    runner_.emplace(std::move(model), placements,
                    StepLimits{.kv = kv, .output_rows = kStep, .offload = options.offload});
  }

  Runner& runner() { return runner_.value(); }

  Logits step(std::span<const SequenceInput> extensions) {
    runner().forward(extensions);
    return runner().read_logits();
  }

  Logits feed(SpanKind kind, Tokens tokens, int step_rows, int sequence = 0) {
    Logits all;
    for (size_t done = 0; done < tokens.size(); done += step_rows) {
      const Tokens part = tokens.subspan(done, std::min<size_t>(step_rows, tokens.size() - done));
      append(all, step(std::array{SequenceInput{sequence, kind, part, {}, static_cast<int>(part.size())}}));
    }
    return all;
  }

  // The logits of every token, of which the last `replied` are decoded one by one.
  Logits answer(Tokens tokens, int replied, int step_rows = kStep) {
    Logits all = feed(SpanKind::prompt, tokens.first(tokens.size() - replied), step_rows);
    append(all, feed(SpanKind::reply, tokens.last(replied), 1));
    return all;
  }

 private:
  TinyModel tiny_;
  std::vector<std::unique_ptr<Device>> devices_;
  std::optional<Runner> runner_;
};

class RunnerTest : public DeviceTest {
 protected:
  Session session(const Session::Options& options) { return {GetParam().options, options, choices_}; }

  // Bit for bit on the CPU. A GPU may add in another order when rows are split otherwise.
  static void expect_same(const Logits& a, const Logits& b) {
    ASSERT_EQ(a.size(), b.size());
    EXPECT_LT(mean_kl(a, b), 1e-3);
    EXPECT_TRUE(on_gpu() || a == b);
  }

  // Gives the reference the pages that were chosen since forget_choices().
  void expect_same(const Logits& got, const std::function<Logits()>& reference) {
    Logits wanted;
    const double overruled = choices_.hold(first_choice_, choices_.recorded(), [&] { wanted = reference(); });
    EXPECT_LE(overruled, on_gpu() ? kMostOverruledShare : 0);
    expect_same(got, wanted);
  }
  void forget_choices() { first_choice_ = choices_.recorded(); }

  PageChoices choices_;
  size_t first_choice_ = 0;
  const std::vector<Token> text_ = TinyModel::tokens(1300, 1);
};

TEST_P(RunnerTest, AContextThatFitsThePoolGivesTheUnpagedResult) {
  const Tokens text = Tokens(text_).first(512);
  Session paged = session({.pool = 512, .recall = kHead});
  expect_same(paged.answer(text, 150), session({}).answer(text, 150));
  EXPECT_GT(paged.runner().read_stats().pages_in, 0U);
}

TEST_P(RunnerTest, ExactGivesTheUnpagedResultPastThePoolAndOtherPoliciesDoNot) {
  const Logits unpaged = session({}).answer(text_, 80);
  expect_same(session({.pool = 512}).answer(text_, 80), unpaged);
  expect_same(session({.pool = 512, .pageable = true}).answer(text_, 80), unpaged);

  const Logits head = session({.pool = 512, .recall = kHead}).answer(text_, 80);
  const Logits newest = session({.pool = 512, .recall = kNewest}).answer(text_, 80);
  expect_same(rows_of(head, 0, 1220), rows_of(unpaged, 0, 1220));
  const double head_kl = mean_kl(rows_of(unpaged, 1220, 80), rows_of(head, 1220, 80));
  EXPECT_GT(head_kl, 1e-3);
  EXPECT_LT(head_kl, mean_kl(rows_of(unpaged, 1220, 80), rows_of(newest, 1220, 80)));
}

TEST_P(RunnerTest, ThePoolsSizeAndContentsChangeNothing) {
  const Logits expected = session({.pool = 512, .recall = kHead}).answer(text_, 100);
  EXPECT_EQ(session({.pool = 1536, .recall = kHead}).answer(text_, 100), expected);

  Session used = session({.pool = 512, .recall = kHead});
  used.answer(TinyModel::tokens(1200, 2), 70);
  used.runner().rewind(0, {});
  EXPECT_EQ(used.answer(text_, 100), expected);
}

TEST_P(RunnerTest, ABatchMayChooseFourTimesWhatThePoolHolds) {
  constexpr int kSequences = 5;  // each chooses 512 tokens, 448 or more of them from the host
  const auto decode_together = [&](int pool) {
    Session batch = session({.pool = pool, .recall = kHead, .sequences = kSequences});
    for (int s = 0; s < kSequences; ++s) batch.feed(SpanKind::prompt, TinyModel::tokens(700 + 37 * s, s), kStep, s);
    Logits all;
    for (int i = 0; i < 8; ++i) {
      std::vector<SequenceInput> step(kSequences);
      for (int s = 0; s < kSequences; ++s) step[s] = {s, SpanKind::reply, Tokens(text_).subspan(i * kSequences + s, 1)};
      append(all, batch.step(step));
    }
    return all;
  };
  EXPECT_EQ(decode_together(512), decode_together(4096));
}

TEST_P(RunnerTest, TheSizeOfPrefillStepsChangesNothing) {
  const Session::Options options{.pool = 512, .recall = kHead};
  const Tokens text = Tokens(text_).first(800);
  for (const int step : {7, 64, 191}) {
    forget_choices();
    expect_same(session(options).answer(text, 20, step), [&] { return session(options).answer(text, 20); });
  }
}

TEST_P(RunnerTest, PromptAndReplyRowsAgreeUnderFullAttention) {
  const Tokens text = Tokens(text_).first(600);
  expect_same(session({}).answer(text, 599), session({}).answer(text, 0));
}

TEST_P(RunnerTest, RowsOfATreeEqualPlainDecodingAndLeaveNoTrace) {
  constexpr std::array kParents = {-1, 0, 0, 1, -1, 2, 3, 4, 5, 6, 2, 9};
  constexpr auto kNodes = static_cast<int>(kParents.size());
  const Tokens nodes = Tokens(text_).last(kNodes);
  Session tree = session({.pool = 512, .recall = kHead});
  tree.feed(SpanKind::prompt, Tokens(text_).first(64 * 14 - 3), kStep);
  const Snapshot root = tree.runner().snapshot(0);
  const Logits drafted = tree.step(std::array{SequenceInput{0, SpanKind::draft, nodes, kParents}});

  for (int node = kNodes - 1; node >= 0; --node) {
    std::vector<Token> path;
    for (int at = node; at >= 0; at = kParents[at]) path.insert(path.begin(), nodes[at]);
    expect_same(rows_of(drafted, node, 1),
                [&] { return rows_of(tree.feed(SpanKind::reply, path, 1), static_cast<int>(path.size()) - 1, 1); });
    tree.runner().rewind(0, root);
  }
}

TEST_P(RunnerTest, SharingARaggedBatchChangesNothing) {
  const Tokens first = Tokens(text_).first(705);
  const Tokens second = Tokens(text_).last(200);
  Session shared = session({.pool = 512, .recall = kHead, .sequences = 2});
  shared.feed(SpanKind::prompt, first.first(702), kStep, 1);
  shared.feed(SpanKind::prompt, second.first(90), kStep, 0);
  const Logits both = shared.step(std::array{SequenceInput{1, SpanKind::reply, first.last(3)},
                                             SequenceInput{0, SpanKind::prompt, second.last(110), {}, 2}});

  expect_same(rows_of(both, 0, 3),
              [&] { return rows_of(session({.pool = 512, .recall = kHead}).answer(first, 3), 702, 3); });
  expect_same(rows_of(both, 3, 2), rows_of(session({}).answer(second, 0), 198, 2));
}

TEST_P(RunnerTest, RewindingIntoAChunkOnTheHostEqualsAFreshRun) {
  Session edited = session({.pool = 512, .recall = kHead});
  Session fresh = session({.pool = 512, .recall = kHead});
  for (Session* each : {&edited, &fresh}) each->feed(SpanKind::prompt, Tokens(text_).first(650), kStep);
  const Snapshot fork = edited.runner().snapshot(0);
  edited.answer(TinyModel::tokens(300, 3), 200);
  edited.runner().rewind(0, fork);
  EXPECT_EQ(edited.answer(Tokens(text_).last(200), 100), fresh.answer(Tokens(text_).last(200), 100));
}

TEST_P(RunnerTest, PinningAllThatRecallWouldDropGivesFullAttention) {
  const Tokens last = Tokens(text_).subspan(900, 1);
  const auto decode = [&](Recall recall, int pinned) {
    Session pinning = session({.pool = 512, .recall = recall, .pins = true});
    pinning.feed(SpanKind::prompt, Tokens(text_).first(900), kStep);
    return pinning.step(std::array{SequenceInput{.kind = SpanKind::reply, .tokens = last, .pinned_tokens = pinned}});
  };
  const Logits full = decode(kExact, 0);
  EXPECT_EQ(decode(kNewest, 450), full);  // the newest 28 pages begin at token 464
  EXPECT_NE(decode(kNewest, 440), full);
  EXPECT_NE(decode(kNewest, 440), decode(kNewest, 0));
}

TEST_P(RunnerTest, ChangingTheBudgetEqualsStartingWithIt) {
  constexpr Recall kSmaller{512, 3, 12, 1};
  Session changed = session({.pool = 512, .recall = kHead});
  changed.answer(Tokens(text_).first(600), 5);
  changed.runner().rewind(0, {});
  changed.runner().set_recall(kSmaller);
  EXPECT_EQ(changed.answer(text_, 20), session({.pool = 512, .recall = kSmaller}).answer(text_, 20));
}

TEST_P(RunnerTest, LayersMaySitOnSeveralDevices) {
  const Tokens text = Tokens(text_).first(700);
  EXPECT_EQ(session({.pool = 512, .recall = kHead, .two_devices = true}).answer(text, 10),
            session({.pool = 512, .recall = kHead}).answer(text, 10));
}

TEST_P(RunnerTest, WeightsOnTheHostChangeNoBit) {
  const Tokens text = Tokens(text_).first(300);
  const Logits resident = session({}).answer(text, 5);
  for (const Offload offload : {Offload{.embedding = true}, Offload{.streamed = 4, .end = 4},
                                Offload{.embedding = true, .streamed = 3, .first = 1, .end = 4}}) {
    Session streaming = session({.offload = offload});
    EXPECT_EQ(streaming.answer(text, 5), resident);

    // A step that a tap ends early leaves other layers in the slots.
    const Tap tap{{2}, [](int /*layer*/, std::span<const float> /*projections*/) {}};
    streaming.runner().forward(std::array{SequenceInput{.tokens = text.first(3)}}, {}, {}, &tap);
    streaming.runner().rewind(0, {});
    EXPECT_EQ(streaming.answer(text, 5), resident);

    streaming.runner().free_weights();
    streaming.runner().load_weights();
    streaming.runner().rewind(0, {});
    EXPECT_EQ(streaming.answer(text, 5), resident);
  }
}

// Attention depends on queries and keys alone. Narrow heads pass their result through the queries' array.
TEST_P(RunnerTest, TheWeightsOfTokensDoNotDependOnTheValuesOfNarrowHeads) {
  const auto weights_with_values = [&](uint64_t seed) {
    TinyModel tiny;
    const std::unique_ptr<Device> device = open_device(GetParam().options);
    Runner runner(tiny.make_narrow(seed), std::array{Runner::Placement{device.get(), 1}},
                  {.kv = {.context = kContext, .step_rows = kStep, .recall = kExact}, .weighs_tokens = true});
    runner.forward(std::array{SequenceInput{.tokens = Tokens(text_).first(100)}});
    return runner.read_and_weigh(0, Tokens(text_).last(8), {0, 1});
  };
  const std::vector<float> weights = weights_with_values(1);
  EXPECT_NEAR(std::reduce(weights.begin(), weights.end()), 8, 0.01);
  EXPECT_THAT(weights_with_values(2), ::testing::Pointwise(::testing::FloatNear(1e-6F), weights));
}

TIDEPOOL_ON_ALL_DEVICES(RunnerTest);

}  // namespace
}  // namespace tidepool::testing
