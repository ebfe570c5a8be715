#pragma once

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
  int output_rows = 1;  // the most rows of a step that yield logits
};

// One step, as every stage receives it.
struct StepInput {
  BatchBuilder batch;
  std::vector<int32_t> output_rows;
  std::span<const SampleRow> samples;  // one for each output row, or none
  std::span<const LogitEdit> edits;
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
  std::vector<float> read_logits(int rows);
  std::vector<Token> read_samples(int rows);

  void set_recall(const Recall& recall);

  // Drops keys and values from `length` on.
  void keep(int sequence, int length);

  // Recurrent state. Restoring an empty one starts the sequence afresh.
  std::vector<float> save_state(int sequence);
  void restore_state(int sequence, std::span<const float> saved);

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
  };

  // A StepInput on the device.
  struct Uploaded {
    Batch batch;
    const int32_t* output_rows;
    int outputs;
    const SampleRow* samples;  // null if nothing is sampled
    const LogitEdit* edits;
  };

  Uploaded upload_input(const StepInput& input);
  void enqueue(const Uploaded& step);
  void mix(int index, const Batch& batch);
  void feed_forward(const Layer& layer, float* residual, int rows);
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
  Carved<Activations> activations_;
  std::vector<std::byte> packed_input_;
};

}  // namespace tidepool
