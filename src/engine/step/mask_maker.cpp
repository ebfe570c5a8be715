#include "engine/step/mask_maker.h"

#include <utility>

#include "base/arithmetic.h"

namespace tidepool {
namespace {

constexpr size_t kMaskTasksPerJob = 2;  // its next token's and its draft's

std::shared_ptr<Constraint> after(std::shared_ptr<Constraint> constraint, Token token) {
  constraint->accept(token);
  return constraint;
}

}  // namespace

MaskMaker::MaskMaker(const Tokenizer& tokenizer, int vocabulary, int sequences, Wakeup wakeup)
    : tokenizer_(tokenizer),
      words_(ceil_div(vocabulary, 32)),
      wakeup_(std::move(wakeup)),
      workers_(kMaskTasksPerJob * sequences) {}

template <typename Advance>
FutureMask MaskMaker::start(Advance advance) {
  const auto task = std::make_shared<std::packaged_task<std::shared_ptr<const Mask>()>>(
      [this, advance = std::move(advance)] { return make(advance()); });
  FutureMask mask = task->get_future();
  workers_.post([this, task] {
    (*task)();
    wakeup_.signal();
  });
  return mask;
}

FutureMask MaskMaker::first(std::shared_ptr<Constraint> constraint) {
  return start([constraint = std::move(constraint)] { return constraint; });
}

FutureMask MaskMaker::next(const Mask& last, Token token) {
  return start([constraint = last.constraint, token] { return after(constraint, token); });
}

FutureMask MaskMaker::next_on_fork(const Mask& last, Token token) {
  return start([constraint = last.constraint, token] { return after(constraint->fork(), token); });
}

// The task keeps the masks of its own, and sees from the weak pointer whether anyone else still wants them.
MaskMaker::DraftMasks MaskMaker::for_draft(const FutureMask& anchor, const Draft& draft) {
  const auto promises = std::make_shared<std::vector<std::promise<std::shared_ptr<const Mask>>>>(draft.candidates());
  std::vector masks = {anchor};
  for (auto& promise : *promises) masks.emplace_back(promise.get_future());
  auto result = std::make_shared<const std::vector<FutureMask>>(masks);
  workers_.post([this, draft, promises, masks = std::move(masks), wanted = std::weak_ptr(result)] {
    masks.front().wait();
    for (int row = 1; row < draft.rows(); ++row) {
      (*promises)[row - 1].set_value(
          wanted.expired() ? nullptr : make_for_candidate(masks[draft.parents[row]], draft.tokens[row]));
    }
  });
  return result;
}

std::shared_ptr<const Mask> MaskMaker::make(std::shared_ptr<Constraint> constraint) const {
  std::vector<uint32_t> allowed(words_);
  if (!constraint->restrict(allowed)) allowed.clear();
  return std::make_shared<Mask>(Mask{.constraint = std::move(constraint), .allowed = std::move(allowed)});
}

// A failure only cuts the draft short. If the reply comes this way, the mask is made again.
std::shared_ptr<const Mask> MaskMaker::make_for_candidate(const FutureMask& parent, Token token) const {
  try {
    const Mask* before = parent.get().get();
    if (before == nullptr || !before->allows(token) || tokenizer_.ends_generation(token)) return nullptr;
    return make(after(before->constraint->fork(), token));
  } catch (const std::exception&) {
    return nullptr;
  }
}

}  // namespace tidepool
