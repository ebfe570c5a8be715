#pragma once

#include <memory>
#include <vector>

#include "base/wakeup.h"
#include "base/workers.h"
#include "engine/draft/draft.h"
#include "engine/step/mask.h"
#include "text/tokenizer.h"

namespace tidepool {

// Runs the requests' constraints on other threads. No call waits.
class MaskMaker {
 public:
  // `wakeup` is signalled after each mask of a reply's next token.
  MaskMaker(const Tokenizer& tokenizer, int vocabulary, int sequences, Wakeup wakeup);

  FutureMask first(std::shared_ptr<Constraint> constraint);
  // These two give the mask that follows a token. The first changes the constraint of `last`. The second leaves it as
  // it is, which is needed once for_draft() may be reading it.
  FutureMask next(const Mask& last, Token token);
  FutureMask next_on_fork(const Mask& last, Token token);

  // One for each of the draft's rows, the anchor's first. Work on them ends when the result is dropped.
  using DraftMasks = std::shared_ptr<const std::vector<FutureMask>>;
  DraftMasks for_draft(const FutureMask& anchor, const Draft& draft);

 private:
  template <typename Advance>
  FutureMask start(Advance advance);
  std::shared_ptr<const Mask> make(std::shared_ptr<Constraint> constraint) const;
  std::shared_ptr<const Mask> make_for_candidate(const FutureMask& parent, Token token) const;

  const Tokenizer& tokenizer_;
  size_t words_;
  Wakeup wakeup_;
  Workers workers_;  // last, since its tasks use the others
};

}  // namespace tidepool
