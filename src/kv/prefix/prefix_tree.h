#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "base/digest.h"
#include "base/token.h"
#include "device/page_format.h"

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
  uint64_t used_at = 0;
  bool on_disk = false;
};

// A cached chunk, or the root of all that share a model, settings and salt. Only a full chunk has children.
struct PrefixNode {
  PrefixNode* parent = nullptr;
  std::vector<PrefixNode*> children;
  std::vector<Token> tokens;
  int begin = 0;  // the position of its first token
  int chunk = -1;
  Digest name{};
  Exactness exactness;  // at most end()
  std::vector<SavedState> states;
  uint64_t used_at = 0;
  uint64_t keep_until = 0;  // the lowest goes first
  bool on_disk = false;

  int end() const { return begin + static_cast<int>(tokens.size()); }
};

// A chunk's name is a hash of its parent's and of its tokens.
Digest chunk_name(const Digest& parent, std::span<const Token> tokens);

// Which chunks hold which texts, and which to give up first. It deals in numbers and owns no memory of a device.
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
  static SavedState* cut_to_state(Match& match);

  // Enters a text that lies in `chunks`, as far as it is new. Returns the whole path, in which a node may have another
  // chunk with the same contents. `added` gets the chunks that the tree now refers to.
  Match insert(const Digest& root, std::span<const Token> tokens, std::span<const int32_t> chunks, Exactness exactness,
               std::vector<int>& added, Freed& freed);

  // Time is counted in requests.
  void tick() { ++clock_; }
  uint64_t now() const { return clock_; }
  void touch(const Match& match);

  // The leaf that is least worth keeping, of those that pass.
  template <typename Test>
  PrefixNode* worst_leaf(const Test& passes) const {
    PrefixNode* worst = nullptr;
    for (PrefixNode* leaf : leaves_) {
      if ((worst == nullptr || goes_before(*leaf, *worst)) && passes(*leaf)) worst = leaf;
    }
    return worst;
  }
  PrefixNode* worst_leaf() const {
    return worst_leaf([](const PrefixNode& /*leaf*/) { return true; });
  }
  void erase(PrefixNode& leaf, Freed& freed);

  struct OwnedState {
    PrefixNode* owner;
    SavedState* state;
  };
  // The state that saves the least for its age.
  std::optional<OwnedState> worst_state();

  PrefixNode* node_of(int chunk);
  const PrefixNode* root(const Digest& name) const;
  int tokens() const { return tokens_; }

 private:
  static bool goes_before(const PrefixNode& a, const PrefixNode& b);
  PrefixNode& add_child(PrefixNode& parent, std::span<const Token> tokens, int chunk, Exactness exactness);
  void absorb_shorter_siblings(PrefixNode& node, Freed& freed);

  std::map<Digest, PrefixNode> roots_;
  std::unordered_map<int, PrefixNode> nodes_;  // by chunk
  std::unordered_set<PrefixNode*> leaves_;
  uint64_t clock_ = 0;
  int tokens_ = 0;
};

}  // namespace tidepool
