#pragma once

#include <optional>

#include "model/model.h"

// Reads the models that draft for a target. Each is refused if it does not belong to that target.
namespace tidepool {

// For DFlash files whose metadata is wrong in ways that the file itself cannot show.
struct DrafterRepairs {
  int window = 0;  // of all layers but the last
  std::optional<double> rope_base;
};

// A DFlash drafter, a prediction head in a file of its own, or an ordinary model: the file tells which. The
// tokenizer of an ordinary model is for the caller to check; its vocabulary may be padded otherwise than the target's.
Model read_drafter(const Checkpoint& checkpoint, const Model& target, const KvFormat& format,
                   const DrafterRepairs& repairs);

// The multi-token-prediction head in the target's own file.
Model read_prediction_head(const Model& target, const KvFormat& format);

}  // namespace tidepool
