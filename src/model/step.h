#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "device/batch_builder.h"
#include "kv/kv_config.h"
#include "model/offload.h"

// A step is one ragged batch through the model: prefill, decode and draft rows alike.
namespace tidepool {

// The largest step that a model is loaded for.
struct StepLimits {
  KvConfig kv;
  int output_rows = 1;          // the most rows of a step that yield logits
  int saved_states = 0;         // room in host memory for so many copies of a sequence's recurrent state
  bool moves_text = false;      // whether keys may be relocated
  bool accepts_drafts = false;  // whether a branch of a draft may be kept
  bool weighs_tokens = false;   // whether a step may, even if no text moves
  Offload offload;              // only for a model that has one device
  // The most rows that pass through the layers, where the others only have their keys and values stored.
  std::optional<int> computed_rows;

  size_t rows() const { return computed_rows.value_or(kv.step_rows); }
};

// Shows the host what goes into some attention layers, as [rows][Projections::row_size]. The step ends after the last.
struct Tap {
  std::vector<int> layers;  // ascending
  std::function<void(int layer, std::span<const float> projections)> read;
};

// A stored token, whose keys and values are to be copied to another position.
struct MovedToken {
  int32_t source;  // chunk id * kChunkTokens + token
  int32_t shift;   // the new position less the old
};

// A step as the host gives it to every stage.
struct StepInput {
  BatchBuilder batch;
  std::vector<int32_t> output_rows;
  std::span<const SampleRow> samples;           // one for each output row, or none
  std::span<const SampleRow> deferred_samples;  // in their place: uploaded with the step, but left to Sampler::draw
  std::span<const LogitEdit> edits;
  const Tap* tap = nullptr;  // only with prompt rows
  // Sums the attention that each token gets in these layers. Only with one prompt span, of at most kMaxWeighingRows.
  std::optional<LayerRange> weighed_layers;
  bool takes_sample = false;   // it is the last step one row on, with the token that that sampled
  bool bidirectional = false;  // the rows of its one span see one another, in the layers that allow it

  std::span<const SampleRow> all_samples() const { return samples.empty() ? deferred_samples : samples; }
};

// The same on a device.
struct Step {
  const StepInput& input;
  Batch batch;
  Batch bidirectional;  // each row as if it were its span's last
  const int32_t* output_rows;
  const SampleRow* samples;
  const LogitEdit* edits;

  int rows() const { return batch.row_count; }
  int outputs() const { return static_cast<int>(input.output_rows.size()); }
};

}  // namespace tidepool
