#pragma once

#include "model/model.h"

namespace tidepool {

// Pages hold keys and values, or their scales, as f16. This bounds them from the weights, and gives each layer that
// could leave that range a power of two by which to store them. The model computes what it did before. Usual models
// stay as they are, and so do their pages. It reads the key and value projections, which must not be loaded yet.
void choose_kv_scales(Model& model, int threads);

}  // namespace tidepool
