#pragma once

#include <span>
#include <vector>

#include "kv/kv_group.h"
#include "model/stage.h"

namespace tidepool {

// A drafter's model beside its target. Its keys and values lie in the target's chunks and its state in the same slots,
// so its view of a text is paged, shared, saved and restored with the text.
class DraftRunner {
 public:
  DraftRunner(Device& device, Model& model, Stage& target, KvGroup& kv, const StepLimits& target_limits,
              const Progress& progress);

  static StepLimits limits_for(const Model& model, const StepLimits& target);

  const Model& model() const { return model_; }
  Stage& stage() { return stage_; }

  // Both guess what follows `anchor`, which is to be the next token of a sequence of this `length`. They need chunks
  // for as many rows as they run. A block drafter gives kTopTokens guesses for each further row of its block; others
  // give a token for each of `samples`.
  std::vector<DraftCandidate> guess_block(int sequence, int length, Token anchor);
  std::vector<Token> guess_chain(int sequence, int length, Token anchor, std::span<const SampleRow> samples);

  // What the runner tells it: a step of the target, a draft of that step accepted, tokens dropped.
  void follow(std::span<const Row> rows, std::span<const Span> spans);
  void accept(std::span<const Row> rows, const AcceptedPath& path);
  void forget(int sequence, int length);

  // An ordinary model reads generated tokens only when it drafts or a chunk fills, which keeps an idle one cheap. This
  // has it read them now, as it must before others take up the sequence's chunks or state.
  void catch_up(int sequence);

  // The weights come back with the next step.
  void unload();
  void load();

 private:
  struct Unread {
    int start = 0;
    std::vector<Token> tokens;
  };

  Token known(Token token) const { return std::min(token, model_.vocabulary - 1); }
  void note(int sequence, const Row& row);
  void run(const StepInput& input);

  Model& model_;
  KvGroup& kv_;
  StepLimits limits_;
  Stage stage_;
  std::vector<Unread> unread_;  // per sequence
  bool loaded_ = true;
};

}  // namespace tidepool
