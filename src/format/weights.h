#pragma once

#include <cstdint>
#include <deque>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "base/mapped_file.h"
#include "format/awq.h"
#include "format/checkpoint.h"

// What the readers of GGUF and safetensors share.
namespace tidepool {

struct Weights {
  Checkpoint::Tensors tensors;
  std::vector<MappedFile> files;  // that the tensors point into
  std::deque<AwqWeights> awq;     // likewise
};

// A tensor as a header lists it. Nothing but the type has been checked.
struct TensorEntry {
  std::string name;
  TensorType type = TensorType::f32;
  std::vector<uint64_t> dimensions;  // fastest first
  uint64_t offset = 0;               // into the file's data section
};

[[noreturn]] void fail_corrupt(const std::filesystem::path& path, std::string_view cause);

// Checks that the entries lie apart inside `data`, and adds their views. Returns the bytes that they take.
uint64_t add_tensors(const std::filesystem::path& path, std::vector<TensorEntry> entries, std::string_view data,
                     Checkpoint::Tensors& tensors);

// Whether a tensor belongs to a vision or audio tower.
bool is_tower_tensor(std::string_view name);

}  // namespace tidepool
