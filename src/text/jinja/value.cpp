#include "text/jinja/value.h"

#include <algorithm>
#include <array>

#include "base/error.h"

namespace tidepool::jinja {
namespace {

std::string_view name_of(Kind kind) {
  constexpr std::array kNames = {"an undefined value", "none",   "a boolean",    "an integer", "a number",
                                 "a string",           "a list", "a dictionary", "a loop",     "a function",
                                 "a namespace"};
  return kNames[static_cast<size_t>(kind)];
}

}  // namespace

Value::Value() = default;
Value::Value(std::nullptr_t) : data_(nullptr) {}
Value::Value(bool boolean) : data_(boolean) {}
Value::Value(int64_t integer) : data_(integer) {}
Value::Value(double real) : data_(real) {}
Value::Value(MarkedText text) : data_(std::make_shared<const MarkedText>(std::move(text))) {}
Value::Value(Variables* name_space) : data_(name_space) {}

Value::Value(List list) {
  for (const Value& item : list.items) encloses(item);
  data_ = std::make_shared<const List>(std::move(list));
}

Value::Value(Dict dict) {
  for (const auto& [key, item] : dict) {
    encloses(key);
    encloses(item);
  }
  data_ = std::make_shared<const Dict>(std::move(dict));
}

Value::Value(Loop loop) {
  encloses(loop.items);
  data_ = std::make_shared<const Loop>(std::move(loop));
}

Value::Value(Function function) {
  encloses(function.subject);
  data_ = std::make_shared<const Function>(std::move(function));
}

Value::Value(const Value& other) = default;
Value::Value(Value&& other) noexcept = default;
Value::~Value() = default;

// By value, because `other` may be a part of what it replaces.
Value& Value::operator=(Value other) noexcept {
  data_ = std::move(other.data_);
  depth_ = other.depth_;
  return *this;
}

void Value::encloses(const Value& inner) {
  depth_ = std::max(depth_, inner.depth_ + 1);
  if (depth_ > kDeepestValue) fail("a value is nested more than {} deep", kDeepestValue);
}

template <Kind wanted>
const auto& Value::get() const {
  if (!is(wanted)) fail("expected {}, got {}", name_of(wanted), kind_name());
  return std::get<static_cast<size_t>(wanted)>(data_);
}

std::string_view Value::kind_name() const { return name_of(kind()); }

int64_t Value::integer() const { return is(Kind::boolean) ? int64_t{get<Kind::boolean>()} : get<Kind::integer>(); }
double Value::real() const { return is_whole() ? static_cast<double>(integer()) : get<Kind::real>(); }
const MarkedText& Value::text() const { return *get<Kind::text>(); }
const List& Value::list() const { return *get<Kind::list>(); }
const Dict& Value::dict() const { return *get<Kind::dict>(); }
const Loop& Value::loop() const { return *get<Kind::loop>(); }
const Function& Value::function() const { return *get<Kind::function>(); }
Variables& Value::name_space() const { return *get<Kind::name_space>(); }

bool Value::truthy() const {
  if (is_number()) return real() != 0;
  if (is(Kind::text)) return !text().empty();
  if (is(Kind::list)) return !list().items.empty() || list().form == List::Form::generator;
  if (is(Kind::dict)) return !dict().empty();
  return !is_absent();
}

Value make_text(std::string_view text) { return MarkedText(std::string(text)); }

}  // namespace tidepool::jinja
