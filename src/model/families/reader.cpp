#include "model/families/reader.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/error.h"

namespace tidepool {

using nlohmann::json;

Reader::Reader(const Checkpoint& checkpoint) : checkpoint_(checkpoint) {
  const json& metadata = checkpoint.metadata();
  const auto found = metadata.find(is_gguf() ? "general.architecture" : "model_type");
  if (found == metadata.end() || !found->is_string()) refuse("it names no architecture");
  architecture_ = found->get<std::string>();
  for (const std::string prefix : {"model.language_model.", "language_model.model."}) {
    if (checkpoint.tensors().contains(prefix + "embed_tokens.weight")) text_prefix_ = prefix;
  }
}

Reader Reader::layer(int index) const {
  Reader reader = *this;
  reader.layer_ = index;
  return reader;
}

Reader Reader::under(std::string prefix) const {
  Reader reader = *this;
  reader.text_prefix_ = std::move(prefix);
  return reader;
}

Reader Reader::with_settings(const json& settings) const {
  Reader reader = *this;
  json all = changed_settings_ ? *changed_settings_ : checkpoint_.metadata();
  all.update(settings, true);
  reader.changed_settings_ = std::make_shared<const json>(std::move(all));
  return reader;
}

Reader Reader::with_defaults(const json& settings) const {
  json missing = json::object();
  for (const auto& [key, value] : settings.items()) {
    if (!checkpoint_.metadata().contains(key)) missing[key] = value;
  }
  return with_settings(missing);
}

void Reader::refuse(std::string_view problem) const {
  fail("cannot run {}: {}; download it again or choose another model", checkpoint_.path().string(), problem);
}

std::string Reader::setting_name(Name name) const {
  return is_gguf() ? fmt::format("{}.{}", architecture_, name.gguf) : std::string(name.huggingface);
}

const json* Reader::find_setting(Name name) const {
  const json* value = changed_settings_ ? changed_settings_.get() : &checkpoint_.metadata();
  const std::string path = setting_name(name);
  for (size_t begin = 0; begin <= path.size();) {
    const size_t end = is_gguf() ? path.size() : std::min(path.find('.', begin), path.size());
    const auto found = value->find(path.substr(begin, end - begin));
    if (found == value->end() || found->is_null()) return nullptr;
    value = &*found;
    begin = end + 1;
  }
  if (!value->is_array() || layer_ < 0) return value;
  if (static_cast<size_t>(layer_) >= value->size()) refuse(fmt::format("{} has no entry for layer {}", path, layer_));
  return &(*value)[layer_];
}

std::optional<double> Reader::find_number(Name name) const {
  const json* value = find_setting(name);
  if (value == nullptr) return {};
  if (value->is_boolean()) return value->get<bool>() ? 1 : 0;
  if (!value->is_number() || !std::isfinite(value->get<double>())) refuse(setting_name(name) + " is not a number");
  return value->get<double>();
}

std::optional<int> Reader::find_count(Name name) const {
  const std::optional<double> number = find_number(name);
  if (!number) return {};
  if (*number < 0 || *number > kMaxCount || *number != std::floor(*number)) {
    refuse(fmt::format("{} is {}, which is out of range", setting_name(name), *number));
  }
  return static_cast<int>(*number);
}

std::optional<std::string> Reader::find_text(Name name) const {
  const json* value = find_setting(name);
  if (value == nullptr) return {};
  if (!value->is_string()) refuse(setting_name(name) + " is not a string");
  return value->get<std::string>();
}

std::vector<int> Reader::find_counts(Name name) const {
  const json* value = find_setting(name);
  if (value != nullptr && !value->is_array()) refuse(setting_name(name) + " is not a list");
  std::vector<int> counts;
  for (int i = 0; value != nullptr && i < std::ssize(*value); ++i)
    counts.push_back(layer(i).find_count(name).value_or(0));
  return counts;
}

bool Reader::is_per_layer(Name name) const { return find_setting(name) != layer(-1).find_setting(name); }

int Reader::positive_count(Name name, std::optional<int> fallback) const {
  const int count = find_count(name).value_or(fallback.value_or(0));
  if (count == 0) refuse(setting_name(name) + " is missing or zero");
  return count;
}

float Reader::positive_number(Name name, double fallback) const {
  const double number = find_number(name).value_or(fallback);
  if (number <= 1e-6 || number >= 1e6) refuse(setting_name(name) + " is out of range");
  return static_cast<float>(number);
}

std::string Reader::tensor_name(Name name) const {
  if (is_gguf()) return layer_ < 0 ? std::string(name.gguf) : fmt::format("blk.{}.{}", layer_, name.gguf);
  if (name.huggingface.starts_with("lm_head"))
    return fmt::format("{}{}", text_prefix_.starts_with("language_model.") ? "language_model." : "", name.huggingface);
  return layer_ < 0 ? fmt::format("{}{}", text_prefix_, name.huggingface)
                    : fmt::format("{}layers.{}.{}", text_prefix_, layer_, name.huggingface);
}

bool Reader::has_tensor(Name name) const { return checkpoint_.tensors().contains(tensor_name(name)); }

const TensorView& Reader::named_tensor(const std::string& name) const {
  const auto found = checkpoint_.tensors().find(name);
  if (found == checkpoint_.tensors().end()) refuse(fmt::format("the tensor {} is missing", name));
  read_->insert(&found->second);
  return found->second;
}

std::vector<std::string> Reader::unread_tensors() const {
  std::vector<std::string> names;
  for (const auto& [name, view] : checkpoint_.tensors()) {
    if (!read_->contains(&view)) names.push_back(name);
  }
  return names;
}

const TensorView& Reader::tensor(Name name) const { return named_tensor(tensor_name(name)); }

std::vector<float> Reader::values(const std::string& name, size_t size) const {
  const TensorView& view = named_tensor(name);
  const size_t found = static_cast<size_t>(view.rows) * view.columns;
  if (found != size) refuse(fmt::format("{} has {} values where its settings call for {}", name, found, size));
  return dequantize(view);
}

Constants<float> Reader::constants(Name name, size_t size) const { return {values(tensor_name(name), size)}; }

Constants<float> Reader::norm(Name name, int size, bool stored_less_one) const {
  Constants<float> weights{values(tensor_name(name) + ".weight", size)};
  if (stored_less_one && !is_gguf()) {
    for (float& weight : weights.values) weight += 1;
  }
  return weights;
}

Constants<float> Reader::norm_bias(Name name, int size) const { return {values(tensor_name(name) + ".bias", size)}; }

bool Reader::has_module(Name name) const { return checkpoint_.tensors().contains(tensor_name(name) + ".weight"); }

const TensorView& Reader::weight(Name module) const { return named_tensor(tensor_name(module) + ".weight"); }

Linear Reader::linear(int inputs, std::initializer_list<Part> parts) const {
  Linear linear;
  for (const Part& part : parts) {
    const std::string module = tensor_name(part.name);
    const TensorView& weight = named_tensor(module + ".weight");
    if (weight.rows != part.rows || weight.columns != inputs) {
      refuse(fmt::format("{}.weight is {} by {} where its settings call for {} by {}", module, weight.rows,
                         weight.columns, part.rows, inputs));
    }
    if (inputs % kMatrixColumnMultiple != 0) {
      refuse(fmt::format("{}.weight has {} columns, and only multiples of {} are supported", module, inputs,
                         kMatrixColumnMultiple));
    }
    if (checkpoint_.tensors().contains(module + ".bias")) {
      const std::vector<float> bias = values(module + ".bias", part.rows);
      linear.bias.values.resize(linear.source.rows());
      linear.bias.values.insert(linear.bias.values.end(), bias.begin(), bias.end());
    }
    linear.source.parts.push_back(weight);
  }
  if (!linear.bias.values.empty()) linear.bias.values.resize(linear.source.rows());
  return linear;
}

}  // namespace tidepool
