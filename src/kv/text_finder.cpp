#include "kv/text_finder.h"

#include <xxhash.h>

#include <algorithm>

namespace tidepool {
namespace {

constexpr size_t kMaxCopies = 8;  // of one anchor, which bounds the search in repetitive text

uint64_t hash_of(std::span<const Token> tokens) { return XXH3_64bits(tokens.data(), tokens.size_bytes()); }

// The cached tokens that equal those of `text`, starting from this place.
std::vector<KnownToken> follow(const PrefixNode* node, int offset, std::span<const Token> text) {
  std::vector<KnownToken> run;
  while (node != nullptr) {
    for (; offset < std::ssize(node->tokens) && !text.empty() && node->tokens[offset] == text.front(); ++offset) {
      run.push_back({node, offset});
      text = text.subspan(1);
    }
    if (offset < kChunkTokens || node->children.empty()) break;
    node = std::ranges::max(node->children, {},
                            [&](const PrefixNode* child) { return shared_prefix(child->tokens, text); });
    offset = 0;
  }
  return run;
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
    std::vector<KnownToken> best;
    if (const auto found = anchors_.find(hash_of(tokens.subspan(at, kAnchorTokens))); found != anchors_.end()) {
      for (const Anchor& anchor : found->second) {
        if (anchor.root != root) continue;
        std::vector<KnownToken> run = follow(anchor.node, anchor.offset, tokens.subspan(at));
        if (run.size() >= best.size() + kAnchorTokens) best = std::move(run);
      }
    }
    if (best.empty()) {
      ++at;
      continue;
    }
    std::ranges::copy(best, known.begin() + static_cast<ptrdiff_t>(at));
    // The run may begin before its anchor, even within the one before it.
    size_t first = at;
    for (KnownToken earlier = before(best.front()); first > 0; earlier = before(earlier)) {
      if (earlier.node == nullptr || earlier.node->tokens[earlier.offset] != tokens[first - 1]) break;
      if (known[--first].node == nullptr) known[first] = {earlier.node, earlier.offset, -1};
    }
    at += best.size();
    for (size_t i = first; i < at; ++i) {
      if (known[i].run < 0 || i >= at - best.size()) known[i].run = static_cast<int>(i - first);
    }
  }
  return known;
}

}  // namespace tidepool
