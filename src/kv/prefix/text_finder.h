#pragma once

#include <cstdint>
#include <span>
#include <unordered_map>
#include <vector>

#include "kv/prefix/prefix_tree.h"

namespace tidepool {

// Where a token of a new text is cached, in the same run of words.
struct KnownToken {
  const PrefixNode* node = nullptr;  // null if it is not
  int offset = 0;
  int run = 0;  // how many tokens just before it come from just before it there too
};

// Finds cached text at any position. Each half of a chunk is an anchor, so it sees runs of 63 tokens or more, in the
// first eight copies of each.
class TextFinder {
 public:
  static constexpr int kAnchorTokens = kChunkTokens / 2;

  void add(const PrefixNode& node, const Digest& root);
  // Chunks that have left the tree.
  void remove(int chunk);

  // One entry for each token. Only text under `root` counts.
  std::vector<KnownToken> find(const Digest& root, std::span<const Token> tokens) const;

 private:
  struct Anchor {
    const PrefixNode* node;
    int chunk;
    int offset;
    Digest root;
  };

  std::unordered_map<uint64_t, std::vector<Anchor>> anchors_;  // by a hash of their tokens; the oldest first
  std::unordered_multimap<int, uint64_t> hashes_;              // by chunk
};

}  // namespace tidepool
