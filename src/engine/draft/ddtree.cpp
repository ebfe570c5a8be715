#include "engine/draft/ddtree.h"

#include <queue>

namespace tidepool {

// A path is never likelier than its parent or its earlier sibling, so each need only be queued once one of those is
// taken.
Draft build_tree(Token anchor, std::span<const std::vector<DraftCandidate>> levels, int count) {
  struct Path {
    float logprob;
    float parent_logprob;
    int parent;
    size_t level;
    size_t rank;

    bool operator<(const Path& other) const { return logprob < other.logprob; }
  };
  std::priority_queue<Path> queue;
  const auto offer = [&](float parent_logprob, int parent, size_t level, size_t rank) {
    if (level < levels.size() && rank < levels[level].size())
      queue.push({parent_logprob + levels[level][rank].logprob, parent_logprob, parent, level, rank});
  };
  Draft draft = Draft::chain(anchor, {});
  for (offer(0, 0, 0, 0); draft.candidates() < count && !queue.empty();) {
    const Path best = queue.top();
    queue.pop();
    draft.add(levels[best.level][best.rank].token, best.parent);
    offer(best.parent_logprob, best.parent, best.level, best.rank + 1);
    offer(best.logprob, draft.rows() - 1, best.level + 1, 0);
  }
  return draft;
}

}  // namespace tidepool
