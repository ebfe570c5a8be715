#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/token.h"

namespace tidepool::schema {

// Bit t % 32 of word t / 32 stands for token t.
using TokenSet = std::vector<uint32_t>;

inline void add_token(std::span<uint32_t> set, Token token) { set[token / 32] |= 1U << token % 32; }
inline void remove_token(std::span<uint32_t> set, Token token) { set[token / 32] &= ~(1U << token % 32); }

// Tokens by their bytes, so that all that begin alike are tried, or passed over, at once.
class TokenTrie {
 public:
  using Entry = std::pair<std::string_view, Token>;

  TokenTrie() = default;
  explicit TokenTrie(std::vector<Entry> entries);

  // Depth first. `step(depth, byte)` says whether the first `depth` bytes of the path may go on so, and
  // `found(depth, token)` gets each token whose `depth` bytes all may.
  template <typename Step, typename Found>
  void walk(const Step& step, const Found& found) const {
    for (size_t at = 0; at + 1 < nodes_.size();) {
      const Node& node = nodes_[at];
      if (!step(node.depth, node.byte)) {
        at = node.after;
        continue;
      }
      for (uint32_t i = node.first_token, end = nodes_[++at].first_token; i < end; ++i)
        found(node.depth + 1, tokens_[i]);
    }
  }

 private:
  struct Node {
    uint32_t after;  // the first node that is not below it
    uint32_t first_token;
    uint32_t depth : 24;
    uint32_t byte : 8;
  };

  std::vector<Node> nodes_;  // in preorder, and one more to end the last one's tokens
  std::vector<Token> tokens_;
};

// A model's tokens, sorted for making masks. Any thread may use it.
class Vocabulary {
 public:
  static constexpr size_t kShort = 16;  // characters

  // Within a string most tokens are plain: they are UTF-8, perhaps cut short, and hold nothing that could end it.
  struct Slices {
    TokenSet plain;
    std::vector<std::vector<Token>> plain_by_length;  // in characters
    TokenTrie rest;
    TokenTrie tails;      // the short ones of the rest, from where they stop being plain
    TokenTrie long_rest;  // the others
  };

  // A token whose piece is empty is never allowed, unless it is one of the `stops`, which end a reply.
  Vocabulary(std::vector<std::string> pieces, std::vector<Token> stops);

  std::string_view piece(Token token) const { return pieces_[token]; }
  const std::vector<Token>& stops() const { return stops_; }
  const TokenTrie& all() const { return all_; }
  size_t longest() const { return longest_; }
  // For strings in which any of `bytes`, or a `marker` that is not empty, is not plain.
  const Slices& slices(std::string_view bytes, std::string_view marker) const;

 private:
  Slices slice(std::string_view bytes, std::string_view marker) const;

  std::vector<std::string> pieces_;
  std::vector<Token> stops_;
  TokenTrie all_;
  size_t longest_ = 0;  // in bytes
  mutable std::mutex mutex_;
  mutable std::map<std::pair<std::string, std::string>, Slices> slices_;
};

}  // namespace tidepool::schema
