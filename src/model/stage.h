#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "device/batch_builder.h"
#include "device/carver.h"
#include "device/devices.h"
#include "kv/kv_cache.h"
#include "model/model.h"

namespace tidepool {

inline constexpr int kMaxEditsPerRow = 4096;

struct StepLimits {
  KvConfig kv;
  int output_rows = 1;      // the most rows of a step that yield logits
  int saved_states = 0;     // room in host memory for so many copies of a sequence's recurrent state
  bool moves_text = false;  // whether transplant() may be called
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
};

// Consecutive layers of a model. The first range brings the embedding with it, and the last the head.
struct LayerRange {
  int first;
  int end;
};

// A range of layers on one device, with all that they keep for each sequence. This is the forward function.
class Stage {
 public:
  // Loads the weights into `model`, which must outlive the stage.
  Stage(Device& device, Model& model, LayerRange range, const StepLimits& limits, const Progress& progress);

  static MemoryUse plan_memory(const DeviceOptions& device, const Model& model, LayerRange range,
                               const StepLimits& limits);

  // Enqueues a step. Unless this is the first stage, `previous` is the one before, which has run the same step.
  void forward(const StepInput& input, Stage* previous);
  // Samples from the logits of a step that did not.
  void sample(std::span<const SampleRow> samples, std::span<const LogitEdit> edits, std::span<const RowMask> masks);
  std::vector<float> read_logits(int rows, int first_row = 0);
  std::vector<Token> read_samples(int rows);

  // Both take a step of one prompt span, and a source for each of its rows. The first fills the span with the sources'
  // keys and values. The second then says how far each row's values in the second layer are from the true ones.
  void transplant(const StepInput& input, std::span<const MovedToken> moved);
  std::vector<float> measure_deviations(const StepInput& input);

  KvCache* cache() { return cache_ ? &*cache_ : nullptr; }
  void set_recall(const Recall& recall);

  // Drops keys and values from `length` on.
  void keep(int sequence, int length);

  // Recurrent state. Restoring an empty one starts the sequence afresh.
  std::vector<float> save_state(int sequence);
  void restore_state(int sequence, std::span<const float> saved);

  // The same in one of the planned slots, without waiting.
  void save_to_slot(int sequence, int slot);
  void restore_from_slot(int sequence, int slot);
  std::span<std::byte> slot_bytes(int slot);
  size_t state_bytes() const;

  PagingStats read_stats() { return cache_ ? cache_->read_stats() : PagingStats{}; }
  void synchronize() { device_.synchronize(); }

 private:
  struct Activations {
    Activations(Carver& carver, const Model& model, LayerRange range, const StepLimits& limits);

    std::byte* input;  // the StepInput
    float* residual;   // [rows][hidden]
    float* projected;  // [rows][what goes into a mixer, or out of gate_up]
    float* queries;    // [rows][heads * head_size]
    float* mixed;      // [rows][what comes out of a mixer]
    float* selected;   // [output_rows][hidden]
    float* logits;     // [output_rows][vocabulary]
    Token* samples;    // [output_rows]
    uint32_t* mask;    // one row's

    // If text moves.
    int32_t* sources;   // [rows]
    float* moved;       // like `projected`
    float* deviations;  // [rows]
  };

  // A StepInput on the device.
  struct Uploaded {
    Batch batch;
    const int32_t* output_rows;
    int outputs;
    const SampleRow* samples;  // null if nothing is sampled
    const LogitEdit* edits;
    const Tap* tap;
  };

  Uploaded upload_input(const StepInput& input);
  void enqueue(const Uploaded& step);
  void mix(int index, const Batch& batch);
  void feed_forward(const Layer& layer, float* residual, int rows);
  void embed(const Batch& batch);
  void read_moved_rows(int index, int rows);
  void finish(const Uploaded& step);
  void project(const Linear& linear, const float* in, int rows, const Constants<float>& norm, float* out);
  void add_projection(const Linear& linear, const float* in, int rows, float* residual);

  Device& device_;
  const Model& model_;
  LayerRange range_;
  std::optional<KvCache> cache_;
  std::vector<Buffer> states_;    // per recurrent layer: [sequences][state_floats]
  std::vector<int> state_index_;  // per layer of the range: its place in cache_ or states_
  int sequences_;
  std::optional<HostTier> saved_states_;
  Carved<Activations> activations_;
  std::vector<std::byte> packed_input_;
};

}  // namespace tidepool
