#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "device/arena.h"
#include "device/batch_builder.h"
#include "device/devices.h"
#include "kv/kv_cache.h"
#include "kv/window_ring.h"
#include "model/offload.h"

namespace tidepool {

inline constexpr int kMaxEditsPerRow = 4096;

struct StepLimits {
  KvConfig kv;
  int output_rows = 1;          // the most rows of a step that yield logits
  int saved_states = 0;         // room in host memory for so many copies of a sequence's recurrent state
  bool moves_text = false;      // whether relocate_keys() may be called
  bool accepts_drafts = false;  // and accept()
  bool weighs_tokens = false;   // whether a step may, even if no text moves
  Offload offload;              // only for a stage that has all layers
};

// Consecutive layers of a model. The first range brings the embedding with it, and the last the head.
struct LayerRange {
  int first;
  int end;
};

// Shows the host what goes into some attention layers, as [rows][Projections::row_size]. The step ends after the last.
struct Tap {
  std::vector<int> layers;  // ascending
  std::function<void(int layer, std::span<const float> projections)> read;
};

// The tokens that an output row may be sampled from, as in MaskArgs.
struct RowMask {
  int row;
  std::span<const uint32_t> allowed;
};

// Stored keys and values, to be copied to another place.
struct MovedToken {
  int32_t source;  // chunk id * kChunkTokens + token
  int32_t shift;   // the new position less the old
};

// One step, as every stage receives it.
struct StepInput {
  BatchBuilder batch;
  std::vector<int32_t> output_rows;
  std::span<const SampleRow> samples;  // one for each output row, or none
  std::span<const LogitEdit> edits;
  const Tap* tap = nullptr;  // only with prompt rows
  // Weighs tokens in these layers. Only with one prompt span, of at most kMaxWeighingRows.
  std::optional<LayerRange> weighed_layers;
  bool takes_sample = false;  // it is the last step one row on, with the token that that sampled

  // For a drafter, with one span.
  bool guesses = false;    // finds the likeliest tokens of each output row
  bool continues = false;  // a prediction head goes on from its own last step, and not from the target's
};

inline LayerRange all_layers(const Model& model) { return {0, static_cast<int>(model.layers.size())}; }

// A range of layers on one device, with all that they keep for each sequence. This is the forward function.
class Stage {
 public:
  // Loads the weights into `model`, which must outlive the stage, as must the `target` of a drafter. The device has
  // yet to reserve op_limits().
  Stage(Device& device, Model& model, LayerRange range, const StepLimits& limits, const Progress& progress,
        Stage* target = nullptr);

  static OpLimits op_limits(const Model& model, LayerRange range, const StepLimits& step);
  // All but the device's workspace.
  static MemoryUse plan_memory(DeviceKind device, const Model& model, LayerRange range, const StepLimits& limits);

  void load_weights(const Progress& progress);
  void free_weights();

  // Enqueues a step. Unless this is the first stage, `previous` is the one before, which has run the same step.
  void forward(const StepInput& input, Stage* previous);
  // Samples from the last step's logits, from `first_row` on. Samples and masks count from there.
  void sample(int first_row, std::span<const SampleRow> samples, std::span<const LogitEdit> edits,
              std::span<const RowMask> masks);
  std::vector<DraftCandidate> read_guesses(int rows);
  std::vector<float> read_logits(int rows, int first_row = 0);
  std::vector<Token> read_samples(int rows);
  // The token of a step that takes a sample. This waits only for the step before it.
  Token read_taken_sample();

  // Fills a step of one prompt span with the keys and values of a source for each of its rows.
  void relocate_keys(const StepInput& input, std::span<const MovedToken> moved);
  // Adds the attention that this stage's layers paid to each token, in the last step, which must have weighed them.
  void add_token_weights(std::span<float> weights);

  // Keeps a branch of a draft of the last step.
  void accept(const AcceptedPath& path);
  // For a prediction head, after the target's step: this row of it is now the sequence's last.
  void carry(int sequence, int row);

  KvCache* cache() { return cache_ ? &*cache_ : nullptr; }
  void set_recall(const Recall& recall);

  // Drops keys and values from `length` on.
  void keep(int sequence, int length);

  // Recurrent state and rings. Restoring an empty one starts the sequence afresh.
  std::vector<float> save_state(int sequence);
  void restore_state(int sequence, std::span<const float> saved);

