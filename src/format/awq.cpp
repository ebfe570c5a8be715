#include "format/awq.h"

#include <algorithm>
#include <cstring>
#include <nlohmann/json.hpp>

#include "base/arithmetic.h"
#include "base/ascii.h"
#include "base/error.h"
#include "base/half.h"
#include "base/printable.h"
#include "base/thread_pool.h"
#include "format/json_file.h"
#include "format/weights.h"

namespace tidepool {
namespace {

constexpr int kAwqBlockValues = 32;
constexpr int kWordOutputs = 8;
constexpr int kBandOutputs = 128;  // whose words fill a cache line

template <typename T>
T element(const TensorView& tensor, int row, size_t column) {
  T value;
  std::memcpy(&value, tensor.data + (static_cast<size_t>(row) * tensor.columns + column) * sizeof(T), sizeof(T));
  return value;
}

constexpr int nibble_shift(int output) { return output % kWordOutputs / 2 * 4 + output % 2 * 16; }

// One word's outputs, or those of them from `first` up to `end`, for the inputs of one block.
void make_blocks(const AwqWeights& awq, int input, int first, int end, std::byte* block, size_t row_bytes) {
  const int word = first / kWordOutputs;
  const int group = input / (awq.codes.rows / awq.scales.rows);
  uint32_t codes[kAwqBlockValues];
  for (int i = 0; i < kAwqBlockValues; ++i) codes[i] = element<uint32_t>(awq.codes, input + i, word);
  for (int output = first; output < end; ++output, block += row_bytes) {
    const int shift = nibble_shift(output);
    const auto scale = element<uint16_t>(awq.scales, group, output);
    const auto zero = static_cast<float>(element<uint32_t>(awq.zeros, group, word) >> shift & 15);
    const uint16_t factors[2] = {scale, float_to_f16(-zero * f16_to_float(scale))};
    std::memcpy(block, factors, sizeof factors);
    for (int i = 0; i < kAwqBlockValues / 2; ++i)
      block[sizeof factors + i] = static_cast<std::byte>((codes[i] >> shift & 15) | codes[i + 16] >> shift << 4);
  }
}

}  // namespace

void check_quantization(const std::filesystem::path& config_path, const nlohmann::json& quantization) {
  const auto refuse = [&](std::string_view kind) {
    fail(
        "{} has a quantization_config ({}), which is not supported; use the original checkpoint, a GGUF file, or AWQ "
        "with 4 bits and zero points in version gemm",
        printable_path(config_path), printable(kind));
  };
  const std::string method = string_member(quantization, "quant_method");
  if (method != "awq") refuse(method.empty() ? "no method named" : method);
  const std::string version = ascii_lower(string_member(quantization, "version"));
  if (!version.empty() && version != "gemm") refuse("awq, version " + version);
  if (const nlohmann::json& bits = member(quantization, "bits"); !bits.is_null() && bits != 4)
    refuse(fmt::format("awq, {} bits", bits.dump()));
  if (member(quantization, "zero_point") == false) refuse("awq without zero points");
}

void join_awq_tensors(const std::filesystem::path& folder, Weights& weights) {
  constexpr std::string_view kCodes = ".qweight";
  std::vector<std::string> modules;
  for (const auto& [name, tensor] : weights.tensors) {
    if (name.ends_with(kCodes)) modules.push_back(name.substr(0, name.size() - kCodes.size()));
  }
  for (const std::string& module : modules) {
    const auto take = [&](std::string_view suffix, TensorType type) {
      const auto node = weights.tensors.extract(fmt::format("{}{}", module, suffix));
      if (node.empty() || node.mapped().type != type)
        fail_corrupt(folder, fmt::format("'{}{}' is missing or of the wrong type", printable(module), suffix));
      return node.mapped();
    };
    const AwqWeights& awq = weights.awq.emplace_back(
        AwqWeights{take(kCodes, TensorType::f32), take(".qzeros", TensorType::f32), take(".scales", TensorType::f16)});
    const auto& [codes, zeros, scales] = awq;
    if (int64_t{codes.columns} * kWordOutputs != scales.columns || zeros.columns != codes.columns ||
        zeros.rows != scales.rows || codes.rows % (int64_t{scales.rows} * kAwqBlockValues) != 0) {
      fail("the AWQ tensors of '{}' in {} do not fit together in groups of a multiple of {}; choose another checkpoint",
           printable(module), printable_path(folder), kAwqBlockValues);
    }
    weights.tensors[module + ".weight"] = {TensorType::q4_1, scales.columns, codes.rows, nullptr, &awq};
  }
}

TensorView in_blocks(const TensorView& tensor, std::vector<std::byte>& storage, int threads) {
  if (tensor.awq == nullptr) return tensor;
  storage.resize(tensor.bytes());
  const size_t row_bytes = tensor.row_bytes();
  const size_t block_bytes = type_info(tensor.type).block_bytes;
  ThreadPool(threads).for_each(ceil_div(tensor.rows, kBandOutputs), [&](int band, int /*thread*/) {
    const int end = tensor.first_awq_row + std::min(tensor.rows, (band + 1) * kBandOutputs);
    for (int input = 0; input < tensor.columns; input += kAwqBlockValues) {
      for (int first = tensor.first_awq_row + band * kBandOutputs, next = 0; first < end; first = next) {
        next = std::min(end, round_up(first + 1, kWordOutputs));
        std::byte* block = &storage[(first - tensor.first_awq_row) * row_bytes + input / kAwqBlockValues * block_bytes];
        make_blocks(*tensor.awq, input, first, next, block, row_bytes);
      }
    }
  });
  return {tensor.type, tensor.rows, tensor.columns, storage.data()};
}

}  // namespace tidepool
