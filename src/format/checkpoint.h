#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

#include "base/progress.h"
#include "format/tensor.h"

namespace tidepool {

// A model's files, mapped into memory and checked. Opening reads the headers only. Copies share the mappings.
class Checkpoint {
 public:
  enum class Layout : uint8_t { gguf, huggingface };
  using Tensors = std::map<std::string, TensorView, std::less<>>;

  // `model` is a GGUF file (the first, if it is split), a Hugging Face folder, or a hub name org/name[:QUANT].
  static Checkpoint open(const std::string& model, const Progress& progress = {});

  Layout layout() const;
  const std::filesystem::path& path() const;

  // GGUF: every key, flat. Hugging Face: config.json, with text_config laid over the root.
  const nlohmann::json& metadata() const;

  // Under the names that the files use, without those of vision and audio towers.
  const Tensors& tensors() const;

  // Throws Error if a file of tensors has been written to since it was opened. Whatever was computed from the tensors
  // before a call that returns can be trusted.
  void check_unchanged() const;

  // A file beside the weights of a Hugging Face folder, such as tokenizer.json. Null or empty if there is none.
  nlohmann::json sidecar_json(std::string_view name) const;
  std::string sidecar_text(std::string_view name) const;

 private:
  struct Contents;

  std::shared_ptr<const Contents> contents_;
};

}  // namespace tidepool
