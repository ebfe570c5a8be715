#include "kv/prefix/prefix_tree.h"

#include <gtest/gtest.h>

#include <numeric>
#include <random>
#include <set>

#include "base/arithmetic.h"
#include "kv/prefix/text_finder.h"

namespace tidepool {
namespace {

using Text = std::vector<Token>;
using Numbers = std::vector<int>;

constexpr Digest kRoot{1};
constexpr Digest kOtherRoot{2};

Text counting(Token first, int count) {
  Text text(count);
  std::iota(text.begin(), text.end(), first);
  return text;
}

Text operator+(Text text, const Text& more) {
  text.insert(text.end(), more.begin(), more.end());
  return text;
}

Numbers chunks_of(const PrefixTree::Match& match) {
  Numbers chunks;
  for (const PrefixNode* node : match.path) chunks.push_back(node->chunk);
  return chunks;
}

class PrefixTreeTest : public ::testing::Test {
 protected:
  // As a request would. The text lies in chunks of its own, numbered on from the last text's.
  PrefixTree::Match enter(const Text& text, std::optional<Exactness> exactness = {}) {
    const auto length = static_cast<int>(text.size());
    const std::vector<int32_t> chunks = counting(next_chunk_, ceil_div(length, kChunkTokens));
    next_chunk_ += static_cast<int>(chunks.size());
    added.clear();
    freed = {};
    tree.tick();
    PrefixTree::Match match = tree.insert(kRoot, text, chunks, exactness.value_or(Exactness{length}), added, freed);
    tree.touch(match);
    return match;
  }

  void save_state(const Text& text, int slot) {
    const auto length = static_cast<int>(text.size());
    tree.add_state(*find(text).path.back(), {.length = length, .slot = slot, .used_at = tree.now()});
  }

  PrefixTree::Match find(const Text& text) { return tree.find(kRoot, text, /*exact_only=*/false); }

  // Returns the chunks in the order in which they went.
  Numbers evict_all() {
    freed = {};
    while (PrefixNode* leaf = tree.worst_leaf()) tree.erase(*leaf, freed);
    return freed.chunks;
  }

  PrefixTree tree;
  Numbers added;  // by the last change, like the next
  PrefixTree::Freed freed;

