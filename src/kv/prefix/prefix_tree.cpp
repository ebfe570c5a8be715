#include "kv/prefix/prefix_tree.h"

#include <algorithm>
#include <bit>
#include <tuple>
#include <utility>

#include "base/assert.h"

namespace tidepool {
namespace {

// A text outlasts so many more requests for each doubling of its length, so that side requests go before a long chat.
constexpr uint64_t kRequestsPerDoubling = 4;

// Whether the node can stand for these tokens, which are as exact as that.
bool covers(const PrefixNode& node, std::span<const Token> tokens, Exactness exactness) {
  const int end = node.begin + static_cast<int>(tokens.size());
  return shared_prefix(node.tokens, tokens) == std::ssize(tokens) &&
         std::min(node.exactness.tokens, end) == std::min(exactness.tokens, end);
}

// The latest state before this one in the same text.
const SavedState* state_before(const PrefixNode& owner, int length) {
  for (const PrefixNode* node = &owner; node != nullptr; node = node->parent) {
    const SavedState* latest = nullptr;
    for (const SavedState& state : node->states) {
      if (state.length < length && (latest == nullptr || state.length > latest->length)) latest = &state;
    }
    if (latest != nullptr) return latest;
  }
  return nullptr;
}

}  // namespace

Digest chunk_name(const Digest& parent, std::span<const Token> tokens) {
  return sha256({std::as_bytes(std::span(parent)), std::as_bytes(tokens)});
}

PrefixTree::Match PrefixTree::find(const Digest& root_name, std::span<const Token> tokens, bool exact_only) {
  Match match;
  for (const PrefixNode* node = root(root_name); node != nullptr;) {
    PrefixNode* best = nullptr;
    std::pair<int, int> best_fit;  // tokens, and how far they are exact
    for (PrefixNode* child : node->children) {
      int common = shared_prefix(child->tokens, tokens.subspan(match.length));
      if (exact_only) common = std::min(common, child->exactness.tokens - child->begin);
      const std::pair fit(common, child->exactness.tokens);
      if (common > 0 && fit > best_fit) std::tie(best, best_fit) = std::pair(child, fit);
    }
    if (best == nullptr) break;
    match.path.push_back(best);
    match.length += best_fit.first;
    node = best_fit.first == kChunkTokens ? best : nullptr;
  }
  return match;
}

// A state within a chunk is kept by just one of the siblings that begin alike up to there.
SavedState* PrefixTree::cut_to_state(Match& match) {
  for (; !match.path.empty(); match.path.pop_back()) {
    const PrefixNode& own = *match.path.back();
    SavedState* latest = nullptr;
    for (PrefixNode* sibling : own.parent->children) {
      for (SavedState& state : sibling->states) {
        if (state.length > std::min(match.length, own.end()) || (latest != nullptr && state.length <= latest->length))
          continue;
        if (!covers(*sibling, std::span(own.tokens).first(state.length - own.begin), own.exactness)) continue;
        latest = &state;
        match.path.back() = sibling;
      }
    }
    if (latest == nullptr) continue;
    match.length = latest->length;
    return latest;
  }
  match.length = 0;
  return nullptr;
}

PrefixTree::Match PrefixTree::insert(const Digest& root_name, std::span<const Token> tokens,
                                     std::span<const int32_t> chunks, Exactness exactness, std::vector<int>& added,
                                     Freed& freed) {
  Match match;
  if (tokens.empty()) return match;
  PrefixNode* parent = &roots_.try_emplace(root_name, PrefixNode{.name = root_name}).first->second;
  for (size_t begin = 0; begin < tokens.size(); begin += kChunkTokens) {
    const std::span<const Token> own = tokens.subspan(begin, std::min<size_t>(kChunkTokens, tokens.size() - begin));
    const auto known =
        std::ranges::find_if(parent->children, [&](const PrefixNode* child) { return covers(*child, own, exactness); });
    if (known != parent->children.end()) {
      parent = *known;
    } else {
      // A chunk that another text has brought in already cannot also stand here.
      const int chunk = chunks[begin / kChunkTokens];
      if (nodes_.contains(chunk)) break;
      parent = &add_child(*parent, own, chunk, exactness);
      added.push_back(chunk);
      absorb_shorter_siblings(*parent, freed);
    }
    match.path.push_back(parent);
    match.length += static_cast<int>(own.size());
  }
  return match;
}

PrefixNode& PrefixTree::add_child(PrefixNode& parent, std::span<const Token> tokens, int chunk, Exactness exactness) {
  PrefixNode& node = nodes_[chunk] = {.parent = &parent,
                                      .tokens = {tokens.begin(), tokens.end()},
                                      .begin = parent.end(),
                                      .chunk = chunk,
                                      .name = chunk_name(parent.name, tokens)};
  node.exactness = {std::min(exactness.tokens, node.end()), exactness.moved};
  parent.children.push_back(&node);
  leaves_.erase(&parent);
  leaves_.insert(&node);
  tokens_ += static_cast<int>(tokens.size());
  return node;
}

void PrefixTree::absorb_shorter_siblings(PrefixNode& node, Freed& freed) {
  for (PrefixNode* sibling : std::vector(node.parent->children)) {
    if (sibling->end() >= node.end() || !covers(node, sibling->tokens, sibling->exactness)) continue;
    node.states.insert(node.states.end(), sibling->states.begin(), sibling->states.end());
    sibling->states.clear();
    erase(*sibling, freed);
  }
}

void PrefixTree::touch(const Match& match) {
  const uint64_t keep_until = clock_ + kRequestsPerDoubling * std::bit_width(match.path.size());
  for (PrefixNode* node : match.path) {
    node->used_at = clock_;
    node->keep_until = std::max(node->keep_until, keep_until);
  }
}

bool PrefixTree::goes_before(const PrefixNode& a, const PrefixNode& b) {
  return std::tie(a.keep_until, a.used_at, a.chunk) < std::tie(b.keep_until, b.used_at, b.chunk);
}

void PrefixTree::erase(PrefixNode& leaf, Freed& freed) {
  TIDEPOOL_ASSERT(leaf.children.empty());
  PrefixNode& parent = *leaf.parent;
  for (const SavedState& state : leaf.states) freed.slots.push_back(state.slot);
  freed.chunks.push_back(leaf.chunk);
  tokens_ -= static_cast<int>(leaf.tokens.size());
  std::erase(parent.children, &leaf);
  leaves_.erase(&leaf);
  nodes_.erase(freed.chunks.back());
  if (!parent.children.empty()) return;
  if (parent.parent != nullptr) {
    leaves_.insert(&parent);
  } else {
    roots_.erase(Digest(parent.name));
  }
}

// A state spares the tokens since the one before it. The last of a text is where its next turn will resume, so it is
// credited with all of them.
std::optional<PrefixTree::OwnedState> PrefixTree::worst_state() {
  struct Candidate {
    PrefixNode* node;
    SavedState* state;
    const SavedState* before;
  };
  std::vector<Candidate> candidates;
  std::unordered_set<const SavedState*> followed;
  for (auto& [chunk, node] : nodes_) {
    for (SavedState& state : node.states) {
      candidates.push_back({&node, &state, state_before(node, state.length)});
      followed.insert(candidates.back().before);
    }
  }
  if (candidates.empty()) return {};
  const Candidate worst = std::ranges::min(candidates, {}, [&](const Candidate& each) {
    const int since = each.before != nullptr && followed.contains(each.state) ? each.before->length : 0;
    const auto age = static_cast<double>(clock_ - each.state->used_at + 1);
    return std::pair((each.state->length - since) / age, each.state->slot);
  });
  return OwnedState{worst.node, worst.state};
}

PrefixNode* PrefixTree::node_of(int chunk) {
  const auto found = nodes_.find(chunk);
  return found == nodes_.end() ? nullptr : &found->second;
}

const PrefixNode* PrefixTree::root(const Digest& name) const {
  const auto found = roots_.find(name);
  return found == roots_.end() ? nullptr : &found->second;
}

}  // namespace tidepool
