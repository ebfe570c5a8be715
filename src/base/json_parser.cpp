#include "base/json_parser.h"

#include <nlohmann/json.hpp>
#include <vector>

namespace tidepool {
namespace {

// Builds the value as it counts, since a pass of its own would double the time. The library's parser with a callback
// would do both, but takes quadratic time over a list of objects.
template <typename Json>
class BoundedBuilder final : public nlohmann::json_sax<Json> {
 public:
  BoundedBuilder(Json& root, const JsonLimits& limits) : limits_(limits), next_(&root) {}

  bool null() override { return add_scalar(nullptr); }
  bool boolean(bool value) override { return add_scalar(value); }
  bool number_integer(int64_t value) override { return add_scalar(value); }
  bool number_unsigned(uint64_t value) override { return add_scalar(value); }
  bool number_float(double value, const std::string& /*spelling*/) override { return add_scalar(value); }
  bool string(std::string& value) override { return add_scalar(std::move(value)); }
  bool binary(typename Json::binary_t& value) override { return add_scalar(value); }

  bool start_object(size_t /*size*/) override { return open(Json::value_t::object); }
  bool start_array(size_t /*size*/) override { return open(Json::value_t::array); }
  bool end_object() override { return close(); }
  bool end_array() override { return close(); }

  bool key(std::string& name) override {
    Level& level = levels_.back();
    if (++level.keys > limits_.keys) refuse("has an object of more than {} keys", limits_.keys);
    next_ = &level.container->template get_ref<typename Json::object_t&>()[name];
    return true;
  }

  bool parse_error(size_t position, const std::string& /*token*/, const typename Json::exception& error) override {
    if (dynamic_cast<const typename Json::out_of_range*>(&error) != nullptr)
      throw JsonError(JsonError::Cause::syntax, "holds a number that is too large");
    const std::string_view what = error.what();  // "[json.exception.kind.id] reason"
    throw JsonError(JsonError::Cause::syntax, fmt::format("is not valid JSON, at byte {}", position),
                    std::string(what.substr(what.find(' ') + 1)));
  }

 private:
  struct Level {
    Json* container;
    int keys = 0;
  };

  [[noreturn]] static void refuse(fmt::format_string<const int&> complaint, const int& limit) {
    throw JsonError(JsonError::Cause::limit, fmt::format(complaint, limit));
  }

  template <typename Value>
  Json& add(Value value) {
    if (levels_.empty() || levels_.back().container->is_object()) return *next_ = Json(std::move(value));
    return levels_.back().container->template get_ref<typename Json::array_t&>().emplace_back(std::move(value));
  }

  template <typename Value>
  bool add_scalar(Value value) {
    if (++scalars_ > limits_.scalars) refuse("has more than {} values", limits_.scalars);
    add(std::move(value));
    return true;
  }

  bool open(typename Json::value_t type) {
    if (std::ssize(levels_) == limits_.depth) refuse("is nested more than {} deep", limits_.depth);
    if (++containers_ > limits_.containers) refuse("has more than {} objects and lists", limits_.containers);
    levels_.push_back({.container = &add(type)});
    return true;
  }

  bool close() {
    levels_.pop_back();
    return true;
  }

  const JsonLimits& limits_;
  Json* next_;                 // where a value goes that is not in a list
  std::vector<Level> levels_;  // the open containers, of which only the last grows
  int containers_ = 0;
  int scalars_ = 0;
};

}  // namespace

template <typename Json>
Json parse_json(std::string_view text, const JsonLimits& limits) {
  Json root;
  BoundedBuilder<Json> builder(root, limits);
  Json::sax_parse(text, &builder);
  return root;
}

template nlohmann::json parse_json(std::string_view, const JsonLimits&);
template nlohmann::ordered_json parse_json(std::string_view, const JsonLimits&);

}  // namespace tidepool
