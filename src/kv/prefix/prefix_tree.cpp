#include "kv/prefix/prefix_tree.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <tuple>
#include <utility>

#include "base/assert.h"

namespace tidepool {
namespace {

// A text outlasts so many more requests for each doubling of its length, so that side requests go before a long chat.
constexpr int64_t kRequestsPerDoubling = 4;
// One conversation leaves up to so many children at a node: a reply as it was generated, and as it was sent back.
constexpr size_t kChildrenOfOneText = 2;
// The chances that a text resumes from a tentative state, and from one that it has left behind, as after an edit.
constexpr double kTentativeChance = 1.0 / 4;
constexpr double kSupersededChance = 1.0 / 8;

bool is_shared(const PrefixNode& node) { return node.children.size() > kChildrenOfOneText; }

// The first child whose tokens do not sort before these. All that begin with them follow it.
auto child_position(const PrefixNode& parent, std::span<const Token> tokens) {
  return std::ranges::partition_point(parent.children, [&](const PrefixNode* child) {
    return std::ranges::lexicographical_compare(child->tokens, tokens);
  });
}

// Whether the node can stand for these tokens, which are as exact as that.
bool covers(const PrefixNode& node, std::span<const Token> tokens, Exactness exactness) {
  const int end = node.begin + static_cast<int>(tokens.size());
  return shared_prefix(node.tokens, tokens) == std::ssize(tokens) &&
         std::min(node.exactness.tokens, end) == std::min(exactness.tokens, end);
}

PrefixNode* covering_child(const PrefixNode& parent, std::span<const Token> tokens, Exactness exactness) {
  for (auto child = child_position(parent, tokens); child != parent.children.end(); ++child) {
    if (covers(**child, tokens, exactness)) return *child;
    if (shared_prefix((*child)->tokens, tokens) < std::ssize(tokens)) break;
  }
  return nullptr;
}

struct Fit {
  PrefixNode* child = nullptr;
  int tokens = 0;
  int exact_tokens = 0;  // of those
};

// Children share ever fewer tokens with the text, the further they lie from where it would sort.
Fit best_child(const PrefixNode& parent, std::span<const Token> tokens, bool exact_only) {
  Fit best;
  const auto search = [&](auto child, auto end) {
    for (; child != end; ++child) {
      const int common = shared_prefix((*child)->tokens, tokens);
      if (common < best.tokens || common == best.exact_tokens) return;
      const int exact = std::clamp((*child)->exactness.tokens - (*child)->begin, 0, common);
      const Fit fit{.child = *child, .tokens = exact_only ? exact : common, .exact_tokens = exact};
      if (std::tie(fit.tokens, fit.exact_tokens) > std::tie(best.tokens, best.exact_tokens)) best = fit;
    }
  };
  const auto position = child_position(parent, tokens);
  search(position, parent.children.end());
  search(std::make_reverse_iterator(position), parent.children.rend());
  return best;
}

// Whether a text that runs through `node` passes a state of one of its siblings, or of itself.
bool passes_through(const PrefixNode& node, const PrefixNode& owner, const SavedState& state) {
  return owner.parent == node.parent && state.length <= node.end() &&
         covers(owner, std::span(node.tokens).first(state.length - node.begin), node.exactness);
}

// The latest state of a text before `length` that is not tentative.
const SavedState* firm_state_before(const PrefixNode& last, int length,
                                    const std::unordered_multimap<const PrefixNode*, PrefixNode*>& owners_by_parent) {
  for (const PrefixNode* node = &last; node->parent != nullptr; node = node->parent) {
    const SavedState* latest = nullptr;
    for (auto [owner, end] = owners_by_parent.equal_range(node->parent); owner != end; ++owner) {
      for (const SavedState& state : owner->second->states) {
        if (state.tentative || state.length >= length || !passes_through(*node, *owner->second, state)) continue;
        if (latest == nullptr || state.length > latest->length) latest = &state;
      }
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
    const Fit fit = best_child(*node, tokens.subspan(match.length), exact_only);
    if (fit.child == nullptr) break;
    match.path.push_back(fit.child);
    match.length += fit.tokens;
    node = fit.tokens == kChunkTokens ? fit.child : nullptr;
  }
  return match;
}

// A state within a chunk is kept by just one of the siblings that begin alike up to there.
SavedState* PrefixTree::cut_to_state(Match& match) const {
  OwnedState latest{};
  for (PrefixNode* owner : state_owners_) {
    if (owner->begin >= match.length) continue;
    const PrefixNode& own = *match.path[owner->begin / kChunkTokens];
    for (SavedState& state : owner->states) {
      if (state.length > match.length || !passes_through(own, *owner, state)) continue;
      if (latest.state == nullptr || state.length > latest.state->length) latest = {owner, &state};
    }
  }
  if (latest.state == nullptr) {
    match = {};
    return nullptr;
  }
  match.path.resize(latest.owner->begin / kChunkTokens + 1);
  match.path.back() = latest.owner;
  match.length = latest.state->length;
  return latest.state;
}

PrefixTree::Match PrefixTree::insert(const Digest& root_name, std::span<const Token> tokens,
                                     std::span<const int32_t> chunks, Exactness exactness, std::vector<int>& added,
                                     Freed& freed) {
  Match match;
  if (tokens.empty()) return match;
  PrefixNode* parent = &roots_.try_emplace(root_name, PrefixNode{.name = root_name}).first->second;
  for (size_t begin = 0; begin < tokens.size(); begin += kChunkTokens) {
    const std::span<const Token> own = tokens.subspan(begin, std::min<size_t>(kChunkTokens, tokens.size() - begin));
    if (PrefixNode* known = covering_child(*parent, own, exactness)) {
      parent = known;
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
  if (const ReuseHistory::Ghost* ghost = history_.find_ghost(node.name)) node.interval = ghost->interval;
  if (!node.interval && !is_shared(parent)) node.interval = parent.interval;
  unlist_leaf(parent);
  parent.children.insert(child_position(parent, tokens), &node);
  list_leaf(node);
  tokens_ += static_cast<int>(tokens.size());
  return node;
}

void PrefixTree::absorb_shorter_siblings(PrefixNode& node, Freed& freed) {
  const std::vector<PrefixNode*>& siblings = node.parent->children;
  for (size_t length = 1; length < node.tokens.size() && siblings.size() > 1; ++length) {
    const auto beginning = std::span(node.tokens).first(length);
    const auto first = child_position(*node.parent, beginning);
    const auto last = std::find_if(first, siblings.end(), [&](const PrefixNode* sibling) {
      return !std::ranges::equal(sibling->tokens, beginning);
    });
    for (PrefixNode* sibling : std::vector(first, last)) {
      if (!covers(node, beginning, sibling->exactness)) continue;
      for (const SavedState& state : std::exchange(sibling->states, {})) add_state(node, state);
      erase(*sibling, freed);
    }
  }
}

// The text's last use is that of the deepest chunk which is known of it, in the tree or as a ghost.
void PrefixTree::note_arrival(const Digest& root_name, std::span<const Token> tokens) {
  Match match = find(root_name, tokens, /*exact_only=*/false);
  const int full_chunks = match.length / kChunkTokens;
  if (const auto rest = tokens.subspan(static_cast<size_t>(full_chunks) * kChunkTokens); rest.size() >= kChunkTokens) {
    const Digest& parent = full_chunks > 0 ? match.path[full_chunks - 1]->name : root_name;
    if (ReuseHistory::Ghost* ghost = history_.find_ghost(chunk_name(parent, rest.first(kChunkTokens)))) {
      ghost->interval = clock_ - ghost->used_at;
      return history_.note_return(*ghost->interval);
    }
  }
  // Unrelated texts often begin with the same few tokens.
  if (!match.path.empty() && 2 * match.length <= match.path.back()->begin + match.path.back()->end())
    match.path.pop_back();
  if (match.path.empty() || is_shared(*match.path.back())) return;
  const int64_t used_at = match.path.back()->used_at;
  for (PrefixNode* node : match.path) {
    if (node->used_at == used_at) node->interval = clock_ - used_at;
  }
  history_.note_return(clock_ - used_at);
}

int64_t PrefixTree::expected_interval(const PrefixNode& node) const {
  return std::min(node.interval.value_or(history_.horizon()), history_.horizon());
}

void PrefixTree::touch(const Match& match) {
  if (match.path.empty()) return;
  const int64_t bonus = kRequestsPerDoubling * static_cast<int64_t>(std::bit_width(match.path.size()));
  unlist_leaf(*match.path.back());
  for (PrefixNode* node : match.path) {
    node->used_at = clock_;
    node->keep_until = std::max(node->keep_until, clock_ + bonus);
    node->due_at = clock_ + expected_interval(*node) - bonus;
    node->truncated = false;
  }
  list_leaf(*match.path.back());
}

bool PrefixTree::Older::operator()(const PrefixNode* a, const PrefixNode* b) const {
  return std::tie(a->keep_until, a->used_at, a->chunk) < std::tie(b->keep_until, b->used_at, b->chunk);
}

// One text goes whole before another is begun, since a stateful model can hardly use a text without its end.
bool PrefixTree::DueLater::operator()(const PrefixNode* a, const PrefixNode* b) const {
  return std::tie(a->truncated, a->due_at, a->chunk) > std::tie(b->truncated, b->due_at, b->chunk);
}

void PrefixTree::list_leaf(PrefixNode& node) {
  if (!node.children.empty()) return;
  leaves_by_age_.insert(&node);
  leaves_by_due_.insert(&node);
}

void PrefixTree::unlist_leaf(PrefixNode& node) {
  leaves_by_age_.erase(&node);
  leaves_by_due_.erase(&node);
}

void PrefixTree::erase(PrefixNode& leaf, Freed& freed) {
  TIDEPOOL_ASSERT(leaf.children.empty());
  PrefixNode& parent = *leaf.parent;
  const bool same_text = parent.parent != nullptr && parent.used_at == leaf.used_at;
  if (!same_text && leaf.tokens.size() == kChunkTokens) history_.add_ghost(leaf.name, leaf.used_at);
  for (const SavedState& state : leaf.states) freed.slots.push_back(state.slot);
  freed.chunks.push_back(leaf.chunk);
  tokens_ -= static_cast<int>(leaf.tokens.size());
  std::erase(parent.children, &leaf);
  unlist_leaf(leaf);
  state_owners_.erase(&leaf);
  nodes_.erase(freed.chunks.back());
  if (!parent.children.empty()) return;
  if (parent.parent != nullptr) {
    parent.truncated = same_text;
    list_leaf(parent);
  } else {
    roots_.erase(Digest(parent.name));
  }
}

void PrefixTree::add_state(PrefixNode& owner, const SavedState& state) {
  state_owners_.insert(&owner);
  owner.states.push_back(state);
}

void PrefixTree::erase_state(PrefixNode& owner, int slot) {
  std::erase_if(owner.states, [slot](const SavedState& state) { return state.slot == slot; });
  if (owner.states.empty()) state_owners_.erase(&owner);
}

// A state is worth the tokens that it spares, times the chance that it is resumed from, over the wait until then. The
// last of a text, and one at which texts part, will be resumed from. Their earlier states may go at any time, so they
// are credited with all tokens since the last such parting.
std::vector<PrefixTree::OwnedState> PrefixTree::replaceable_states(const Newcomer& newcomer) const {
  struct Candidate {
    OwnedState owned;
    const SavedState* before = nullptr;
    bool needed_next = false;
    double worth = 0;
  };
  std::unordered_multimap<const PrefixNode*, PrefixNode*> owners_by_parent;
  for (PrefixNode* owner : state_owners_) owners_by_parent.emplace(owner->parent, owner);
  std::unordered_map<const SavedState*, int> followers;  // that are not tentative
  const auto follow = [&](const PrefixNode& owner, const SavedState& state) {
    const SavedState* before = firm_state_before(owner, state.length, owners_by_parent);
    if (before != nullptr && !state.tentative) ++followers[before];
    return before;
  };
  follow(*newcomer.owner, newcomer.state);
  std::vector<Candidate> candidates;
  for (PrefixNode* owner : state_owners_) {
    for (SavedState& state : owner->states)
      candidates.push_back({.owned = {owner, &state}, .before = follow(*owner, state)});
  }

  // A state that was left behind waits at least until all texts have had their turn.
  const int64_t round = std::max<int64_t>(history_.horizon(), std::ssize(candidates));
  for (auto& [owned, before, needed_next, worth] : candidates) {
    const SavedState& state = *owned.state;
    const int64_t age = clock_ - state.used_at;
    const bool abandoned = is_abandoned(state.used_at);
    const bool is_parting = followers[&state] > 1;
    const auto wait =
        static_cast<double>(1 + (abandoned || is_parting ? age : std::abs(expected_interval(*owned.owner) - age)));
    const int since_before = state.length - (before != nullptr ? before->length : 0);
    const bool tentative = state.tentative && before != nullptr;
    if (followers[&state] == 1 || (tentative && followers[before] == 1)) {
      worth = since_before * kSupersededChance / static_cast<double>(age + round);
    } else if (tentative) {
      worth = since_before * kTentativeChance / wait;
    } else {
      worth = (followers[before] > 1 ? since_before : state.length) / wait;
      needed_next = !abandoned;
    }
  }
  if (newcomer.state.tentative) std::erase_if(candidates, [](const Candidate& each) { return each.needed_next; });
  std::ranges::sort(candidates, {},
                    [](const Candidate& each) { return std::pair(each.worth, each.owned.state->slot); });
  std::vector<OwnedState> ranked;
  for (const Candidate& each : candidates) ranked.push_back(each.owned);
  return ranked;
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
