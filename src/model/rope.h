#pragma once

#include "model/reader.h"

namespace tidepool {

// The frequencies of one layer, after linear, Llama 3 or YaRN scaling.
RopeSpec read_rope(const Reader& model, int head_size);

}  // namespace tidepool