 private:
  int next_chunk_ = 0;
};

TEST_F(PrefixTreeTest, AMatchEndsAtTheFirstTokenThatDiffers) {
  enter(counting(0, 150));
  EXPECT_EQ(find(counting(0, 400)).length, 150);
  EXPECT_EQ(chunks_of(find(counting(0, 128))), (Numbers{0, 1}));
  Text edited = counting(0, 150);
  edited[70] = 999;
  EXPECT_EQ(find(edited).length, 70);
  EXPECT_EQ(chunks_of(find(edited)), (Numbers{0, 1}));
  EXPECT_EQ(find(counting(64, 64)).length, 0);
  EXPECT_EQ(tree.find(kOtherRoot, counting(0, 150), /*exact_only=*/false).length, 0);
}

TEST_F(PrefixTreeTest, TextsShareTheFullChunksBeforeTheyPart) {
  const Text first = counting(0, 150);
  const Text second = counting(0, 100) + counting(500, 50);
  enter(first);
  EXPECT_EQ(chunks_of(enter(second)), (Numbers{0, 4, 5}));
  EXPECT_EQ(added, (Numbers{4, 5}));
  EXPECT_EQ(chunks_of(find(first)), (Numbers{0, 1, 2}));
  EXPECT_EQ(find(second).length, 150);
  EXPECT_EQ(tree.tokens(), 2 * 150 - kChunkTokens);
}

TEST_F(PrefixTreeTest, ALongerChunkReplacesItsBeginningAndInheritsItsStates) {
  enter(counting(0, 80));
  save_state(counting(0, 80), 7);
  enter(counting(0, 100));
  EXPECT_EQ(added, Numbers{3});
  EXPECT_EQ(freed.chunks, Numbers{1});
  EXPECT_EQ(freed.slots, Numbers());
  EXPECT_EQ(tree.node_of(3)->states.at(0).slot, 7);

  EXPECT_EQ(chunks_of(enter(counting(0, 90))), (Numbers{0, 3}));
  EXPECT_EQ(added, Numbers());
}

TEST_F(PrefixTreeTest, InexactKeysServeOnlyThoseWhoAllowThemAndGiveWayToExactOnes) {
  const Text text = counting(0, 192);
  enter(text, Exactness{.tokens = 100});
  EXPECT_EQ(find(text).length, 192);
  EXPECT_EQ(tree.find(kRoot, text, /*exact_only=*/true).length, 100);
  enter(text);
  EXPECT_EQ(chunks_of(find(text)), (Numbers{0, 4, 5}));
}

TEST_F(PrefixTreeTest, AMatchIsCutToItsLatestStateThoughASiblingKeepsIt) {
  enter(counting(0, 150));
  save_state(counting(0, 30), 1);
  save_state(counting(0, 90), 2);
  const Text branch = counting(0, 100) + counting(500, 60);
  enter(branch);
  for (const auto& [length, cut, slot] : {std::tuple{160, 90, 2}, {89, 30, 1}}) {
    PrefixTree::Match match = find(Text(branch.begin(), branch.begin() + length));
    const SavedState* state = tree.cut_to_state(match);
    ASSERT_NE(state, nullptr);
    EXPECT_EQ(state->slot, slot);
    EXPECT_EQ(match.length, cut);
    EXPECT_EQ(chunks_of(match), counting(0, ceil_div(cut, kChunkTokens)));
  }
  PrefixTree::Match early = find(counting(0, 29));
  EXPECT_EQ(tree.cut_to_state(early), nullptr);
  EXPECT_EQ(early.length, 0);
}

TEST_F(PrefixTreeTest, TheLeastRecentlyUsedTextGoesFirstAndFromItsEnd) {
  for (const Token first : {0, 1000, 2000}) enter(counting(first, 128));
  save_state(counting(1000, 128), 5);
  enter(counting(0, 128));
  EXPECT_EQ(tree.worst_leaf([](const PrefixNode& leaf) { return leaf.chunk != 3; })->chunk, 5);
  EXPECT_EQ(evict_all(), (Numbers{3, 2, 5, 4, 1, 0}));
  EXPECT_EQ(freed.slots, Numbers{5});
  EXPECT_EQ(tree.root(kRoot), nullptr);
}

TEST_F(PrefixTreeTest, ALongTextOutlastsSomeNewerShortOnes) {
  enter(counting(0, 4 * kChunkTokens));  // two doublings, which are worth eight requests
  for (int i = 1; i <= 9; ++i) enter(counting(1000 * i, 10));
  EXPECT_EQ(evict_all(), (Numbers{4, 5, 6, 7, 8, 9, 10, 3, 2, 1, 0, 11, 12}));
}

TEST_F(PrefixTreeTest, TheStateThatATextNeedsNextOutranksItsOlderOnes) {
  const PrefixNode* other = enter(counting(9000, 10)).path.back();
  const auto ranked = [&](const PrefixNode* owner, int length) {
    Numbers slots;
    for (const auto& each : tree.replaceable_states({owner, {.length = length}})) slots.push_back(each.state->slot);
    return slots;
  };
  EXPECT_EQ(ranked(other, 10), Numbers());
  const PrefixNode* last = enter(counting(0, 1000)).path.back();
  save_state(counting(0, 900), 0);
  save_state(counting(0, 950), 1);
  save_state(counting(0, 960), 2);
  enter(counting(5000, 100));
  save_state(counting(5000, 100), 3);
  EXPECT_EQ(ranked(other, 10), (Numbers{1, 0, 3, 2}));
  EXPECT_EQ(ranked(last, 1000), (Numbers{2, 1, 0, 3}));  // the newcomer takes over from the last
}

// The tree's owner takes a reference for each chunk added, and drops one for each freed.
TEST_F(PrefixTreeTest, EveryChunkIsFreedOnceAndMatchesAreTheLongest) {
  std::mt19937 random(1);
  std::vector<Text> texts = {{}};
  std::set<int> referenced;
  const auto draw = [&] {
    Text text = texts[random() % texts.size()];
    text.resize(random() % (text.size() + 1));
    return text + counting(static_cast<Token>(random() % 3), static_cast<int>(random() % 150));
  };
  for (int i = 0; i < 200; ++i) {
    enter(texts.emplace_back(draw()));
    for (const int chunk : added) ASSERT_TRUE(referenced.insert(chunk).second);
    for (const int chunk : freed.chunks) ASSERT_EQ(referenced.erase(chunk), 1U);
    const Text asked = draw();
    int longest = 0;
    for (const Text& text : texts) longest = std::max(longest, shared_prefix(text, asked));
    ASSERT_EQ(find(asked).length, longest);
  }
  for (const int chunk : evict_all()) ASSERT_EQ(referenced.erase(chunk), 1U);
  EXPECT_TRUE(referenced.empty());
  EXPECT_EQ(tree.tokens(), 0);
}

TEST_F(PrefixTreeTest, TheFinderSeesCachedTextAtAnyPositionUnderItsOwnRoot) {
  TextFinder finder;
  for (const PrefixNode* node : enter(counting(0, 256)).path) finder.add(*node, kRoot);
  const Text moved = counting(900, 5) + counting(50, 100) + counting(900, 5);
  const std::vector<KnownToken> known = finder.find(kRoot, moved);
  for (int i = 0; i < std::ssize(moved); ++i) {
    ASSERT_EQ(known[i].node != nullptr, moved[i] < 900) << i;
    if (known[i].node == nullptr) continue;
    EXPECT_EQ(known[i].node->begin + known[i].offset, moved[i]);
    EXPECT_EQ(known[i].run, i - 5);
  }
  EXPECT_EQ(finder.find(kOtherRoot, moved)[50].node, nullptr);
  finder.remove(1);  // which has the only whole anchors
  EXPECT_EQ(finder.find(kRoot, moved)[50].node, nullptr);
}

}  // namespace
}  // namespace tidepool
