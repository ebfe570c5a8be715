#include "format/checkpoint.h"

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/printable.h"
#include "format/gguf.h"
#include "format/gguf_names.h"
#include "format/hub/hub.h"
#include "format/json_file.h"
#include "format/safetensors.h"

namespace tidepool {
namespace {

namespace fs = std::filesystem;

// A Hugging Face folder as it is, or the one GGUF model in another folder.
fs::path model_in(const fs::path& folder) {
  if (fs::exists(folder / kSafetensorsName) || fs::exists(folder / kShardIndexName)) return folder;
  std::vector<std::string> names;
  for (const auto& entry : fs::directory_iterator(folder)) names.push_back(entry.path().filename());
  const std::vector<std::string> models = gguf_models(names);
  if (models.size() == 1) return folder / models[0];
  if (!models.empty()) fail("{} holds several models; give one of {}", printable_path(folder), list_names(models));
  if (fs::exists(folder / "adapter_config.json"))
    fail("{} holds an adapter; merge it into its base model, or give that model", printable_path(folder));
  if (!fs::exists(folder / kConfigName))
    fail("{} holds neither config.json nor a GGUF file; give the model's own folder", printable_path(folder));
  return folder;
}

// The GGUF file or Hugging Face folder that `model` stands for.
fs::path locate(const std::string& model, const Progress& progress) {
  fs::path path = model;
  if (fs::is_directory(path)) return model_in(path);
  if (!fs::exists(path)) {
    if (const auto name = HubName::parse(model)) return fetch_from_hub(*name, progress);
    fail("'{}' does not exist; give a GGUF file, a Hugging Face folder or a hub name org/name[:QUANT]",
         printable_path(path));
  }
  if (path.extension() == ".safetensors" || path.filename() == kConfigName)
    return model_in(path.has_parent_path() ? path.parent_path() : ".");
  return path;
}

bool has_sidecar(const Checkpoint& checkpoint, std::string_view name) {
  std::error_code error;  // is left for the reader to report
  return checkpoint.layout() == Checkpoint::Layout::huggingface &&
         (fs::exists(checkpoint.path() / name, error) || error);
}

}  // namespace

struct Checkpoint::Contents {
  explicit Contents(fs::path location)
      : path(std::move(location)), layout(fs::is_directory(path) ? Layout::huggingface : Layout::gguf) {
    if (layout == Layout::gguf) {
      metadata = read_gguf(path, weights);
    } else {
      metadata = read_config(path);
      read_safetensors(path, weights);
      if (!member(metadata, "quantization_config").is_null()) join_awq_tensors(path, weights);
    }
  }

  fs::path path;
  Layout layout;
  nlohmann::json metadata;
  Weights weights;
};

Checkpoint Checkpoint::open(const std::string& model, const Progress& progress) {
  try {
    Checkpoint checkpoint;
    checkpoint.contents_ = std::make_shared<const Contents>(locate(model, progress));
    return checkpoint;
  } catch (const fs::filesystem_error& error) {
    fail("cannot use {}: {}; check the path and its permissions", printable_path(error.path1()),
         error.code().message());
  }
}

Checkpoint::Layout Checkpoint::layout() const { return contents_->layout; }
const fs::path& Checkpoint::path() const { return contents_->path; }
const nlohmann::json& Checkpoint::metadata() const { return contents_->metadata; }
const Checkpoint::Tensors& Checkpoint::tensors() const { return contents_->weights.tensors; }

void Checkpoint::check_unchanged() const {
  if (!contents_) return;  // the model was built in memory
  for (const MappedFile& file : contents_->weights.files) file.check_unchanged();
}

nlohmann::json Checkpoint::sidecar_json(std::string_view name) const {
  return has_sidecar(*this, name) ? read_json_file(path() / name) : nlohmann::json();
}

std::string Checkpoint::sidecar_text(std::string_view name) const {
  return has_sidecar(*this, name) ? read_utf8_file(path() / name) : std::string();
}

}  // namespace tidepool
