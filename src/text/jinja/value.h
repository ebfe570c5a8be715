#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "text/marked_text.h"

namespace tidepool::jinja {

class Value;
struct Call;
struct Function;
struct List;
struct Loop;

using Dict = std::vector<std::pair<Value, Value>>;  // in the order of insertion
using Variables = std::map<std::string, Value, std::less<>>;

// Of lists and dictionaries, so that whatever walks a value may recurse.
inline constexpr int kDeepestValue = 128;

// A Python value, cheap to copy. All but namespaces are immutable, and those belong to the Context, so there are no
// cycles of ownership.
class Value {
 public:
  enum class Kind : uint8_t { undefined, none, boolean, integer, real, text, list, dict, loop, function, name_space };

  Value();
  Value(std::nullptr_t);
  Value(bool boolean);
  Value(int64_t integer);
  Value(double real);
  Value(MarkedText text);
  Value(List list);
  Value(Dict dict);
  Value(Loop loop);
  Value(Function function);
  explicit Value(Variables* name_space);
  Value(const char*) = delete;  // would become a boolean

  // Out of line: the variant's own would be compiled into every caller.
  Value(const Value& other);
  Value(Value&& other) noexcept;
  Value& operator=(Value other) noexcept;
  ~Value();

  Kind kind() const { return static_cast<Kind>(data_.index()); }
  std::string_view kind_name() const;
  bool is(Kind wanted) const { return kind() == wanted; }
  bool is_absent() const { return is(Kind::undefined) || is(Kind::none); }
  bool is_whole() const { return is(Kind::boolean) || is(Kind::integer); }
  bool is_number() const { return is_whole() || is(Kind::real); }
  bool truthy() const;

  // Each fails on another kind, except that a boolean is an integer and both are reals.
  int64_t integer() const;
  double real() const;
  const MarkedText& text() const;
  const List& list() const;
  const Dict& dict() const;
  const Loop& loop() const;
  const Function& function() const;
  Variables& name_space() const;

 private:
  template <typename T>
  using Box = std::shared_ptr<const T>;

  template <Kind wanted>
  const auto& get() const;
  void encloses(const Value& inner);

  std::variant<std::monostate, std::nullptr_t, bool, int64_t, double, Box<MarkedText>, Box<List>, Box<Dict>, Box<Loop>,
               Box<Function>, Variables*>
      data_;
  int depth_ = 0;
};

using Kind = Value::Kind;

struct List {
  // A generator, as select() and map() give, is true even when it is empty.
  enum class Form : uint8_t { list, tuple, generator };

  std::vector<Value> items;
  Form form = Form::list;
};

// The variable `loop`.
struct Loop {
  Value items;
  int64_t index;
};

struct Function {
  std::function<Value(const Call&)> run;
  Value subject;  // of a method
};

// Unmarked.
Value make_text(std::string_view text);

}  // namespace tidepool::jinja
