#pragma once

#include <filesystem>
#include <nlohmann/json_fwd.hpp>

#include "format/weights.h"

namespace tidepool {

// Adds the tensors of a GGUF file and of its other parts, if it is split. Returns the metadata.
nlohmann::json read_gguf(const std::filesystem::path& path, Weights& weights);

}  // namespace tidepool
