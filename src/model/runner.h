#pragma once

#include <memory>
#include <span>
#include <vector>

#include "device/backend.h"
#include "kv/kv_group.h"
#include "model/draft/draft_model.h"
#include "model/stage.h"

namespace tidepool {

// The tokens that one sequence adds in a step.
struct SequenceInput {
  int sequence = 0;
  SpanKind kind = SpanKind::prompt;
  std::span<const Token> tokens;
  std::span<const int> parents;  // of a draft: indices into `tokens`, or -1; without them it is a chain
  int outputs = 0;               // how many of a prompt's last rows yield logits; all generated rows do
  int pinned_tokens = 0;         // at the start of the sequence; every row attends to them
  int skipped = 0;               // relocated tokens before these, which stay as they are
  bool sparse = false;           // a prompt that attends only to the chunks chosen for it
};

// A point to which a sequence can return, for as long as its tokens up to there stay as they are.
struct Snapshot {
  int length = 0;
  std::vector<std::vector<std::byte>> states;  // per stage
};

// Whether a step draws its tokens itself, or leaves that to Sampler::draw, so that logits can be read or masked first.
enum class DrawTime : uint8_t { within_step, after_step };

// A model, loaded over one device or several, and the sequences that it holds.
class Runner {
 public:
  // Layers from the end of the previous placement up to `end`. Each placement needs a Device of its own. A drafter
  // runs on the first, or on a last one that has no layers. If it has feature taps, there is only one.
  struct Placement {
    Device* device;
    int end;
  };

  // `threads` of the host help to load it; 0 for one per core.
  Runner(Model model, std::span<const Placement> placements, const StepLimits& limits, const Progress& progress = {},
         int threads = 1);
  Runner(const Runner&) = delete;  // the stages refer to model_
  Runner& operator=(const Runner&) = delete;

  // Of one placement.
  static MemoryUse plan_memory(const DeviceOptions& device, const Model& model, LayerRange range, bool with_drafter,
                               const StepLimits& limits);

  const Model& model() const { return model_; }
  const StepLimits& limits() const { return limits_; }
  KvGroup& kv() { return kv_; }
  ChunkAllocator& allocator() { return kv_.allocator(); }
  int length(int sequence) const { return lengths_[sequence]; }

  // Enqueues one ragged step, generated rows first. Prompts and replies lengthen their sequences; drafts do
  // not. `samples` is empty or has an entry for each row that yields logits.
  void forward(std::span<const SequenceInput> sequences, std::span<const SampleRow> samples = {},
               std::span<const LogitEdit> edits = {}, const Tap* tap = nullptr);
  void forward(std::span<const SequenceInput> sequences, std::span<const SampleRow> samples,
               std::span<const LogitEdit> edits, DrawTime time);
  // After a step of one reply row, enqueues the next with the token that it samples, and only then waits for that
  // token. So the device never waits for the host. Of its sampling only the noise may differ. It needs a single
  // placement and no drafter.
  Token forward_sample(const SampleRow& sample, std::span<const LogitEdit> edits,
                       DrawTime time = DrawTime::within_step);
  // Makes the next Sampler::draw one of this row of the logits alone.
  void prepare_draw(int row, const SampleRow& sample, std::span<const LogitEdit> edits);
  Sampler& sampler() { return stages_.back()->sampler(); }
  // Lengthens a sequence by a branch of its draft in the last step. Bit i of `rows` stands for the draft's row i.
  void accept(int sequence, uint64_t rows);

  // Null without a drafter.
  DraftModel* drafter() { return drafter_.get(); }

  // Puts other text's keys and values just past a sequence's end, one for each token. The next step must compute the
  // last of those tokens, and may skip any of the others.
  void relocate_keys(int sequence, std::span<const MovedToken> moved);
  // The attention that each token would get from `question`, if that followed the sequence and then the moved tokens.
  // It needs chunks for them all, and leaves the sequence as it was. Empty if some backing is pageable.
  std::vector<float> weigh_tokens(int sequence, std::span<const MovedToken> moved, std::span<const Token> question);
  // The same just after relocate_keys(), whose tokens stay. The question replaces those after the first `skipped`.
  std::vector<float> weigh_relocated(int sequence, int skipped, std::span<const Token> question);

  // Lengthens a sequence by at most kMaxWeighingRows tokens. Returns the attention that they paid to each of its
  // tokens, summed over the heads of these layers.
  std::vector<float> read_and_weigh(int sequence, std::span<const Token> tokens, LayerRange layers);

  // The last step's results, in the order of its rows. These wait for it.
  std::vector<float> read_logits() { return stages_.back()->logits().read(0, outputs_); }
  std::vector<float> read_logits(int row) { return stages_.back()->logits().read(row, 1); }
  std::vector<Token> read_samples() { return sampler().read(outputs_); }
  void synchronize();

  // Gives the weights' memory back, and takes it again. No step may come between the two.
  void free_weights();
  void load_weights();

  // A stateful model can go back only to the start or to a snapshot; others to any {length}.
  bool stateful() const { return model_.stateful(); }
  Snapshot snapshot(int sequence);
  void rewind(int sequence, const Snapshot& to);

  // The prefix cache's way of doing so. A sequence takes up chunks that it retains and, in a stateful model, the state
  // that was saved in a slot.
  void resume(int sequence, std::span<const int32_t> chunks, int length, std::optional<int> slot);
  // As HostTier::prepare, for so many leading slots.
  bool prepare_slots(int count, const Wakeup& wakeup);
  // False if its host memory cannot be had.
  bool reserve_slot(int slot);
  void save_state(int sequence, int slot);
  // A slot's parts in host memory. This waits for the devices.
  std::vector<std::span<std::byte>> slot_parts(int slot);
  size_t state_bytes() const;

  // Another budget, up to the planned first partial position. limits() goes on describing what was planned.
  void set_recall(const Recall& recall);

  PagingStats read_stats();

 private:
  void run_step(StepInput input, std::span<const SequenceInput> sequences);
  void run_stages(const StepInput& input);
  void keep(int sequence, int length);
  std::vector<float> weigh(int sequence, int start, std::span<const Token> tokens, LayerRange layers);

  Model model_;
  StepLimits limits_;
  std::vector<std::unique_ptr<Stage>> stages_;
  std::unique_ptr<DraftModel> drafter_;
  std::vector<LayerStack*> stacks_;  // all that keep something for a sequence: the stages', then the drafter's
  KvGroup kv_;
  std::vector<int> lengths_;
  std::vector<Row> rows_;  // of the last step, like the next two
  std::vector<Span> spans_;
  int outputs_ = 0;
};

}  // namespace tidepool
