#pragma once

#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <vector>

#include "format/tensor.h"

// AWQ's weights are scale * (code - zero) with four bits to a code, which a Q4_1 block can hold but for the rounding of
// scale * zero to f16. They are turned into such blocks as they load.
namespace tidepool {

struct Weights;

// A word holds eight outputs' codes or zeros, those of even outputs in its lower half.
struct AwqWeights {
  TensorView codes;   // [inputs][outputs / 8] words
  TensorView zeros;   // [groups][outputs / 8] words
  TensorView scales;  // [groups][outputs] f16
};

// Throws unless this quantization_config describes such weights.
void check_quantization(const std::filesystem::path& config_path, const nlohmann::json& quantization);

// Puts a tensor NAME.weight in the place of each NAME.qweight, NAME.qzeros and NAME.scales.
void join_awq_tensors(const std::filesystem::path& folder, Weights& weights);

// The tensor with its blocks in memory: as it is, or made in `storage`, by so many threads; 0 for one per core.
TensorView in_blocks(const TensorView& tensor, std::vector<std::byte>& storage, int threads);

}  // namespace tidepool
