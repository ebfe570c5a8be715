#pragma once

#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "format/weights.h"

// Hugging Face folders.
namespace tidepool {

inline constexpr std::string_view kConfigName = "config.json";
inline constexpr std::string_view kSafetensorsName = "model.safetensors";
inline constexpr std::string_view kShardIndexName = "model.safetensors.index.json";

// config.json with text_config laid over the root. Refuses quantised checkpoints other than AWQ.
nlohmann::json read_config(const std::filesystem::path& folder);

// The files that the folder's index lists, except those that hold only towers.
std::vector<std::string> shard_names(const std::filesystem::path& folder);

// Adds the tensors of model.safetensors or, without it, of the shards.
void read_safetensors(const std::filesystem::path& folder, Weights& weights);

}  // namespace tidepool
