#pragma once

#include <initializer_list>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "model/model.h"

namespace tidepool {

// What the two layouts call one setting or tensor. An empty name means that the layout has no such thing.
struct Name {
  std::string_view gguf;
  std::string_view huggingface;
};

// A checkpoint's settings and tensors under either layout's names, for the whole model or for one layer. Whatever is
// missing or misshapen becomes an Error that names it.
class Reader {
 public:
  explicit Reader(const Checkpoint& checkpoint);

  // Tensor names are then those within the layer, and a setting given per layer yields this layer's entry.
  Reader layer(int index) const;
  // Hugging Face tensors are then sought under this prefix, and not under the text model's.
  Reader under(std::string prefix) const;
  // These then stand in for the file's own, by their whole names.
  Reader with_settings(const nlohmann::json& settings) const;
  // These then stand in for those that the file lacks.
  Reader with_defaults(const nlohmann::json& settings) const;
  int layer_index() const { return layer_; }

  bool is_gguf() const { return checkpoint_.layout() == Checkpoint::Layout::gguf; }
  const std::string& architecture() const { return architecture_; }

  // Settings. A dot in a Hugging Face name descends into an object. Counts are from 0 to kMaxCount.
  static constexpr int kMaxCount = 1 << 24;
  std::string setting_name(Name name) const;
  std::optional<double> find_number(Name name) const;
  std::optional<int> find_count(Name name) const;
  std::optional<std::string> find_text(Name name) const;
  std::vector<int> find_counts(Name name) const;  // empty if the list is missing
  bool is_per_layer(Name name) const;
  int positive_count(Name name, std::optional<int> fallback = {}) const;
  float positive_number(Name name, double fallback) const;
  int trained_context() const { return positive_count({"context_length", "max_position_embeddings"}); }

  // Tensors, by their whole names.
  bool has_tensor(Name name) const;
  const TensorView& tensor(Name name) const;
  Constants<float> constants(Name name, size_t size) const;
  // Those that neither this reader nor one made from it has taken.
  std::vector<std::string> unread_tensors() const;

  // Modules, whose tensors end in .weight and .bias.
  struct Part {
    Name name;
    int rows;
  };
  bool has_module(Name name) const;
  const TensorView& weight(Name module) const;
  Linear linear(int inputs, std::initializer_list<Part> parts) const;
  // Hugging Face files of some families store a norm's weights less one; GGUF files never do.
  Constants<float> norm(Name name, int size, bool stored_less_one = false) const;
  Constants<float> norm_bias(Name name, int size) const;

  [[noreturn]] void refuse(std::string_view problem) const;

 private:
  const nlohmann::json* find_setting(Name name) const;
  std::string tensor_name(Name name) const;
  const TensorView& named_tensor(const std::string& name) const;
  std::vector<float> values(const std::string& name, size_t size) const;

  const Checkpoint& checkpoint_;
  std::string architecture_;
  std::string text_prefix_ = "model.";  // of Hugging Face tensors
  std::shared_ptr<const nlohmann::json> changed_settings_;
  std::shared_ptr<std::set<const TensorView*>> read_ = std::make_shared<std::set<const TensorView*>>();
  int layer_ = -1;
};

}  // namespace tidepool
