#include "text/jinja/access.h"

#include <algorithm>

#include "base/printable.h"
#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/strings.h"

namespace tidepool::jinja {
namespace {

Value loop_attribute(const Loop& loop, std::string_view name) {
  const std::vector<Value>& items = loop.items.list().items;
  const int64_t size = std::ssize(items);
  if (name == "index0") return loop.index;
  if (name == "index") return loop.index + 1;
  if (name == "revindex0") return size - loop.index - 1;
  if (name == "revindex") return size - loop.index;
  if (name == "first") return loop.index == 0;
  if (name == "last") return loop.index + 1 == size;
  if (name == "length") return size;
  if (name == "previtem" && loop.index > 0) return items[loop.index - 1];
  if (name == "nextitem" && loop.index + 1 < size) return items[loop.index + 1];
  return {};
}

Value text_range(Context& context, const MarkedText& text, int64_t start, int64_t stop) {
  return copy_range(context, text, character_offset(text.text(), start), character_offset(text.text(), stop));
}

}  // namespace

Value get_attribute(Context& context, const Value& object, std::string_view name) {
  if (object.is(Kind::undefined)) fail("'{}' is read from an undefined value", printable(name));
  context.spend(name.size());
  if (const Builtin method = find_method(object.kind(), name)) return Function{method, object};
  if (object.is(Kind::loop)) return loop_attribute(object.loop(), name);
  if (object.is(Kind::name_space)) {
    const auto found = object.name_space().find(name);
    return found == object.name_space().end() ? Value() : found->second;
  }
  const Value* found = object.is(Kind::dict) ? find_key(context, object.dict(), make_text(name)) : nullptr;
  return found != nullptr ? *found : Value();
}

Value get_item(Context& context, const Value& object, const Value& key) {
  if (object.is(Kind::dict)) {
    if (const Value* found = find_key(context, object.dict(), key)) return *found;
  }
  if (key.is(Kind::text)) return get_attribute(context, object, key.text().text());
  if (object.is(Kind::undefined)) fail("an item is read from an undefined value");
  if (!key.is_whole() || !(object.is(Kind::list) || object.is(Kind::text))) return {};
  const int64_t size = length(context, object);
  const int64_t index = key.integer() < 0 ? key.integer() + size : key.integer();
  if (index < 0 || index >= size) return {};
  return object.is(Kind::list) ? object.list().items[index] : text_range(context, object.text(), index, index + 1);
}

Value get_slice(Context& context, const Value& object, const Value& start, const Value& stop, const Value& step) {
  const int64_t size = length(context, object);
  const int64_t stride = step.is(Kind::none) ? 1 : step.integer();
  const int64_t lowest = stride < 0 ? -1 : 0;
  const auto resolve = [&](const Value& bound, bool is_low_end) {
    if (bound.is(Kind::none)) return is_low_end ? lowest : lowest + size;
    return std::clamp(bound.integer() < 0 ? bound.integer() + size : bound.integer(), lowest, lowest + size);
  };
  const int64_t first = resolve(start, stride > 0);
  const auto count = static_cast<int64_t>(range_size(first, resolve(stop, stride < 0), stride));
  const bool is_text = object.is(Kind::text);
  if (is_text && stride == 1) return text_range(context, object.text(), first, first + count);

  const Value source = is_text ? characters(context, object.text()) : object;
  List picked{.form = source.list().form};
  context.spend(kStepWork, count);
  for (int64_t i = 0; i < count; ++i) picked.items.push_back(source.list().items[first + i * stride]);
  return is_text ? Value(join(context, picked, {})) : Value(std::move(picked));
}

Value iterate(Context& context, const Value& iterable) {
  if (iterable.is(Kind::list)) return iterable;
  if (iterable.is(Kind::text)) return characters(context, iterable.text());
  if (iterable.is(Kind::undefined)) return List();
  if (!iterable.is(Kind::dict)) fail("{} has no items to loop over", iterable.kind_name());
  context.spend(kStepWork, iterable.dict().size());
  List keys;
  for (const auto& [key, value] : iterable.dict()) keys.items.push_back(key);
  return keys;
}

List entries(Context& context, const Dict& dict) {
  context.spend(kValueWork + 2 * kStepWork, dict.size());
  List pairs;
  for (const auto& [key, value] : dict) pairs.items.emplace_back(List{{key, value}, List::Form::tuple});
  return pairs;
}

int64_t length(Context& context, const Value& value) {
  if (value.is(Kind::undefined)) return 0;
  if (value.is(Kind::list)) return std::ssize(value.list().items);
  if (value.is(Kind::dict)) return std::ssize(value.dict());
  if (!value.is(Kind::text)) fail("{} has no length", value.kind_name());
  context.spend_on(value.text());
  return count_characters(value.text().text());
}

uint64_t range_size(int64_t start, int64_t stop, int64_t step) {
  if (step == 0) fail("a step is zero");
  if (step < 0) std::swap(start, stop);
  if (start >= stop) return 0;
  const uint64_t distance = static_cast<uint64_t>(stop) - static_cast<uint64_t>(start);
  return (distance - 1) / (step < 0 ? -static_cast<uint64_t>(step) : step) + 1;
}

}  // namespace tidepool::jinja
