#include <algorithm>
#include <numeric>
#include <set>

#include "engine/draft/ddtree.h"
#include "engine/draft/lookup.h"
#include "engine/draft/row_auction.h"
#include "engine/draft/width_chooser.h"
#include "engine/engine_rig.h"

namespace tidepool::testing {
namespace {

enum class Kind : uint8_t { lookup, twin, stranger, block, tree, prediction_head, self };
using enum Kind;

// Only a few tokens, other ones at each position. With so few, even a random drafter is often right.
class FewTokens final : public Constraint {
 public:
  static bool allows(size_t place, Token token) {
    return is_free(place) || (token < 4 && (mask(place) >> token & 1) != 0);
  }

  bool restrict(std::span<uint32_t> allowed) override {
    std::ranges::fill(allowed, 0);
    allowed[0] = mask(generated_);
    return !is_free(generated_);
  }
  void accept(Token /*token*/) override { ++generated_; }
  std::unique_ptr<Constraint> fork() const override { return std::make_unique<FewTokens>(*this); }

 private:
  static uint32_t mask(size_t place) { return place % 5 == 0 ? 0b0110 : 0b1011; }
  static bool is_free(size_t place) { return place % 7 == 6; }

  size_t generated_ = 0;
};

class Speculation : public EngineSuite {
 protected:
  // Few tokens are ever likely, for the target and for drafters that borrow its head.
  Engine drafting(std::optional<Kind> kind) {
    settings.draft = {
        .chain_tokens = 6, .tree = kind == tree, .fixed_width = true, .residency = settings.draft.residency};
    settings.draft.source = !kind ? "off" : kind == lookup ? "lookup" : kind == self ? "head" : "a model";
    return engine([&](Model& model) {
      narrow(model);
      if (kind == twin || kind == stranger) {
        model.drafter = std::make_unique<Model>(tiny().make(kind == twin ? 1 : 2));
        narrow(*model.drafter);
      } else if (kind == block || kind == tree || kind == prediction_head) {
        model.drafter = std::make_unique<Model>(tiny().make_tapping(model, kind == prediction_head ? 0 : 8));
      }
    });
  }

  static void narrow(Model& model) {
    model.head.bias.values.assign(TinyModel::kVocabulary, -30);
    std::fill_n(model.head.bias.values.begin(), 4, 0);
  }

  static Request greedy(Request asked) {
    asked.sampling.temperature = 0;
    return asked;
  }

  void SetUp() override {
    EngineSuite::SetUp();
    if (GetParam().paged) settings.budget = 256;
  }

