#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "kv/kv_group.h"
#include "model/layer_stack.h"
#include "model/sampler.h"

namespace tidepool {

// A model that drafts for a target. Its keys and values lie in the target's chunks and its state in the same slots,
// so its view of a text is paged, shared, saved and restored with the text.
class DraftModel {
 public:
  struct Setup {
    Device& device;
    Model& model;
    LayerStack& target;  // its first stage
    KvGroup& kv;
    const StepLimits& target_limits;
  };

  // Of the kind that the model is. The weights are yet to be loaded.
  static std::unique_ptr<DraftModel> create(const Setup& setup);
  static void plan(const Backend& backend, const Model& model, const StepLimits& target_limits, Footprint& footprint);
  // Past the dense length a drafter sees the first chunk and the newest tokens, so it needs no index.
  static KvConfig cache_beside(const KvConfig& target);

  virtual ~DraftModel() = default;

  // What the runner tells it: the rows of a step of the target, a draft of that step accepted, tokens dropped.
  virtual void follow(std::span<const Row> /*rows*/, std::span<const Span> /*spans*/) {}
  virtual void accept(std::span<const Row> rows, const AcceptedPath& path) = 0;
  virtual void forget(int /*sequence*/, int /*length*/) {}
  // Computes what it has put off, as it must before others take up the sequence's chunks or state.
  virtual void catch_up(int /*sequence*/) {}
  // Null unless it works within the target's steps.
  virtual LayerObserver* observer() { return nullptr; }

  // The weights come back with the next step.
  void unload();
  void load();

  LayerStack& layers() { return layers_; }

 protected:
  // The most in one of its own steps.
  struct Rows {
    int generated;
    int output;
    std::optional<int> computed;  // unset if prompts pass through its layers too
  };

  // The ops of a step that are not the layers'.
  struct Ends {
    std::function<void(const Step&)> begin;  // fills the residual stream
    const Linear& head;
    std::function<void(const Step&)> choose;  // from the logits, if the step has output rows
  };

  DraftModel(const Setup& setup, const StepLimits& limits);

  static StepLimits limits_beside(const StepLimits& target, const Rows& rows);
  static void plan_layers(const Backend& backend, const Model& model, const StepLimits& limits, Footprint& footprint);

  void run(const StepInput& input, Pass pass, const Ends& ends);

  const Model& model() const { return layers_.ops().model; }
  const Logits& logits() const { return logits_; }

 private:
  KvGroup& kv_;
  LayerStack layers_;
  Logits logits_;
};

// One that drafts token by token.
class ChainDraftModel : public DraftModel {
 public:
  // What may follow `anchor`, which is to be the next token of a sequence of this `length`: a token for each of
  // `samples`. It needs chunks for as many rows.
  virtual std::vector<Token> draft_chain(int sequence, int length, Token anchor,
                                         std::span<const SampleRow> samples) = 0;

 protected:
  using DraftModel::DraftModel;
};

}  // namespace tidepool
