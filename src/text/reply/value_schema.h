#pragma once

#include <cstdint>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <vector>

namespace tidepool {

// What a tool's schema says of one value, as a hint for reading it. Alternatives and references are merged.
class ValueSchema {
 public:
  enum class Type : uint8_t { null, boolean, number, string, array, object };

  ValueSchema() = default;  // says nothing
  explicit ValueSchema(std::string_view text);

  ValueSchema property(std::string_view key) const;
  ValueSchema item() const;

  bool typed() const { return types_ != 0; }
  bool admits(Type type) const { return (types_ & bit(type)) != 0; }
  bool only(Type type) const { return types_ == bit(type); }
  bool lists_keys() const;
  bool lists(std::string_view key) const;
  std::vector<std::string> required() const;
  // The strings of its enum or const.
  std::vector<std::string_view> choices() const;

 private:
  using Nodes = std::vector<const nlohmann::json*>;

  static unsigned bit(Type type) { return 1U << static_cast<unsigned>(type); }

  ValueSchema(std::shared_ptr<const nlohmann::json> root, Nodes waiting);
  void add_type(std::string_view name);

  std::shared_ptr<const nlohmann::json> root_;
  Nodes nodes_;  // within it
  unsigned types_ = 0;
};

}  // namespace tidepool