  static constexpr std::array kKinds = {lookup, twin, stranger, block, tree, prediction_head};
};

// The reply crosses chunks and, if paged, the dense length.
TEST_P(Speculation, NoDrafterChangesAReply) {
  std::vector<Request> asked = {greedy(request(text(470, 1), 90)), request(text(470, 1), 90), request(text(30, 2), 70)};
  asked.back().sampling.presence_penalty = 0.5F;
  Engine plain = drafting({});
  for (const Kind kind : kKinds) {
    SCOPED_TRACE(static_cast<int>(kind));
    Engine engine = drafting(kind);
    int accepted = 0;
    for (const Request& each : asked) {
      const Heard heard = ask(engine, each);
      expect_same(heard, each, plain);
      accepted += heard.reply->accepted_tokens;
    }
    EXPECT_GT(accepted, 10);
  }
}

// The reply can only repeat one token, which lookup foresees unasked, and goes on foreseeing while another job
// prefills.
TEST_P(Speculation, LookupDraftsByDefaultAndBesideAPrefill) {
  Request asked = request(text(100, 1), 300);
  asked.sampling.logit_bias = {{7, 100}};
  Engine usual = engine();
  const auto heard = submit(usual, asked);
  while (usual.status().requests.at(0).reply_tokens < 40) step_or_sleep(usual);
  const Request lengthy = request(text(200, 2), 3);
  const auto beside = submit(usual, lengthy);
  const EngineTotals before = usual.status().totals;
  usual.step();
  EXPECT_GT(usual.status().totals.prefill_tokens, before.prefill_tokens);
  EXPECT_GT(usual.status().totals.accepted_tokens, before.accepted_tokens);
  drain(usual);
  EXPECT_GT(heard->reply->tokens_per_step(), 8);

  settings.draft.source = "off";
  Engine plain = engine();
  expect_same(*heard, asked, plain);
  expect_same(*beside, lengthy, plain);
}

// A row reads far more keys and values than weights here, so it would not pay if its pages were on the device.
TEST_P(Speculation, LookupDraftsWhereAStepMustFetchItsPages) {
  if (!GetParam().paged) GTEST_SKIP() << "nothing is fetched";
  settings.policy = Policy::exact;
  settings.budget = {};
  Request asked = request(text(1800, 1), 200);
  asked.sampling.logit_bias = {{7, 100}};
  std::vector<double> tokens_per_step;
  for (const double fetched : {0, 32}) {
    change_plan = [&](Plan& plan) { plan.draft.costs = {.each_token_read = 1, .each_token_fetched = fetched}; };
    Engine usual = engine();
    tokens_per_step.push_back(ask(usual, asked).reply->tokens_per_step());
  }
  EXPECT_LT(tokens_per_step[0], 1.1);
  EXPECT_GT(tokens_per_step[1], 5);
}

TEST_P(Speculation, APinnedSystemPromptChangesNothingEither) {
  settings.pin = true;
  Request asked = request(text(600, 1), 20);
  asked.system_tokens = 100;
  Engine plain = drafting({});
  for (const Kind kind : {twin, prediction_head, block}) {
    Engine engine = drafting(kind);
    expect_same(ask(engine, asked), asked, plain);
  }
}

TEST_P(Speculation, ATwinIsAlmostAlwaysRightEvenWhenSampling) {
  Engine engine = drafting(twin);
  EXPECT_GT(ask(engine, request(text(100, 1), 141)).reply->tokens_per_step(), on_gpu() ? 6 : 6.99);
}

TEST_P(Speculation, ConstraintsAndBatchesChangeNothingEither) {
  Engine plain = drafting({});
  std::vector asked = {request(text(500, 1), 60), request(text(90, 2), 80), greedy(request(text(520, 1), 33))};
  asked.front().constraint = std::make_shared<FewTokens>();
  const Tokens constrained = ask(plain, asked.front()).reply->tokens;
  for (const Kind kind : {twin, tree, prediction_head}) {
    Engine engine = drafting(kind);
    asked.front().constraint = std::make_shared<FewTokens>();
    std::vector<std::shared_ptr<Heard>> heard;
    for (const Request& each : asked) heard.push_back(submit(engine, each));
    drain(engine);
    for (size_t i = 0; i < heard.size(); ++i) expect_same(*heard[i], asked[i], plain);
    const Reply& reply = heard.front()->reply.value();
    EXPECT_TRUE(on_gpu() || reply.tokens == constrained);
    for (size_t i = 0; i < reply.tokens.size(); ++i) EXPECT_TRUE(FewTokens::allows(i, reply.tokens[i])) << i;
    EXPECT_GT(reply.accepted_tokens, 0);
  }
}

TEST_P(Speculation, OtherPoliciesGiveTheirOwnReplies) {
  if (!GetParam().paged) GTEST_SKIP() << "policies apply only past the pool";
  settings.rescore_tokens = 16;
  for (const auto& [policy, kind] :
       {std::pair{Policy::exact, self}, {Policy::exact, tree}, {Policy::qk, twin}, {Policy::lru, tree}}) {
    SCOPED_TRACE(name_of(policy));
    settings.policy = policy;
    Engine plain = drafting({});
    Engine engine = drafting(kind);
    const Heard heard = ask(engine, request(text(800, 1), 100));
    expect_same(heard, request(text(800, 1), 100), plain);
    EXPECT_EQ(heard.reply->exact(), policy == Policy::exact);
    EXPECT_GT(heard.reply->accepted_tokens, 20);
  }
}

TEST_P(Speculation, ADrafterSeesCachedTextAsItSeesFreshText) {
  for (const Kind kind : {stranger, tree, prediction_head}) {
    SCOPED_TRACE(static_cast<int>(kind));
    settings.cache = {};
    Engine plain = drafting({});
    Engine cold = drafting(kind);
    use_disk();
    std::optional<Request> next;
    std::vector<Heard> heard;
    {
      Engine warm = drafting(kind);
      next = request(joined({text(200, 1), ask(warm, request(text(200, 1), 100)).reply->tokens, text(9, 2)}), 80);
      heard.push_back(ask(warm, *next));
    }
    Engine restarted = drafting(kind);
    heard.push_back(ask(restarted, *next));
    const Heard wanted = ask(cold, *next);
    for (const Heard& each : heard) {
      expect_same(each, *next, plain);
      EXPECT_GE(each.reply->cached_tokens, 256);
      EXPECT_TRUE(on_gpu() || each.reply->accepted_tokens == wanted.reply->accepted_tokens);
    }
  }
}

TEST_P(Speculation, StopsAtTheCapTheContextLengthAndACancellation) {
  settings.context = 640;
  settings.draft.residency = Residency::request_scoped;
  Engine engine = drafting(twin);
  EXPECT_EQ(ask(engine, request(text(20, 1), 3)).reply->tokens.size(), 3);
  const Reply cut = *ask(engine, request(text(625, 1), 100)).reply;
  EXPECT_EQ(cut.tokens.size(), 15);
  EXPECT_EQ(cut.finish, Finish::context_length);
  EXPECT_GT(cut.accepted_tokens, 0);
  int generated = 0;
  Request asked = request(text(20, 2), 100);
  asked.on_token = [&](Token /*token*/) { ++generated; };
  asked.cancelled = [&] { return generated >= 4; };
  EXPECT_EQ(ask(engine, asked).reply->tokens.size(), 4);
}

INSTANTIATE_TEST_SUITE_P(, Speculation, engine_cases(), ::testing::PrintToStringParamName());

TEST(DdTree, HoldsTheLikeliestPathsOfAll) {
  Noise noise(1);
  for (int trial = 0; trial < 50; ++trial) {
    std::vector<std::vector<DraftCandidate>> levels(4);
    for (std::vector<DraftCandidate>& level : levels) {
      for (Token token = 0; token < 3; ++token) level.push_back({token, -noise.uniform(0.01F, 3)});
      std::ranges::sort(level, std::greater(), &DraftCandidate::logprob);
    }
    std::vector<std::pair<float, Tokens>> paths = {{0, {}}};
    for (size_t i = 0; i < paths.size() && paths[i].second.size() < levels.size(); ++i) {
      const auto [logprob, path] = paths[i];
      for (const DraftCandidate& candidate : levels[path.size()])
        paths.emplace_back(logprob + candidate.logprob, joined({path, {candidate.token}}));
    }
    std::ranges::sort(paths, std::greater());

    const Draft draft = build_tree(9, levels, 1 + 3 * trial);
    ASSERT_EQ(draft.rows(), std::min(2 + 3 * trial, 121));
    std::vector<Tokens> built(1);
    for (int row = 1; row < draft.rows(); ++row) {
      built.push_back(joined({built[draft.parents[row]], {draft.tokens[row]}}));
      EXPECT_EQ(built.back(), paths[row].second);
    }
  }
}

TEST(Lookup, CopiesWhatFollowedTheLongestMatch) {
  Lookup finder(1);
  Job job{.tokens = {1, 2, 3, 4, 5, 6, 7, 8, 9, 2, 3, 4, 0, 0, 1, 2}};
  EXPECT_EQ(finder.guess(job, 8).tokens, Tokens());
  job.tokens.insert(job.tokens.end(), {3, 4});
  EXPECT_EQ(finder.guess(job, 4).tokens, (Tokens{5, 6, 7, 8}));
  Job other{.tokens = {1, 2, 1, 2, 1, 2, 1}};
  other.number = 1;
  EXPECT_EQ(finder.guess(other, 5).tokens, (Tokens{2, 1, 2, 1, 2}));
}

// The text copies its start, and changes one token in so many. The usual rate would expect 5.5 times the longer
// period's misses.
TEST(Lookup, LearnsHowOftenAJobsMatchesHold) {
  for (const int period : {6, 50}) {
    Lookup finder(1);
    Job job{.tokens = Tokens(2000)};
    std::iota(job.tokens.begin(), job.tokens.end(), 0);
    double expected_misses = 0;
    for (int i = 1; i <= 1200; ++i) {
      const Guess guess = finder.guess(job, 1);
      expected_misses += guess.chances.empty() ? 0 : 1 - guess.chances.front();
      job.tokens.push_back(i % period == 0 ? 5000 + i : i);
    }
    EXPECT_NEAR(expected_misses * period / 1200, 1.5, 0.6) << period;
  }
}

// Tokens per plain step's time, on a made-up device where each candidate is right with this chance.
double simulate(WidthChooser& chooser, double chance, double drafting_cost, double row_cost) {
  Noise noise(1);
  double tokens = 0;
  double seconds = 0;
  for (int step = 0; step < 2000; ++step) {
    const int width = chooser.next();
    int right = 0;
    while (right < width && noise.uniform(0, 1) < chance) ++right;
    const double cost = 1 + (width > 0 ? drafting_cost + row_cost * width : 0);
    chooser.note_draft(width, (uint64_t{1} << right) - 1);
    chooser.charge(width, 1 + right, cost);
    tokens += 1 + right;
    seconds += cost;
  }
  return tokens / seconds;
}

TEST(RowAuction, GivesEachJobTheRowsThatPayForThemselves) {
  const std::vector<float> sure(15, 1), fading = {0.9F, 0.7F, 0.5F, 0.2F, 0.1F}, poor = {0.2F, 0.1F};
  const auto widths = [](const RowAuction& auction, const std::vector<RowBid>& bids) {
    return auction.run(bids).widths;
  };
  RowAuction auction{.plain_cost = 1, .entry_cost = 0.25, .most_rows = 31};
  EXPECT_EQ(widths(auction, {{sure, 0.1}}), std::vector{15});
  EXPECT_EQ(widths(auction, {{fading, 0.1}}), std::vector{3});
  EXPECT_EQ(widths(auction, {{poor, 0.1}}), std::vector{0});
  EXPECT_EQ(widths(auction, {{sure, 1.0}}), std::vector{0}) << "a row that reads a long context";
  EXPECT_EQ(widths(auction, {{poor, 0.1}, {sure, 0.1}, {fading, 0.1}}), (std::vector{0, 13, 0}))
      << "16 rows are a bucket";
  auction.keeps_to_buckets = false;
  EXPECT_EQ(widths(auction, {{poor, 0.1}, {sure, 0.1}, {fading, 0.1}}), (std::vector{0, 15, 2}));
  auction.most_rows = 4;
  EXPECT_EQ(widths(auction, {{sure, 0.1}}), std::vector{4});
  EXPECT_DOUBLE_EQ(auction.run(std::vector<RowBid>{{sure, 0.1}}).gain, 5 / 1.65);
}

TEST(WidthChooser, FollowsTheTextDownToNoneAndBack) {
  for (const auto& [drafting_cost, row_cost] : {std::pair{0.4, 0.01}, {0.1, 0.25}}) {
    double best = 0;
    for (int width = 1; width <= 22; ++width)
      best = std::max(best, (1 - std::pow(0.85, width + 1)) / 0.15 / (1 + drafting_cost + row_cost * width));
    WidthChooser chooser(22);
    EXPECT_GT(simulate(chooser, 0.85, drafting_cost, row_cost), 0.9 * best);
    EXPECT_GT(simulate(chooser, 0, drafting_cost, row_cost), 0.95);
    EXPECT_GT(simulate(chooser, 0.85, drafting_cost, row_cost), 0.85 * best);
  }
}

}  // namespace
}  // namespace tidepool::testing
