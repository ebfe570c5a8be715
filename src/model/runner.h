#pragma once

#include <memory>
#include <span>
#include <vector>

#include "kv/kv_group.h"
#include "model/stage.h"

namespace tidepool {

// The tokens that one sequence adds in a step.
struct Extension {
  int sequence = 0;
  SpanKind kind = SpanKind::prompt;
  std::span<const Token> tokens;
  std::span<const int> parents;  // of a draft, as for BatchBuilder
  int outputs = 0;               // how many of a prompt's last rows yield logits; all generated rows do
  int pinned_tokens = 0;         // as in Span
  int skipped = 0;               // transplanted tokens before these, which stay as they are
};

// A point to which a sequence can return, for as long as its tokens up to there stay as they are.
struct Snapshot {
  int length = 0;
  std::vector<std::vector<float>> states;  // per stage
};

// A model, loaded over one device or several, and the sequences that it holds.
class Runner {
 public:
  // Layers from the end of the previous placement up to `end`. Each placement needs a Device of its own.
  struct Placement {
    Device* device;
    int end;
  };

  Runner(Model model, std::span<const Placement> placements, const StepLimits& limits, const Progress& progress = {});
  Runner(const Runner&) = delete;  // the stages refer to model_
  Runner& operator=(const Runner&) = delete;

  const Model& model() const { return model_; }
  const StepLimits& limits() const { return limits_; }
  int length(int sequence) const { return lengths_[sequence]; }

  // Enqueues one ragged step, generated extensions first. Prompts and replies lengthen their sequences; drafts do
  // not. `samples` is empty or has an entry for each row that yields logits.
  void forward(std::span<const Extension> extensions, std::span<const SampleRow> samples = {},
               std::span<const LogitEdit> edits = {}, const Tap* tap = nullptr);
  // For a step that was given no samples, so that its logits can be read or masked first.
  void sample(std::span<const SampleRow> samples, std::span<const LogitEdit> edits, std::span<const RowMask> masks);

  // Puts other text's keys and values just past a sequence's end, one for each token. The next step must compute the
  // last of those tokens, and may skip any of the others. Returns how far each deviates, if that is asked.
  std::vector<float> transplant(int sequence, std::span<const Token> tokens, std::span<const MovedToken> moved,
                                bool measure);

  // The last step's results, in the order of its rows. These wait for it.
  std::vector<float> read_logits() { return stages_.back()->read_logits(outputs_); }
  std::vector<float> read_logits(int row) { return stages_.back()->read_logits(1, row); }
  std::vector<Token> read_samples() { return stages_.back()->read_samples(outputs_); }
  void synchronize();

  // A model with recurrent layers can go back only to the start or to a snapshot; others to any {length}.
  bool recurrent() const { return model_.recurrent(); }
  Snapshot snapshot(int sequence);
  void rewind(int sequence, const Snapshot& to);

  // The prefix cache's way of doing so. A sequence takes up chunks that it retains and, in a recurrent model, the state
  // that was saved in a slot.
  KvGroup& kv() { return kv_; }
  void resume(int sequence, std::span<const int32_t> chunks, int length, std::optional<int> slot);
  void save_state(int sequence, int slot);
  // A slot's parts in host memory. This waits for the devices.
  std::vector<std::span<std::byte>> slot_parts(int slot);
  size_t state_bytes() const;

  // As KvCache::set_recall. limits() goes on describing what was planned.
  void set_recall(const Recall& recall);

  PagingStats read_stats();

 private:
  Model model_;
  StepLimits limits_;
  std::vector<std::unique_ptr<Stage>> stages_;
  KvGroup kv_;
  std::vector<int> lengths_;
  int outputs_ = 0;
};

}  // namespace tidepool