  // The same in one of the planned slots, without waiting.
  void save_to_slot(int sequence, int slot);
  void restore_from_slot(int sequence, int slot);
  std::span<std::byte> slot_bytes(int slot);
  size_t state_bytes() const;

  PagingStats read_stats();
  void synchronize() { device_.synchronize(); }

 private:
  struct Activations {
    Activations(Arena& arena, const Model& model, LayerRange range, const StepLimits& limits);

    std::byte* input;              // the StepInput
    float* residual;               // [rows][hidden]
    float* projected;              // [rows][what goes into a mixer, or out of gate_up or a router]
    float* queries;                // [rows][heads * head_size]
    float* mixed;                  // [rows][what comes out of a mixer]
    float* selected;               // [output_rows][hidden]
    float* logits;                 // [output_rows][vocabulary]
    Token* samples;                // [output_rows]
    uint32_t* mask;                // one row's
    std::vector<float*> journals;  // per recurrent layer, as in DeltaArgs

    // In the families that need them.
    float* branch;        // [rows][a block's result before its norm, a gate, or projections with narrow heads]
    float* normed;        // [rows][hidden]: what a LayerNorm gives, or the sum of experts beside a dense block
    float* token_inputs;  // [rows][layers][width]

    // In a drafter with a bridge.
    float* features;          // [rows][hidden]
    float* bridged;           // the same: what goes into a prediction head's projections
    float* predicted;         // [sequences][hidden]: the residual stream of its last step
    DraftCandidate* guesses;  // [output_rows][kTopTokens]

    // If text moves or is weighed.
    int32_t* sources;      // [rows]
    float* token_weights;  // [context]
  };

  // A StepInput on the device.
  struct Uploaded {
    Batch batch;
    const int32_t* output_rows;
    int outputs;
    const SampleRow* samples;  // null if nothing is sampled
    const LogitEdit* edits;
    const StepInput& input;
    Batch attending;  // the rows as attention sees them
    Batch block;      // the same where they see one another
  };

  Uploaded upload_input(const StepInput& input);
  uint64_t replay_key(const Uploaded& step, int variant) const;
  void enqueue(const Uploaded& step);
  void take_sample(const Uploaded& step);
  void receive(Stage& previous, size_t rows);
  void embed(const Batch& batch, float* out);
  void embed_for_layers(const Batch& batch);
  void mix(int index, const Uploaded& step);
  const float* attend(int index, const Uploaded& step);
  const float* recur(int index, const Batch& batch);
  AppendArgs append_args(const AttentionMixer& attention, const Batch& batch) const;
  void scale_keys_and_values(const AttentionMixer& attention, const AttentionShape& projected, int rows);
  void feed_forward(int index, float* residual, int rows);
  void mix_experts(const Layer& layer, const float* in, int rows, float* out);
  void gate_token_input(int index, int rows);
  MatmulArgs block_input(const Linear& linear, const float* in, int rows, const Constants<float>& norm,
                         const Constants<float>& norm_bias, float* out);
  MatmulArgs block_output(const Layer& layer, const Linear& linear, const float* in, int rows, float* residual) const;
  void add_normed(const float* in, int rows, const Constants<float>& norm, float* out, float scale = 1);
  void weigh_tokens(int index, LayerRange layers, const Span& span);
  void finish(const Uploaded& step, bool fed_forward);
  bool captures(int target_layer) const;
  void follow(int target_layer, const Batch& batch);
  void join_token_and_parent(const Batch& batch, const float* carried, const float* norm, float* out);
  void project(const Linear& linear, const float* in, int rows, const Constants<float>& norm, float* out);
  MatmulArgs projection(const Linear& linear, const float* in, int rows, const Constants<float>& norm,
                        float* out) const;

  Device& device_;
  Model& model_;
  LayerRange range_;
  Offload offload_;
  std::optional<LayerStream> stream_;
  Buffer embedding_backing_;
  Stage* target_;              // of a drafter
  Stage* follower_ = nullptr;  // a drafter that reads this stage's residual stream
  std::optional<KvCache> cache_;
  std::optional<WindowRing> ring_;
  // [sequences][floats] per recurrent layer; then the rings, or what a prediction head carries
  std::vector<Buffer> states_;
  std::vector<int> state_index_;  // per layer of the range: its place in cache_, ring_ or states_
  int sequences_;
  std::optional<HostTier> saved_states_;
  DeviceArrays<Activations> activations_;
  std::vector<std::byte> packed_input_;
  Buffer taken_sample_;  // on the host
};

}  // namespace tidepool
