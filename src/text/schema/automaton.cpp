#include "text/schema/automaton.h"

#include <map>
#include <set>
#include <utility>

#include "text/schema/regex_tree.h"

namespace tidepool::schema {
namespace {

constexpr size_t kMostCopies = 256;  // of a repeated item
constexpr size_t kMostNfaNodes = 20'000;
constexpr int64_t kMostAutomatonSteps = 1'000'000;  // some milliseconds, which other requests may have to wait

// Turns ^x{m,n}$ into ^x*$, and returns m and n.
Counts lift_length(RegexTree& tree) {
  using enum RegexTree::Kind;
  std::vector<RegexTree>& items = tree.children;
  if (tree.kind != sequence || items.size() != 3 || items[0].kind != start || items[2].kind != end ||
      items[1].kind != repeat || items[1].children.front().kind != character)
    return {};
  return {std::exchange(items[1].least, 0), std::exchange(items[1].most, SIZE_MAX)};
}

}  // namespace

// Thompson's construction, with the nodes of one pattern after those of another.
class Automaton::Nfa {
 public:
  using Kind = RegexTree::Kind;
  using Nodes = std::vector<int>;

  struct Node {
    Kind kind;  // a choice moves on without a character
    Nodes next;
    int set = 0;  // of a character: its index in `sets`
  };

  // An item that may come more often than `most_copies` may come any number of times.
  explicit Nfa(size_t most_copies) : most_copies_(most_copies) {}

  void add_pattern(const RegexTree& tree, bool& exact) {
    const RegexTree anything{.kind = Kind::character, .codes = {{0, kLastCode}}};
    const int matched = build(anything, static_cast<int>(nodes.size()), exact);
    const int start = add({Kind::choice, {build(tree, matched, exact)}});
    const int skip = build(anything, start, exact);
    nodes[start].next.push_back(skip);
    starts.push_back(start);
    extents_.emplace_back(matched, skip);
  }

  struct Position {
    bool at_start = false;
    bool at_end = false;
  };

  // The nodes that wait for a character or for the end, in order.
  Nodes closure(Nodes waiting, Position position) {
    visited_.resize(nodes.size());
    ++visit_;
    Nodes found;
    for (; !waiting.empty(); ++steps) {
      const int id = waiting.back();
      waiting.pop_back();
      if (std::exchange(visited_[id], visit_) == visit_) continue;
      const Node& node = nodes[id];
      if (node.kind == Kind::character || (node.kind == Kind::end && !position.at_end)) {
        found.push_back(id);
      } else if (node.kind != Kind::start || position.at_start) {
        waiting.insert(waiting.end(), node.next.begin(), node.next.end());
      }
    }
    for (const auto& [matched, last] : extents_) {
      if (visited_[matched] == visit_)
        std::erase_if(found, [from = matched, to = last](int id) { return from < id && id <= to; });
    }
    std::ranges::sort(found);
    return found;
  }

  bool accepts(const Nodes& state, bool at_start) {
    closure(state, {.at_start = at_start, .at_end = true});
    return std::ranges::all_of(extents_, [&](const auto& extent) { return visited_[extent.first] == visit_; });
  }

  bool too_large() const { return nodes.size() > kMostNfaNodes || steps > kMostAutomatonSteps; }

  std::vector<Node> nodes;
  Nodes starts;
  std::map<std::vector<CodeRange>, int> sets;
  int64_t steps = 0;

 private:
  int add(Node node) {
    nodes.push_back(std::move(node));
    return static_cast<int>(nodes.size()) - 1;
  }

  // Returns the node at which `tree` begins. It goes on to `next`.
  int build(const RegexTree& tree, int next, bool& exact) {
    steps += 1 + std::ssize(tree.codes);
    if (too_large()) return next;
    switch (tree.kind) {
      case Kind::sequence:
        for (size_t i = tree.children.size(); i > 0; --i) next = build(tree.children[i - 1], next, exact);
        return next;
      case Kind::choice: {
        Nodes options;
        for (const RegexTree& child : tree.children) options.push_back(build(child, next, exact));
        return add({Kind::choice, options});
      }
      case Kind::repeat:
        return build_repeat(tree, next, exact);
      case Kind::character:
        return add({Kind::character, {next}, sets.try_emplace(tree.codes, sets.size()).first->second});
      default:
        return add({tree.kind, {next}});
    }
  }

  int build_repeat(const RegexTree& tree, int next, bool& exact) {
    const RegexTree& item = tree.children.front();
    int first = next;
    if (tree.most > most_copies_) {
      exact = exact && tree.most == SIZE_MAX && tree.least <= most_copies_;
      first = add({Kind::choice, {next}});
      const int again = build(item, first, exact);
      nodes[first].next.push_back(again);
    } else {
      for (size_t i = tree.least; i < tree.most; ++i) first = add({Kind::choice, {build(item, first, exact), next}});
    }
    for (size_t i = 0; i < std::min(tree.least, most_copies_); ++i) first = build(item, first, exact);
    return first;
  }

