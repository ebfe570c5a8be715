#include "format/gguf.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <nlohmann/json.hpp>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/printable.h"
#include "format/gguf_names.h"
#include "format/json_file.h"

namespace tidepool {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

static_assert(std::endian::native == std::endian::little);

// In a file of many gigabytes, "it fits in the file" does not keep an allocation small. These do, with tenfold room.
constexpr uint64_t kMaxHeaderBytes = uint64_t{256} << 20;
constexpr uint64_t kMaxItems = uint64_t{1} << 23;  // keys, array elements and tensors together
constexpr uint32_t kMaxDimensions = 4;
constexpr int kMaxArrayDepth = 4;

enum class ValueType : uint32_t { u8, i8, u16, i16, u32, i32, f32, boolean, string, array, u64, i64, f64 };

std::string foreign_type_name(uint32_t id) {
  constexpr std::array<std::pair<uint32_t, const char*>, 11> kNames = {{
      {9, "Q8_1"},
      {15, "Q8_K"},
      {24, "I8"},
      {25, "I16"},
      {26, "I32"},
      {27, "I64"},
      {28, "F64"},
      {34, "TQ1_0"},
      {35, "TQ2_0"},
      {40, "NVFP4"},
      {41, "Q1_0"},
  }};
  for (const auto& [known, name] : kNames) {
    if (known == id) return name;
  }
  return fmt::format("number {}", id);
}

// Reads one file from front to back.
class Reader {
 public:
  Reader(fs::path path, std::string_view bytes) : path_(std::move(path)), bytes_(bytes) {}

  json read_metadata() {
    check_signature();
    tensor_count_ = read_count();
    json metadata = json::object();
    for (uint64_t left = read_count(); left > 0; --left) {
      const std::string key = read_string();
      if (metadata.contains(key)) fail_corrupt(path_, fmt::format("key '{}' occurs twice", printable(key)));
      metadata[key] = read_value(read<ValueType>(), 0);
    }
    return metadata;
  }

  // Returns how many the file lists, those of towers included.
  uint64_t read_tensors(uint64_t alignment, Checkpoint::Tensors& tensors) {
    if (!std::has_single_bit(alignment)) fail_corrupt(path_, "its alignment is not a power of two");
    std::vector<TensorEntry> entries;
    for (uint64_t i = 0; i < tensor_count_; ++i) {
      TensorEntry entry{.name = read_string()};
      const auto rank = read<uint32_t>();
      if (rank > kMaxDimensions) fail_corrupt(path_, fmt::format("a tensor has {} dimensions", rank));
      while (entry.dimensions.size() < rank) entry.dimensions.push_back(read<uint64_t>());
      const auto type = read<uint32_t>();
      entry.offset = read<uint64_t>();
      if (entry.offset % alignment != 0)
        fail_corrupt(path_, fmt::format("tensor '{}' is not aligned", printable(entry.name)));
      if (is_tower_tensor(entry.name)) continue;
      entry.type = supported_type(type, entry.name);
      entries.push_back(std::move(entry));
    }
    const uint64_t data_start = std::min<uint64_t>(round_up(position_, alignment), bytes_.size());
    add_tensors(path_, std::move(entries), bytes_.substr(data_start), tensors);
    return tensor_count_;
  }

 private:
  void check_signature() {
    if (take(4) != "GGUF")
      fail("{} is not a GGUF file; give a .gguf file, a Hugging Face folder or a hub name", printable_path(path_));
    const auto version = read<uint32_t>();
    if (version == 2U << 24 || version == 3U << 24)
      fail("{} is big-endian; download a little-endian file", printable_path(path_));
    if (version != 2 && version != 3)
      fail("{} has GGUF version {}; download or convert a file of version 2 or 3", printable_path(path_), version);
  }

  TensorType supported_type(uint32_t id, std::string_view tensor) const {
    std::string supported;
    for (const TypeInfo& info : tensor_types()) {
      if (static_cast<uint32_t>(info.type) == id) return info.type;
      supported += fmt::format("{}{}", supported.empty() ? "" : ", ", info.name);
    }
    fail("tensor '{}' in {} has the unsupported type {}; choose a file such as Q4_K_M or Q8_0 that uses only {}",
         printable(tensor), printable_path(path_), foreign_type_name(id), supported);
  }

  std::string_view take(uint64_t size) {
    if (size > std::min<uint64_t>(bytes_.size(), kMaxHeaderBytes) - position_)
      fail_corrupt(path_, fmt::format("the header has no room for {} bytes at offset {}", size, position_));
    position_ += size;
    return bytes_.substr(position_ - size, size);
  }

