#include "kv/prefix/text_finder.h"

#include <xxhash.h>

#include <algorithm>

namespace tidepool {
namespace {

constexpr size_t kMaxCopies = 8;  // of one anchor, which bounds the search in repetitive text

uint64_t hash_of(std::span<const Token> tokens) { return XXH3_64bits(tokens.data(), tokens.size_bytes()); }

// Counts the cached tokens that equal those of `text`, starting from this place, and writes them to any `run`.
size_t follow(const PrefixNode* node, int offset, std::span<const Token> text, KnownToken* run = nullptr) {
  for (size_t length = 0;; offset = 0) {
    const int equal = shared_prefix(std::span(node->tokens).subspan(offset), text.subspan(length));
    for (int i = 0; run != nullptr && i < equal; ++i) run[length + i] = {node, offset + i};
    length += equal;
    if (offset + equal < kChunkTokens || node->children.empty()) return length;
    node = std::ranges::max(node->children, {}, [&](const PrefixNode* child) {
      return shared_prefix(child->tokens, text.subspan(length));
    });
  }
}

KnownToken before(KnownToken token) {
  if (token.offset > 0) return {token.node, token.offset - 1};
  return token.node->begin > 0 ? KnownToken{token.node->parent, kChunkTokens - 1} : KnownToken{};
}

}  // namespace

void TextFinder::add(const PrefixNode& node, const Digest& root) {
  for (int offset = 0; offset + kAnchorTokens <= std::ssize(node.tokens); offset += kAnchorTokens) {
    const uint64_t hash = hash_of(std::span(node.tokens).subspan(offset, kAnchorTokens));
    std::vector<Anchor>& copies = anchors_[hash];
    if (std::ranges::count(copies, root, &Anchor::root) >= static_cast<ptrdiff_t>(kMaxCopies)) continue;
    copies.push_back({&node, node.chunk, offset, root});
    hashes_.emplace(node.chunk, hash);
  }
}

void TextFinder::remove(int chunk) {
  while (const auto entry = hashes_.extract(chunk)) {
    std::vector<Anchor>& copies = anchors_[entry.mapped()];
    std::erase_if(copies, [chunk](const Anchor& anchor) { return anchor.chunk == chunk; });
    if (copies.empty()) anchors_.erase(entry.mapped());
  }
}

std::vector<KnownToken> TextFinder::find(const Digest& root, std::span<const Token> tokens) const {
  std::vector<KnownToken> known(tokens.size());
  for (size_t at = 0; at + kAnchorTokens <= tokens.size();) {
    // Every move rounds keys once more, so the oldest copy wins unless a newer one is markedly longer.
    const Anchor* best = nullptr;
    size_t best_length = 0;
    if (const auto found = anchors_.find(hash_of(tokens.subspan(at, kAnchorTokens))); found != anchors_.end()) {
      for (const Anchor& anchor : found->second) {
        if (anchor.root != root) continue;
        const size_t length = follow(anchor.node, anchor.offset, tokens.subspan(at));
        if (length < best_length + kAnchorTokens) continue;
        best = &anchor;
        best_length = length;
      }
    }
    if (best == nullptr) {
      ++at;
      continue;
    }
    follow(best->node, best->offset, tokens.subspan(at), &known[at]);
    // The run may begin before its anchor, even within the one before it.
    size_t first = at;
    for (KnownToken earlier = before(known[at]); first > 0; earlier = before(earlier)) {
      if (earlier.node == nullptr || earlier.node->tokens[earlier.offset] != tokens[first - 1]) break;
      if (known[--first].node == nullptr) known[first] = {earlier.node, earlier.offset, -1};
    }
    at += best_length;
    for (size_t i = first; i < at; ++i) {
      if (known[i].run < 0 || i >= at - best_length) known[i].run = static_cast<int>(i - first);
    }
  }
  return known;
}

}  // namespace tidepool