  size_t most_copies_;
  std::vector<std::pair<int, int>> extents_;  // of each pattern: the node where it has matched, and its last
  std::vector<int> visited_;
  int visit_ = 0;
};

Automaton::Automaton(std::span<const std::string_view> patterns, int64_t& steps) {
  std::vector<RegexTree> trees;
  for (const std::string_view pattern : patterns)
    length_.narrow(lift_length(trees.emplace_back(parse_regex(pattern, exact_, steps))));
  const auto build = [&](size_t most_copies) {
    Nfa nfa(most_copies);
    for (const RegexTree& tree : trees) nfa.add_pattern(tree, exact_);
    const bool built = !nfa.too_large() && determinize(nfa);
    steps -= nfa.steps;
    return built;
  };
  // Counts are what makes most patterns too large, and without them a pattern still says which characters may come.
  if (!(steps >= 0 && build(kMostCopies)) && !(steps >= 0 && build(1))) {
    exact_ = false;
    trees.clear();
    build(1);
  }
  measure_distances();
}

bool Automaton::determinize(Nfa& nfa) {
  stretch_class_.clear();
  next_.clear();
  to_go_.clear();
  std::set<char32_t> edges = {0, 0xD800, 0xE000};
  for (const auto& [codes, set] : nfa.sets) {
    for (const CodeRange& range : codes) edges.insert({range.first, range.last + 1});
  }
  starts_.assign(edges.begin(), edges.upper_bound(kLastCode));
  nfa.steps += std::ssize(starts_) * std::ssize(nfa.sets);
  if (nfa.too_large()) return false;

  std::vector<std::vector<bool>> in_sets(starts_.size(), std::vector<bool>(nfa.sets.size()));  // [stretch][set]
  for (const auto& [codes, set] : nfa.sets) {
    for (const CodeRange& range : codes) {
      for (size_t at = stretch_of(range.first); at <= stretch_of(range.last); ++at)
        in_sets[at][set] = starts_[at] < 0xD800 || starts_[at] >= 0xE000;  // surrogates are no characters
    }
  }
  std::map<std::vector<bool>, int> classes;
  for (const std::vector<bool>& sets : in_sets)
    stretch_class_.push_back(classes.try_emplace(sets, classes.size()).first->second);
  classes_ = static_cast<int>(classes.size());
  for (char32_t code = 0; code < ascii_.size(); ++code) ascii_[code] = stretch_class_[stretch_of(code)];

  std::vector<Nfa::Nodes> states = {nfa.closure(nfa.starts, {.at_start = true})};
  std::map<Nfa::Nodes, int> known;  // but for the first, which alone is at the start
  for (size_t state = 0; state < states.size(); ++state) {
    to_go_.push_back({nfa.accepts(states[state], state == 0) ? 0 : SIZE_MAX, 0});
    next_.resize(next_.size() + classes_);
    for (const auto& [sets, id] : classes) {
      Nfa::Nodes moved;
      for (const int each : states[state]) {
        const Nfa::Node& node = nfa.nodes[each];
        if (node.kind == Nfa::Kind::character && sets[node.set]) moved.push_back(node.next.front());
      }
      nfa.steps += 4 + std::ssize(states[state]);
      const auto [target, is_new] = known.try_emplace(nfa.closure(std::move(moved), {}), states.size());
      if (is_new) states.push_back(target->first);
      next_[state * classes_ + id] = target->second;
      if (nfa.too_large()) return false;
    }
  }
  return true;
}

void Automaton::measure_distances() {
  const size_t states = to_go_.size();
  std::vector<std::vector<size_t>> before(states);
  for (size_t edge = 0; edge < next_.size(); ++edge) before[next_[edge]].push_back(edge / classes_);

  // The shortest ways, breadth first from the matches.
  std::vector<size_t> live;
  std::vector<int> ways_on(states);
  for (size_t state = 0; state < states; ++state) {
    if (to_go_[state].least == 0) live.push_back(state);
  }
  for (size_t i = 0; i < live.size(); ++i) {
    if (live[i] != 0) farthest_ = to_go_[live[i]].least;
    for (const size_t state : before[live[i]]) {
      ++ways_on[state];
      if (to_go_[state].least != SIZE_MAX) continue;
      to_go_[state].least = to_go_[live[i]].least + 1;
      live.push_back(state);
    }
  }

  // The longest, from the states that cannot go on. Those that this never settles lead to a loop.
  std::vector<size_t> settled;
  std::ranges::copy_if(live, std::back_inserter(settled), [&](size_t state) { return ways_on[state] == 0; });
  endless_ = settled.empty();
  for (size_t i = 0; i < settled.size(); ++i) {
    for (const size_t state : before[settled[i]]) {
      to_go_[state].most = std::max(to_go_[state].most, to_go_[settled[i]].most + 1);
      if (--ways_on[state] == 0) settled.push_back(state);
    }
  }
  for (const size_t state : live) {
    if (ways_on[state] > 0) to_go_[state].most = SIZE_MAX;
  }
}

}  // namespace tidepool::schema