  template <typename T>
  T read() {
    T value;
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
    return value;
  }

  std::string read_string() { return std::string(take(read<uint64_t>())); }

  uint64_t read_count() {
    const auto count = read<uint64_t>();
    if (count > items_left_) fail_corrupt(path_, fmt::format("its header announces {} items", count));
    items_left_ -= count;
    return count;
  }

  json read_array(int depth) {
    if (depth >= kMaxArrayDepth) fail_corrupt(path_, "its arrays nest too deeply");
    const auto type = read<ValueType>();
    json::array_t values;
    for (uint64_t left = read_count(); left > 0; --left) values.push_back(read_value(type, depth + 1));
    return values;
  }

  json read_value(ValueType type, int depth) {
    switch (type) {
      case ValueType::u8:
        return uint64_t{read<uint8_t>()};
      case ValueType::i8:
        return int64_t{read<int8_t>()};
      case ValueType::u16:
        return uint64_t{read<uint16_t>()};
      case ValueType::i16:
        return int64_t{read<int16_t>()};
      case ValueType::u32:
        return uint64_t{read<uint32_t>()};
      case ValueType::i32:
        return int64_t{read<int32_t>()};
      case ValueType::u64:
        return read<uint64_t>();
      case ValueType::i64:
        return read<int64_t>();
      case ValueType::f32:
        return double{read<float>()};
      case ValueType::f64:
        return read<double>();
      case ValueType::boolean:
        return read<uint8_t>() != 0;
      case ValueType::string:
        return read_string();
      case ValueType::array:
        return read_array(depth);
    }
    fail_corrupt(path_, fmt::format("a value has the unknown type {}", static_cast<uint32_t>(type)));
  }

  fs::path path_;
  std::string_view bytes_;
  uint64_t position_ = 0;
  uint64_t items_left_ = kMaxItems;
  uint64_t tensor_count_ = 0;
};

uint64_t count_or(const fs::path& path, const json& metadata, std::string_view key, uint64_t fallback) {
  const json& value = member(metadata, key);
  if (value.is_null()) return fallback;
  if (!value.is_number_integer() || value.get<int64_t>() < 0) fail_corrupt(path, fmt::format("{} is no count", key));
  return value.get<uint64_t>();
}

void require_language_model(const fs::path& path, const json& metadata) {
  const std::string type = string_member(metadata, "general.type");
  if (type == "mmproj" || string_member(metadata, "general.architecture") == "clip")
    fail("{} is a multimodal projector (mmproj); give the language model that it belongs to", printable_path(path));
  if (type == "adapter")
    fail("{} is an adapter; merge it into its base model, or give that model", printable_path(path));
  if (type == "imatrix")
    fail("{} is an importance matrix; give the model that it was measured on", printable_path(path));
}

// Adds one file's tensors to `weights` and their number to `listed`.
json read_part(const fs::path& path, Weights& weights, uint64_t& listed) {
  Reader reader(path, weights.files.emplace_back(map_model_file(path)).bytes());
  json metadata = reader.read_metadata();
  require_language_model(path, metadata);
  listed += reader.read_tensors(count_or(path, metadata, "general.alignment", 32), weights.tensors);
  return metadata;
}

}  // namespace

json read_gguf(const fs::path& path, Weights& weights) {
  uint64_t listed = 0;
  json metadata = read_part(path, weights, listed);
  const uint64_t count = count_or(path, metadata, "split.count", 1);
  if (count <= 1) return metadata;

  if (const uint64_t index = count_or(path, metadata, "split.no", 0); index != 0)
    fail("{} is part {} of {}; give the first part", printable_path(path), index + 1, count);
  const std::vector<std::string> parts = gguf_parts(path.string());
  if (parts.size() != count)
    fail("{} is the first of {} parts; name them like NAME-00001-of-{:05}.gguf", printable_path(path), count, count);
  for (uint64_t index = 1; index < count; ++index) {
    const fs::path part = parts[index];
    if (!fs::exists(part)) fail("{} is missing; download all {} parts into one folder", printable_path(part), count);
    if (count_or(part, read_part(part, weights, listed), "split.no", 0) != index)
      fail_corrupt(part, "it is not the part that its name says");
  }
  if (count_or(path, metadata, "split.tensors.count", listed) != listed)
    fail("the parts of {} do not hold the tensors that it announces; download them all again", printable_path(path));
  return metadata;
}

}  // namespace tidepool
