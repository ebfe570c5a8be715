#include <gtest/gtest.h>

#include <cmath>
#include <numeric>
#include <random>
#include <unordered_set>

#include "base/arithmetic.h"
#include "kv/prefix/prefix_tree.h"

namespace tidepool {
namespace {

struct Capacity {
  int chunks = 100'000;
  int slots = 0;  // none for a model without recurrent state
};

// Whether the tree is told of arrivals. If not, it takes every idle text for abandoned and evicts by age.
enum class Learning : uint8_t { on, off };

// Serves one request at a time from a tree, as the engine does but without a model.
class Simulation {
 public:
  using Text = std::vector<Token>;

  Simulation(Capacity capacity, Learning learning)
      : stateful_(capacity.slots > 0), learning_(learning), free_chunks_(capacity.chunks), free_slots_(capacity.slots) {
    std::iota(free_chunks_.begin(), free_chunks_.end(), 0);
    std::iota(free_slots_.begin(), free_slots_.end(), 0);
  }

  // New tokens after `text`.
  Text extended(Text text, int tokens) {
    for (int i = 0; i < tokens; ++i) text.push_back(next_token_++);
    return text;
  }

  std::vector<Text> chats(int count, int tokens, const Text& system = {}) {
    std::vector<Text> all;
    for (int i = 0; i < count; ++i) all.push_back(extended(system, tokens));
    return all;
  }

  // The client sends the reply back spelled otherwise, with a new message.
  void take_turn(Text& chat) {
    serve(chat);
    chat = extended(chat, 2 * kReplyTokens);
  }

  void take_turns(std::vector<Text>& all, int rounds) {
    for (int round = 0; round < rounds; ++round) {
      for (Text& chat : all) take_turn(chat);
    }
  }

  // The share of prompt tokens that were cached, since the last call.
  double take_reuse() { return std::exchange(cached_, 0) / std::exchange(prompted_, 0); }

 private:
  static constexpr Digest kRoot{1};
  static constexpr int kReplyTokens = 4;

  void serve(const Text& prompt) {
    tree_.tick();
    if (learning_ == Learning::on) tree_.note_arrival(kRoot, prompt);
    PrefixTree::Match match = tree_.find(kRoot, prompt, /*exact_only=*/false);
    if (SavedState* state = stateful_ ? tree_.cut_to_state(match) : nullptr) {
      state->used_at = tree_.now();
      state->tentative = false;
    }
    tree_.touch(match);
    cached_ += match.length;
    prompted_ += static_cast<double>(prompt.size());

    const Text text = extended(prompt, kReplyTokens);
    const auto length = static_cast<int>(text.size());
    std::vector<int32_t> chunks;
    for (int i = 0; i < match.length / kChunkTokens; ++i) chunks.push_back(match.path[i]->chunk);
    const std::unordered_set in_use(chunks.begin(), chunks.end());
    std::unordered_set<int> own;
    while (std::ssize(chunks) < ceil_div(length, kChunkTokens)) own.insert(chunks.emplace_back(take_chunk(in_use)));
    std::vector<int> added;
    PrefixTree::Freed freed;
    match = tree_.insert(kRoot, text, chunks, {.tokens = length}, added, freed);
    tree_.touch(match);
    for (const int chunk : added) own.erase(chunk);
    freed.chunks.insert(freed.chunks.end(), own.begin(), own.end());
    release(freed);
    if (!stateful_) return;
    save_state(match, {.length = length - kReplyTokens, .used_at = tree_.now()});
    save_state(match, {.length = length, .used_at = tree_.now(), .tentative = true});
  }

  int take_chunk(const std::unordered_set<int32_t>& in_use) {
    if (free_chunks_.empty()) {
      PrefixTree::Freed freed;
      tree_.erase(*tree_.worst_leaf([&](const PrefixNode& leaf) { return !in_use.contains(leaf.chunk); }), freed);
      release(freed);
    }
    return pop(free_chunks_);
  }

  void save_state(const PrefixTree::Match& text, SavedState state) {
    PrefixNode& owner = *text.path[(state.length - 1) / kChunkTokens];
    if (free_slots_.empty()) {
      const std::vector<PrefixTree::OwnedState> ranked = tree_.replaceable_states({&owner, state});
      if (ranked.empty()) return;
      tree_.erase_state(*ranked.front().owner, free_slots_.emplace_back(ranked.front().state->slot));
    }
    state.slot = pop(free_slots_);
    tree_.add_state(owner, state);
  }

  void release(const PrefixTree::Freed& freed) {
    free_chunks_.insert(free_chunks_.end(), freed.chunks.begin(), freed.chunks.end());
    free_slots_.insert(free_slots_.end(), freed.slots.begin(), freed.slots.end());
  }

  static int pop(std::vector<int>& free) {
    const int last = free.back();
    free.pop_back();
    return last;
  }

  bool stateful_;
  Learning learning_;
  PrefixTree tree_;
  std::vector<int> free_chunks_;
  std::vector<int> free_slots_;
  Token next_token_ = 0;
  double cached_ = 0;
  double prompted_ = 0;
};

constexpr int kChatTokens = 1920;
constexpr int kChatsThatFit = 20;

struct Case {
  const char* name;
  Capacity capacity;  // for kChatsThatFit chats, with the tokens that they gain
};

class Eviction : public ::testing::TestWithParam<Case> {
 protected:
  struct Reuse {
    double learned;
    double by_age;
  };

