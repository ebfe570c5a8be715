#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <optional>

#include "base/printable.h"
#include "text/jinja/access.h"
#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"

namespace tidepool::jinja {
namespace {

constexpr size_t kNamedOnly = SIZE_MAX;

Value subject_text(const Call& call) { return to_text(call.context, call.subject); }

std::vector<Value> subject_items(const Call& call) {
  const Value list = iterate(call.context, call.subject);
  call.context.spend(kValueWork, 1 + list.list().items.size());
  return list.list().items;
}

Value generator(std::vector<Value> items) { return List{std::move(items), List::Form::generator}; }

// `path` is absent, an index, or keys joined by dots.
Value follow(Context& context, Value value, const Value& path) {
  if (path.is_absent()) return value;
  if (!path.is(Kind::text)) return get_item(context, value, path);
  for (const Value& key : split(context, path.text(), make_text("."), kNoLimit).items) {
    const std::string_view name = key.text().text();
    int64_t index = 0;
    const bool is_index = !name.empty() && std::from_chars(name.begin(), name.end(), index).ptr == name.end();
    value = get_item(context, value, is_index ? Value(index) : key);
  }
  return value;
}

// The call that map() or select() makes for one item, with the arguments after the first `used`.
Call call_on(const Call& call, Value item, size_t used) {
  call.context.spend(kValueWork, call.positional.size() + call.named.size());
  return {call.context,
          std::move(item),
          {call.positional.begin() + static_cast<ptrdiff_t>(used), call.positional.end()},
          call.named};
}

// Strings

// Indents are given as text or as a number of spaces.
Value indent_text(Context& context, const Value& indent) {
  return indent.is(Kind::text) ? indent : arithmetic(context, "*", make_text(" "), indent);
}

Value indent(const Call& call) {
  const Value margin = indent_text(call.context, call.argument(0, "width", int64_t{4}));
  const List lines = split(call.context, call.subject.text(), make_text("\n"), kNoLimit);
  TextBuilder out(call.context);
  for (const Value& line : lines.items) {
    const bool is_first = &line == lines.items.data();
    if (!is_first) out.append("\n");
    if (is_first ? call.argument(1, "first").truthy() : line.truthy() || call.argument(2, "blank").truthy()) {
      out.append(margin.text());
    }
    out.append(line.text());
  }
  return out.take();
}

// A filter that is the method of the same name, after making its subject a string.
Value text_method(const Call& call, std::string_view name) {
  return find_method(Kind::text, name)(call_on(call, subject_text(call), 0));
}

Value tojson(const Call& call) {
  JsonStyle style{.ascii_only = call.argument(0, "ensure_ascii").truthy(),
                  .sort_keys = call.argument(3, "sort_keys").truthy()};
  if (const Value width = call.argument(1, "indent"); !width.is_absent()) {
    style.indent = indent_text(call.context, width);
    style.item_separator = make_text(",");
  }
  if (const Value separators = call.argument(2, "separators"); !separators.is_absent()) {
    style.item_separator = get_item(call.context, separators, int64_t{0});
    style.key_separator = get_item(call.context, separators, int64_t{1});
  }
  return to_json(call.context, call.subject, style);
}

// Numbers

std::optional<double> subject_real(const Call& call) {
  if (call.subject.is_number()) return call.subject.real();
  if (!call.subject.is(Kind::text)) return std::nullopt;
  const MarkedText stripped = strip(call.context, call.subject.text(), {}, Ends::both);
  std::string_view text = stripped.text();
  if (text.starts_with('+')) text.remove_prefix(1);
  double real = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), real);
  return error == std::errc() && end == text.end() ? std::optional(real) : std::nullopt;
}

Value to_int(const Call& call) {
  if (call.subject.is_whole()) return call.subject.integer();
  const std::optional<double> real = subject_real(call);
  if (real && std::abs(*real) < 0x1p63) return static_cast<int64_t>(*real);
  return call.argument(0, "default", int64_t{0});
}

Value to_float(const Call& call) {
  const std::optional<double> real = subject_real(call);
  return real ? Value(*real) : call.argument(0, "default", 0.0);
}

// Sequences

Value join_items(const Call& call) {
  List texts{subject_items(call)};
  for (Value& item : texts.items)
    item = to_text(call.context, follow(call.context, item, call.argument(1, "attribute")));
  return join(call.context, texts, to_text(call.context, call.argument(0, "d")).text());
}

Value map(const Call& call) {
  std::vector<Value> items = call.subject.truthy() ? subject_items(call) : std::vector<Value>();
  for (Value& item : items) {
    if (call.positional.empty()) {
      item = follow(call.context, item, call.argument(kNamedOnly, "attribute"));
      const Value fallback = call.argument(kNamedOnly, "default");
      if (item.is(Kind::undefined) && !fallback.is_absent()) item = fallback;
      continue;
    }
    const std::string& name = call.positional[0].text().text();
    if (name == "map") fail("map('map') is not supported");  // the one way for filters to recurse
    item = apply_filter(name, call_on(call, item, 1));
  }
  return generator(std::move(items));
}

enum class Matches : uint8_t { keep, drop };
enum class Tested : uint8_t { item, attribute };

