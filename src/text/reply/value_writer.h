#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "text/reply/value_schema.h"

namespace tidepool {

// Writes one value as JSON, whatever syntax it is read from, and follows its schema along. The text only ever grows.
class ValueWriter {
 public:
  enum class Container : uint8_t { object, list };

  // An object or list that is open.
  struct Level {
    bool object;
    ValueSchema schema;
    ValueSchema next;  // of the value that is due
    size_t items = 0;
    bool holds_list = false;
    std::string key;                                          // of the value that is due
    size_t value_start = 0;                                   // in the text, like the next
    std::map<std::string, std::pair<size_t, size_t>> values;  // each key's start and size
  };

  explicit ValueWriter(ValueSchema schema = {}) : schema_(std::move(schema)) {}

  void open(Container container);
  void close();
  void key(const std::string& key);
  void value(std::string_view json);
  void begin_string();
  void add_text(std::string_view text);
  void add_escape(std::string_view json) { json_ += json; }
  void end_string();

  const std::string& json() const { return json_; }
  const std::vector<Level>& levels() const { return levels_; }
  const ValueSchema& schema() const { return schema_; }
  const ValueSchema& next() const { return levels_.empty() ? schema_ : levels_.back().next; }
  bool in_list() const { return !levels_.empty() && !levels_.back().object; }

  // These three speak of the innermost object. A key is due if its schema lists it and it has not come yet.
  bool is_due(const std::string& key) const;
  bool is_empty() const { return levels_.back().items == 0; }
  bool has_required() const;

  // A key has two different values, or the nesting is too deep.
  bool faulty() const { return faulty_; }
  // A key stands where the schema does not expect it, as it would if a bracket were missing or spare.
  bool has_stray_key() const { return has_stray_key_; }

 private:
  void begin_value();
  void end_value();

  ValueSchema schema_;
  std::string json_;
  std::vector<Level> levels_;
  bool faulty_ = false;
  bool has_stray_key_ = false;
};

}  // namespace tidepool
