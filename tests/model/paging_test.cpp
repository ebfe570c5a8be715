#include <rapidcheck.h>

#include <algorithm>
#include <cstdlib>

#include "model/runner.h"
#include "support/devices.h"
#include "support/tiny_model.h"

// KVFlash's suite, A to F, with every layer and head compared; and random use of the chunk store.
namespace tidepool::testing {
namespace {

using Tokens = std::vector<Token>;
using Logits = std::vector<float>;

constexpr int kContext = 2048;
constexpr int kStep = 128;
constexpr KvConfig kFull{.context = kContext, .step_rows = kStep, .recall = {.dense = kContext}};

KvConfig paged(int pool, Recall recall = kFull.recall, Ranking ranking = Ranking::none) {
  return {.context = kContext, .step_rows = kStep, .pool_tokens = pool, .recall = recall, .ranking = ranking};
}

class Rig {
 public:
  Rig(const DeviceOptions& options, const KvConfig& kv)
      : device_(open_device(options)), runner(tiny_.make(), std::array{Runner::Placement{device_.get(), 3}}, {kv}) {}

  void read(std::span<const Token> tokens, int sequence = 0) {
    for (size_t done = 0; done < tokens.size(); done += kStep)
      runner.forward(std::array{SequenceInput{sequence, SpanKind::prompt,
                                              tokens.subspan(done, std::min<size_t>(kStep, tokens.size() - done))}});
  }

  Logits write(Token token, int sequence = 0) {
    runner.forward(std::array{SequenceInput{sequence, SpanKind::reply, {&token, 1}}});
    return runner.read_logits();
  }

  // Feeds `token`, and then its own greedy choices.
  Tokens decode(Token token, int count) {
    Tokens written;
    for (int i = 0; i < count; ++i) {
      const Logits logits = write(token);
      written.push_back(token = static_cast<Token>(std::ranges::max_element(logits) - logits.begin()));
    }
    return written;
  }

  std::vector<std::byte> chunk_bytes(int index) {
    return runner.kv().bytes_of(runner.allocator().chunks(0)[index]).pack();
  }

 private:
  TinyModel tiny_{false};
  std::unique_ptr<Device> device_;

 public:
  Runner runner;
};

class Paging : public DeviceTest {
 protected:
  static Rig rig(const KvConfig& kv) { return {GetParam().options, kv}; }

