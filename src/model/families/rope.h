#pragma once

#include <span>
#include <vector>

#include "model/families/reader.h"

namespace tidepool {

// The frequencies of one layer, after any scaling.
RopeSpec read_rope(const Reader& model, int head_size);
// In the families whose sliding-window layers have settings of their own.
RopeSpec read_sliding_rope(const Reader& model, int head_size);

// What is left of constant heads, such as a bias, when RoPE's result is averaged over `positions`.
std::vector<float> mean_after_rope(const RopeSpec& rope, std::span<const float> heads, int head_size, int positions);

}  // namespace tidepool