  // Both figures go into the test's report.
  template <typename Workload>
  Reuse measure(const Workload& workload, const std::string& label = "reuse") {
    const auto run = [&](Learning learning) {
      Simulation simulation(GetParam().capacity, learning);
      workload(simulation);
      return simulation.take_reuse();
    };
    const Reuse reuse{.learned = run(Learning::on), .by_age = run(Learning::off)};
    RecordProperty(label, std::to_string(reuse.learned) + ", by age " + std::to_string(reuse.by_age));
    return reuse;
  }
};

TEST_P(Eviction, ReuseFallsByDegreesWhenMoreChatsTakeTurnsThanFit) {
  for (const auto& [count, least] : {std::pair{19, 0.99}, {24, 0.7}, {30, 0.55}, {40, 0.4}}) {
    const auto in_turn = [count = count](Simulation& simulation) {
      auto chats = simulation.chats(count, kChatTokens);
      simulation.take_turns(chats, 1);
      simulation.take_reuse();
      simulation.take_turns(chats, 4);
    };
    const Reuse reuse = measure(in_turn, "chats_" + std::to_string(count));
    EXPECT_GE(reuse.learned, least) << count;
    EXPECT_TRUE(count < kChatsThatFit || reuse.by_age < 0.1) << count;
  }
}

TEST_P(Eviction, ChatsBehindOneSystemPromptKeepTheirOwnTextToo) {
  const Reuse reuse = measure([](Simulation& simulation) {
    auto chats = simulation.chats(24, kChatTokens, simulation.extended({}, 256));
    simulation.take_turns(chats, 1);
    simulation.take_reuse();
    simulation.take_turns(chats, 4);
  });
  EXPECT_GE(reuse.learned, 0.7);
}

TEST_P(Eviction, RandomOrdersLoseNextToNothing) {
  for (const int skew : {0, 1}) {
    constexpr int kSeeds = 4;
    double loss = 0;
    for (int seed = 1; seed <= kSeeds; ++seed) {
      const auto at_random = [=](Simulation& simulation) {
        auto chats = simulation.chats(40, kChatTokens);
        std::vector<double> weights;
        for (int rank = 1; rank <= std::ssize(chats); ++rank) weights.push_back(std::pow(rank, -skew));
        std::discrete_distribution<size_t> pick(weights.begin(), weights.end());
        std::mt19937 random(seed);
        for (int i = 0; i < 500; ++i) simulation.take_turn(chats[pick(random)]);
      };
      const Reuse reuse = measure(at_random, "skew_" + std::to_string(skew) + "_seed_" + std::to_string(seed));
      loss += (reuse.by_age - reuse.learned) / kSeeds;
    }
    EXPECT_LT(loss, 0.03) << skew;
  }
}

TEST_P(Eviction, SideRequestsDoNotDisplaceAgents) {
  const Reuse reuse = measure([](Simulation& simulation) {
    auto agents = simulation.chats(16, kChatTokens);
    for (int round = 0; round < 6; ++round) {
      if (round == 2) simulation.take_reuse();
      for (Simulation::Text& agent : agents) {
        simulation.take_turn(agent);
        for (Simulation::Text& side : simulation.chats(2, 250)) simulation.take_turn(side);
      }
    }
  });
  EXPECT_GE(reuse.learned, 0.75);  // the agents have 0.79 of all tokens
}

TEST_P(Eviction, ANewWorkingSetDisplacesAnAbandonedOneInThreeRounds) {
  const Reuse reuse = measure([](Simulation& simulation) {
    auto abandoned = simulation.chats(24, kChatTokens);
    simulation.take_turns(abandoned, 4);
    auto chats = simulation.chats(16, kChatTokens);
    simulation.take_turns(chats, 3);
    simulation.take_reuse();
    simulation.take_turns(chats, 2);
  });
  EXPECT_GE(reuse.learned, 0.99);
}

TEST_P(Eviction, OneReturnFromLongAgoDoesNotProtectOldText) {
  const Reuse reuse = measure([](Simulation& simulation) {
    auto old = simulation.chats(40, kChatTokens);
    for (Simulation::Text& chat : old) {
      for (int turn = 0; turn < 3; ++turn) simulation.take_turn(chat);
    }
    simulation.take_turn(old.front());
    auto chats = simulation.chats(8, kChatTokens);
    simulation.take_turns(chats, 1);
    simulation.take_reuse();
    simulation.take_turns(chats, 2);
  });
  EXPECT_GE(reuse.learned, 0.99);
}

constexpr int kChunks = kChatsThatFit * (kChatTokens / kChunkTokens + 2);

INSTANTIATE_TEST_SUITE_P(, Eviction,
                         ::testing::Values(Case{"ShortOfChunks", {.chunks = kChunks}},
                                           Case{"StatefulShortOfChunks", {.chunks = kChunks, .slots = 64}},
                                           Case{"ShortOfSlots", {.slots = kChatsThatFit}}),
                         [](const auto& each) { return each.param.name; });

}  // namespace
}  // namespace tidepool