  const Tokens prompt_ = TinyModel::tokens(512, 1);
};

TEST_P(Paging, A_TheFullCacheRepeatsItself) {
  std::array runs = {rig(kFull), rig(kFull)};
  for (Rig& run : runs) run.read(prompt_);
  EXPECT_EQ(runs[0].decode(1, 200), runs[1].decode(1, 200));
  EXPECT_EQ(runs[0].runner.read_stats().pages_out, 0U);
}

TEST_P(Paging, B_WhereChunksLieChangesNothing) {
  Rig plain = rig(kFull);
  KvConfig two = paged(1024);
  two.sequences = 2;
  Rig scattered = rig(two);
  for (size_t done = 0; done < prompt_.size(); done += kChunkTokens) {
    scattered.read(TinyModel::tokens(static_cast<int>(done % 150) + 1, done), 1);
    for (Rig* each : {&plain, &scattered}) each->read(std::span(prompt_).subspan(done, kChunkTokens));
    if (done == 256) scattered.runner.rewind(1, {});
  }
  EXPECT_FALSE(std::ranges::is_sorted(scattered.runner.allocator().chunks(0)));
  for (const Token token : TinyModel::tokens(100, 2)) ASSERT_EQ(scattered.write(token), plain.write(token));
}

TEST_P(Paging, C_ChunksLeaveAndReturnBitForBit) {
  Rig plain = rig(kFull);
  Rig small = rig(paged(256));
  for (Rig* each : {&plain, &small}) each->read(prompt_);
  EXPECT_EQ(small.decode(1, 200), plain.decode(1, 200));
  EXPECT_EQ(small.runner.read_stats().pages_out, 11U * 4 * kChunkPages);  // the layers have four KV heads
  for (int chunk = 0; chunk < 11; ++chunk) {
    EXPECT_TRUE(small.chunk_bytes(chunk) == plain.chunk_bytes(chunk)) << chunk;
  }
}

TEST_P(Paging, D_TheChunkWithTheTopScoreComesBack) {
  Rig scored = rig(paged(256, {0, 4, 4}, Ranking::caller));
  scored.read(TinyModel::tokens(1280, 1));
  for (const int wanted : {2, 9}) {
    std::vector<float> scores(kContext / kChunkTokens);
    scores[wanted] = 1;
    EXPECT_EQ(scored.runner.kv().read_residency(0)[wanted], 0);
    scored.runner.kv().rescore({.sequence = 0, .scores = scores});
    scored.decode(1, 64);
    EXPECT_NEAR(scored.runner.kv().read_residency(0)[wanted], 0.75, 1e-4);  // the layer with a window stays in it
  }
}

// Times are for `tidepool bench`. What makes them flat is that a step reads as many pages at any depth.
TEST_P(Paging, E_AStepAttendsToAsManyPagesAtAnyDepth) {
  std::vector<uint64_t> pages;
  for (const int depth : {512, 1920}) {
    Rig deep = rig(paged(256, {256, 4, 8}, Ranking::index));
    deep.read(TinyModel::tokens(depth, 1));
    deep.decode(1, 64);
    pages.push_back(deep.runner.read_stats().pages_chosen);
  }
  EXPECT_GT(pages[0], 0U);
  EXPECT_EQ(pages[0], pages[1]);
}

TEST_P(Paging, F_PagesComeInAfterARescoreAndStayUntilTheNext) {
  Rig loop = rig(paged(512, {512, 8, 16}, Ranking::summaries));
  loop.read(TinyModel::tokens(1280, 1));
  const auto pages_in = [&](int tokens) {
    const PagingStats before = loop.runner.read_stats();
    for (const Token token : TinyModel::tokens(tokens, loop.runner.length(0))) loop.write(token);
    return (loop.runner.read_stats() - before).pages_in;
  };
  for (int round = 0; round < 5; ++round) {
    loop.runner.kv().rescore({.sequence = 0, .chunks = loop.runner.length(0) / kChunkTokens});
    EXPECT_GT(pages_in(1), 4U * kChunkPages);  // more than the chunk that has just filled
    EXPECT_EQ(pages_in(kChunkTokens - 1), 0U);
  }
}

TEST_P(Paging, RandomUseEqualsAPlainFullCache) {
  constexpr int kSequences = 3;
  KvConfig config = paged(128);
  config.sequences = kSequences;
  Rig used = rig(config);
  Rig plain = rig(kFull);
  ChunkAllocator& kv = used.runner.allocator();

  setenv("RC_PARAMS", "seed=7 max_success=8", 0);
  EXPECT_TRUE(rc::check([&] {
    std::array<Tokens, kSequences> texts;
    for (int s = 0; s < kSequences; ++s) used.runner.rewind(s, {});
    RC_ASSERT(kv.free_chunks() == config.chunks());
    const auto below = [](size_t end) { return *rc::gen::resize(100, rc::gen::inRange(0, static_cast<int>(end))); };
    for (int move = 0; move < 24; ++move) {
      const int s = below(kSequences);
      Tokens& text = texts[s];
      const int what = text.size() > 500 ? 0 : below(5);
      if (what == 0) {  // roll back
        text.resize(below(text.size() + 1));
        used.runner.rewind(s, {static_cast<int>(text.size())});
      } else if (what == 1) {  // fork, through the cache's hold, which is then evicted
        const int other = (s + 1 + below(kSequences - 1)) % kSequences;
        text.assign(texts[other].begin(), texts[other].begin() + below(texts[other].size() + 1));
        const auto shared = kv.chunks(other).first(ceil_div<size_t>(text.size(), kChunkTokens));
        for (const int chunk : shared) kv.retain(chunk);
        used.runner.resume(s, shared, static_cast<int>(text.size()), {});
        for (const int chunk : shared) kv.release(chunk);
      } else if (what < 4) {  // append
        const Tokens more = TinyModel::tokens(1 + below(200), below(1000));
        used.read(more, s);
        text.insert(text.end(), more.begin(), more.end());
      } else {  // fetch, which evicts pages from the small pool
        plain.runner.rewind(0, {});
        plain.read(text);
        const Logits expected = plain.write(text.emplace_back(below(TinyModel::kVocabulary)));
        const Logits found = used.write(text.back(), s);
        // A GPU adds in another order when rows are split otherwise.
        for (size_t i = 0; i < found.size(); ++i) RC_ASSERT(std::abs(found[i] - expected[i]) <= (on_gpu() ? 0.05 : 0));
      }
    }
  }));
}

TIDEPOOL_ON_ALL_DEVICES(Paging);

}  // namespace
}  // namespace tidepool::testing
