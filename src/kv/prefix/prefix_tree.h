#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "base/digest.h"
#include "base/token.h"
#include "device/page_format.h"
#include "kv/prefix/reuse_history.h"

namespace tidepool {

// How far some keys and values are those that prefilling their tokens gives, and why the rest are not.
struct Exactness {
  int tokens = 0;      // from the start of the text
  bool moved = false;  // the rest stands on moved text; otherwise on a reply decoded under partial attention
};

// Recurrent state after the first `length` tokens of a text.
struct SavedState {
  int length = 0;
  int slot = 0;
  int64_t used_at = 0;
  bool tentative = false;  // it follows a reply, which the client may send back otherwise or not at all
  bool on_disk = false;
};

// A cached chunk, or the root of all that share a model, settings and salt. Only a full chunk has children.
struct PrefixNode {
  PrefixNode* parent = nullptr;
  std::vector<PrefixNode*> children;  // in the order of their tokens
  std::vector<Token> tokens;
  int begin = 0;  // the position of its first token
  int chunk = -1;
  Digest name{};
  Exactness exactness;  // at most end()
  std::vector<SavedState> states;
  bool on_disk = false;

  // What ranks it for eviction. Only the tree changes these.
  int64_t used_at = 0;
  std::optional<int64_t> interval;  // between the last two uses of its text
  int64_t keep_until = 0;           // of abandoned leaves, the lowest goes first
  int64_t due_at = 0;               // of the others, the highest
  bool truncated = false;           // its text has lost its end since it was used

  int end() const { return begin + static_cast<int>(tokens.size()); }
  SavedState* state_at(int length) {
    const auto found = std::ranges::find(states, length, &SavedState::length);
    return found == states.end() ? nullptr : &*found;
  }
};

// A chunk's name is a hash of its parent's and of its tokens.
Digest chunk_name(const Digest& parent, std::span<const Token> tokens);

// Which chunks hold which texts, and which to give up first. It deals in numbers and owns no memory of a device.
//
// Abandoned texts go first, the least recently used before the others. If none is abandoned, more texts are taking
// turns than fit, and the oldest is the very one that comes next. Then the one that is due last goes, so the rest hit.
class PrefixTree {
 public:
  struct Match {
    std::vector<PrefixNode*> path;  // the last may match only in part
    int length = 0;
  };

  // What a change has let go of.
  struct Freed {
    std::vector<int> chunks;
    std::vector<int> slots;
  };

  // The longest cached beginning of `tokens`.
  Match find(const Digest& root, std::span<const Token> tokens, bool exact_only);

  // Cuts a match down to its latest saved state, or to nothing.
  SavedState* cut_to_state(Match& match) const;

  // Enters a text that lies in `chunks`, as far as it is new. Returns the whole path, in which a node may have another
  // chunk with the same contents. `added` gets the chunks that the tree now refers to.
  Match insert(const Digest& root, std::span<const Token> tokens, std::span<const int32_t> chunks, Exactness exactness,
               std::vector<int>& added, Freed& freed);

  // Time is counted in requests.
  void tick() { ++clock_; }
  int64_t now() const { return clock_; }
  // Learns from a new request how long its text has been away.
  void note_arrival(const Digest& root, std::span<const Token> tokens);
  void touch(const Match& match);

  // The leaf that is least worth keeping, of those that pass.
  template <typename Test>
  PrefixNode* worst_leaf(const Test& passes) const {
    const auto first_in = [&](const auto& leaves) -> PrefixNode* {
      const auto found = std::ranges::find_if(leaves, [&](const PrefixNode* leaf) { return passes(*leaf); });
      return found == leaves.end() ? nullptr : *found;
    };
    PrefixNode* oldest = first_in(leaves_by_age_);
    return oldest == nullptr || is_abandoned(oldest->used_at) ? oldest : first_in(leaves_by_due_);
  }
  PrefixNode* worst_leaf() const {
    return worst_leaf([](const PrefixNode& /*leaf*/) { return true; });
  }
  void erase(PrefixNode& leaf, Freed& freed);

  void add_state(PrefixNode& owner, const SavedState& state);
  void erase_state(PrefixNode& owner, int slot);

  struct OwnedState {
    PrefixNode* owner;
    SavedState* state;
  };
  // A state that is about to be added, and needs a slot.
  struct Newcomer {
    const PrefixNode* owner;
    SavedState state;
  };
  // The states that it may replace, the least worth keeping first. A tentative one may not replace any that a text
  // needs for its next turn.
  std::vector<OwnedState> replaceable_states(const Newcomer& newcomer) const;

  PrefixNode* node_of(int chunk);
  const PrefixNode* root(const Digest& name) const;
  int tokens() const { return tokens_; }

 private:
  struct Older {
    bool operator()(const PrefixNode* a, const PrefixNode* b) const;
  };
  struct DueLater {
    bool operator()(const PrefixNode* a, const PrefixNode* b) const;
  };

  PrefixNode& add_child(PrefixNode& parent, std::span<const Token> tokens, int chunk, Exactness exactness);
  void absorb_shorter_siblings(PrefixNode& node, Freed& freed);
  // A node's rank may change only while it is not listed.
  void list_leaf(PrefixNode& node);
  void unlist_leaf(PrefixNode& node);
  bool is_abandoned(int64_t used_at) const { return clock_ - used_at > history_.horizon(); }
  int64_t expected_interval(const PrefixNode& node) const;

  std::map<Digest, PrefixNode> roots_;
  std::unordered_map<int, PrefixNode> nodes_;  // by chunk
  std::set<PrefixNode*, Older> leaves_by_age_;
  std::set<PrefixNode*, DueLater> leaves_by_due_;
  std::unordered_set<PrefixNode*> state_owners_;
  ReuseHistory history_;
  int64_t clock_ = 0;
  int tokens_ = 0;
};

}  // namespace tidepool
