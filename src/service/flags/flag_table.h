#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

// The one way from the name of a setting to its typed field, for the command line, C++ and Python alike.
namespace tidepool::service {

struct Flag {
  enum class Kind : uint8_t {
    value,   // the last one given counts
    list,    // all count
    toggle,  // needs no value
  };

  Kind kind;
  std::vector<std::string> names;  // with their dashes
  std::string value_name;          // for the help, like the next two
  std::string heading;
  std::string help;
  std::function<void(const std::string& value)> store;  // throws Error
};

// A flag as the user gave it.
struct GivenFlag {
  std::string name;
  std::optional<std::string> value;
};

// Its flags refer to the fields that they set, and some to the table itself.
class FlagTable {
 public:
  FlagTable() = default;
  FlagTable(const FlagTable&) = delete;
  FlagTable& operator=(const FlagTable&) = delete;

  void add(Flag flag) { flags_.push_back(std::move(flag)); }
  std::span<const Flag> flags() const { return flags_; }
  const Flag* find(std::string_view name) const;

  // Stores the values in the order of the table, so that a flag may depend on earlier ones. Throws Error.
  void apply(std::span<const GivenFlag> given);
  // Whether apply() has stored this flag, by its first name.
  bool applied(const std::string& name) const { return applied_.contains(name); }

 private:
  std::vector<Flag> flags_;
  std::set<std::string> applied_;
};

}  // namespace tidepool::service