template <Matches kMatches, Tested kTested>
Value select(const Call& call) {
  constexpr bool kKeep = kMatches == Matches::keep;
  constexpr size_t kTestPosition = kTested == Tested::attribute ? 1 : 0;
  const Value test = call.argument(kTestPosition);
  std::vector<Value> items = call.subject.truthy() ? subject_items(call) : std::vector<Value>();
  std::erase_if(items, [&](const Value& item) {
    const Value tested = kTested == Tested::attribute ? follow(call.context, item, call.argument(0)) : item;
    if (test.is(Kind::undefined)) return tested.truthy() != kKeep;
    return apply_test(test.text().text(), call_on(call, tested, kTestPosition + 1)) != kKeep;
  });
  return generator(std::move(items));
}

// What sorting compares.
Value sort_key(Context& context, const Value& item, const Value& path, const Value& is_case_sensitive) {
  const Value key = follow(context, item, path);
  return key.is(Kind::text) && !is_case_sensitive.truthy() ? change_case(context, key.text(), Case::lower) : key;
}

List sorted(Context& context, const std::vector<Value>& items, const Value& path, const Value& is_case_sensitive,
            bool descending) {
  Dict keyed;
  for (const Value& item : items) keyed.emplace_back(sort_key(context, item, path, is_case_sensitive), item);
  std::ranges::stable_sort(keyed, [&](const auto& a, const auto& b) {
    return descending ? less(context, b.first, a.first) : less(context, a.first, b.first);
  });
  List result;
  for (const auto& [key, item] : keyed) result.items.push_back(item);
  return result;
}

Value sort(const Call& call) {
  return sorted(call.context, subject_items(call), call.argument(2, "attribute"), call.argument(1, "case_sensitive"),
                call.argument(0, "reverse").truthy());
}

Value dictsort(const Call& call) {
  const int64_t column = equal(call.context, call.argument(1, "by"), make_text("value")) ? 1 : 0;
  return sorted(call.context, entries(call.context, call.subject.dict()).items, column,
                call.argument(0, "case_sensitive"), call.argument(2, "reverse").truthy());
}

enum class Extreme : uint8_t { min, max };

template <Extreme kWanted>
Value extreme(const Call& call) {
  const List ordered = sorted(call.context, subject_items(call), call.argument(1, "attribute"),
                              call.argument(0, "case_sensitive"), kWanted == Extreme::max);
  return ordered.items.empty() ? Value() : ordered.items.front();
}

Value unique(const Call& call) {
  Dict seen;
  std::vector<Value> items;
  for (const Value& item : subject_items(call)) {
    set_key(call.context, seen,
            sort_key(call.context, item, call.argument(1, "attribute"), call.argument(0, "case_sensitive")), {});
    if (seen.size() > items.size()) items.push_back(item);
  }
  return generator(std::move(items));
}

Value reverse(const Call& call) {
  const Value sequence = call.subject.is(Kind::text) ? call.subject : generator(subject_items(call));
  return get_slice(call.context, sequence, nullptr, nullptr, int64_t{-1});
}

template <int64_t index>
Value item_at(const Call& call) {
  return get_item(call.context, call.subject.is(Kind::text) ? call.subject : iterate(call.context, call.subject),
                  index);
}

Value items(const Call& call) {
  return generator(call.subject.is(Kind::undefined) ? std::vector<Value>()
                                                    : entries(call.context, call.subject.dict()).items);
}

Value or_default(const Call& call) {
  const bool is_missing =
      call.argument(1, "boolean").truthy() ? !call.subject.truthy() : call.subject.is(Kind::undefined);
  return is_missing ? call.argument(0, "default_value", MarkedText()) : call.subject;
}

Value count(const Call& call) { return length(call.context, call.subject); }

constexpr auto kFilters = std::to_array<NamedBuiltin>({
    {"capitalize", [](const Call& call) { return text_method(call, "capitalize"); }},
    {"count", count},
    {"d", or_default},
    {"default", or_default},
    {"dictsort", dictsort},
    {"first", item_at<0>},
    {"float", to_float},
    {"indent", indent},
    {"int", to_int},
    {"items", items},
    {"join", join_items},
    {"last", item_at<-1>},
    {"length", count},
    {"list", [](const Call& call) -> Value { return List{subject_items(call)}; }},
    {"lower", [](const Call& call) { return text_method(call, "lower"); }},
    {"map", map},
    {"max", extreme<Extreme::max>},
    {"min", extreme<Extreme::min>},
    {"reject", select<Matches::drop, Tested::item>},
    {"rejectattr", select<Matches::drop, Tested::attribute>},
    {"replace", [](const Call& call) { return text_method(call, "replace"); }},
    {"reverse", reverse},
    {"safe", subject_text},
    {"select", select<Matches::keep, Tested::item>},
    {"selectattr", select<Matches::keep, Tested::attribute>},
    {"sort", sort},
    {"string", subject_text},
    {"tojson", tojson},
    {"trim", [](const Call& call) { return text_method(call, "strip"); }},
    {"unique", unique},
    {"upper", [](const Call& call) { return text_method(call, "upper"); }},
});

}  // namespace

Value apply_filter(std::string_view name, const Call& call) {
  const Builtin filter = find_builtin(kFilters, name);
  if (filter == nullptr) fail("the filter '{}' is not supported", printable(name));
  return filter(call);
}

}  // namespace tidepool::jinja
