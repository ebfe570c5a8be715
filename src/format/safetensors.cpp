#include "format/safetensors.h"

#include <algorithm>
#include <cstring>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/printable.h"
#include "format/json_file.h"

namespace tidepool {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

// Room for about 200,000 tensors in one file.
constexpr uint64_t kMaxJsonHeaderBytes = uint64_t{32} << 20;

std::vector<uint64_t> read_counts(const fs::path& path, const std::string& tensor, const json& entry, const char* key) {
  const json& list = member(entry, key);
  if (!list.is_array() || !std::all_of(list.begin(), list.end(), [](const json& n) { return n.is_number_unsigned(); }))
    fail_corrupt(path, fmt::format("tensor '{}' has no valid {}", printable(tensor), key));
  return list.get<std::vector<uint64_t>>();
}

TensorType supported_type(const fs::path& path, const std::string& tensor, const std::string& dtype) {
  if (dtype == "I32" && (tensor.ends_with(".qweight") || tensor.ends_with(".qzeros"))) return TensorType::f32;  // words
  for (const TypeInfo& info : tensor_types()) {
    if (info.block_values == 1 && info.name == dtype) return info.type;
  }
  fail("tensor '{}' in {} has the unsupported type '{}'; use a checkpoint in F32, F16 or BF16, or a GGUF file",
       printable(tensor), printable_path(path), printable(dtype));
}

void read_file(const fs::path& path, Weights& weights) {
  std::string_view bytes = weights.files.emplace_back(map_model_file(path)).bytes();
  uint64_t header_bytes = 0;
  if (bytes.size() < sizeof header_bytes) fail_corrupt(path, "it has no header");
  std::memcpy(&header_bytes, bytes.data(), sizeof header_bytes);
  bytes.remove_prefix(sizeof header_bytes);
  if (header_bytes > std::min<uint64_t>(bytes.size(), kMaxJsonHeaderBytes))
    fail_corrupt(path, fmt::format("it announces a header of {} bytes", header_bytes));
  const json header =
      parse_json_object(bytes.substr(0, header_bytes), "the header of " + printable_path(path), "download it again");

  std::vector<TensorEntry> entries;
  uint64_t announced_bytes = 0;
  for (const auto& [name, entry] : header.get_ref<const json::object_t&>()) {
    if (name == "__metadata__" || is_tower_tensor(name)) continue;
    const std::vector<uint64_t> shape = read_counts(path, name, entry, "shape");
    const std::vector<uint64_t> range = read_counts(path, name, entry, "data_offsets");
    if (range.size() != 2) fail_corrupt(path, fmt::format("tensor '{}' has no byte range", printable(name)));
    entries.push_back(
        {name, supported_type(path, name, string_member(entry, "dtype")), {shape.rbegin(), shape.rend()}, range[0]});
    announced_bytes += range[1] - range[0];
  }
  if (add_tensors(path, std::move(entries), bytes.substr(header_bytes), weights.tensors) != announced_bytes)
    fail_corrupt(path, "its tensors' shapes and byte ranges disagree");
}

}  // namespace

json read_config(const fs::path& folder) {
  json config = read_json_file(folder / kConfigName);
  if (const json text_config = member(config, "text_config"); text_config.is_object()) {
    // A null there leaves the root's value, since some keys are set at the root alone.
    for (const auto& [key, value] : text_config.get_ref<const json::object_t&>()) {
      if (!value.is_null()) config[key] = value;
    }
  }
  if (const json& quantization = member(config, "quantization_config"); !quantization.is_null())
    check_quantization(folder / kConfigName, quantization);
  return config;
}

std::vector<std::string> shard_names(const fs::path& folder) {
  const fs::path path = folder / kShardIndexName;
  const json index = read_json_file(path);
  const json& files = member(index, "weight_map");
  if (!files.is_object()) fail_corrupt(path, "it has no weight_map");
  std::vector<std::string> names;
  for (const auto& [tensor, file] : files.get_ref<const json::object_t&>()) {
    const std::string name = string_member(files, tensor);
    if (!name.ends_with(".safetensors") || name.find('/') != std::string::npos)
      fail_corrupt(path, fmt::format("'{}' is not the name of a shard", printable(name)));
    if (!is_tower_tensor(tensor) && std::find(names.begin(), names.end(), name) == names.end()) names.push_back(name);
  }
  return names;
}

void read_safetensors(const fs::path& folder, Weights& weights) {
  if (fs::exists(folder / kSafetensorsName)) return read_file(folder / kSafetensorsName, weights);
  if (!fs::exists(folder / kShardIndexName))
    fail("{} has neither {} nor {}; download the weights, or convert them to safetensors", printable_path(folder),
         kSafetensorsName, kShardIndexName);
  for (const std::string& name : shard_names(folder)) {
    if (!fs::exists(folder / name))
      fail("{} is missing; download every shard that {} lists", printable_path(folder / name), kShardIndexName);
    read_file(folder / name, weights);
  }
}

}  // namespace tidepool
