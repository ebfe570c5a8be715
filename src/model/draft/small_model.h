#pragma once

#include "model/draft/draft_model.h"

namespace tidepool {

// An ordinary model with the target's vocabulary. It computes generated tokens only when it drafts or a chunk fills,
// which keeps an idle one cheap.
class SmallDraftModel final : public ChainDraftModel {
 public:
  explicit SmallDraftModel(const Setup& setup);

  static void plan(const Backend& backend, const Model& model, const StepLimits& target_limits, Footprint& footprint);

  std::vector<Token> draft_chain(int sequence, int length, Token anchor, std::span<const SampleRow> samples) override;

  void follow(std::span<const Row> rows, std::span<const Span> spans) override;
  void accept(std::span<const Row> rows, const AcceptedPath& path) override;
  void forget(int sequence, int length) override;
  void catch_up(int sequence) override;

 private:
  // The target's tokens that it has yet to compute.
  struct Backlog {
    int start = 0;
    std::vector<Token> tokens;
  };

  static StepLimits limits_for(const StepLimits& target);

  // The target's vocabulary may be padded further.
  Token known(Token token) const { return std::min(token, model().vocabulary - 1); }
  void put_off(int sequence, const Row& row);
  void forward(const StepInput& input);

  Sampler sampler_;
  std::vector<Backlog> backlogs_;  // per sequence
};

}  // namespace tidepool
