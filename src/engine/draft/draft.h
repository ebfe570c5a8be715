#pragma once

#include <span>
#include <vector>

#include "engine/job.h"

namespace tidepool {

// A tree of candidates, the likeliest first. Row 0 is the anchor: the reply's newest token, which no step has computed
// yet.
struct Draft {
  std::vector<Token> tokens;
  std::vector<int> parents;

  static Draft chain(Token anchor, std::span<const Token> candidates) {
    Draft draft{{anchor}, {-1}};
    for (const Token candidate : candidates) draft.add(candidate, draft.rows() - 1);
    return draft;
  }

  int rows() const { return static_cast<int>(tokens.size()); }
  int candidates() const { return tokens.empty() ? 0 : rows() - 1; }
  void add(Token token, int parent) {
    tokens.push_back(token);
    parents.push_back(parent);
  }
  int depth(int row) const { return row == 0 ? 0 : 1 + depth(parents[row]); }
  // The row under `parent` that holds this token, or 0.
  int child(int parent, Token token) const {
    for (int row = parent + 1; row < rows(); ++row) {
      if (parents[row] == parent && tokens[row] == token) return row;
    }
    return 0;
  }
};

// A model that predicts how replies go on. Nothing that it says can change one.
class Drafter {
 public:
  virtual ~Drafter() = default;

  // At most `width` candidates, for a job that has computed all but its last token.
  virtual Draft propose(const Job& job, int width) = 0;
  // The rows past the computed tokens for which proposing and verifying need chunks.
  virtual int reach(int width) const { return width + 1; }
};

}  // namespace tidepool
