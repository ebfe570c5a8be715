#include "text/jinja/builtins.h"

#include <array>
#include <charconv>
#include <ctime>

#include "base/printable.h"
#include "text/jinja/access.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"

namespace tidepool::jinja {
namespace {

// Methods

template <Ends ends>
Value strip_method(const Call& call) {
  return strip(call.context, call.subject.text(), call.argument(0), ends);
}

template <Case wanted>
Value case_method(const Call& call) {
  return change_case(call.context, call.subject.text(), wanted);
}

// The argument is one string or a tuple of them.
template <Ends end>
Value has_affix(const Call& call) {
  const std::string& text = call.subject.text().text();
  const Value given = call.argument(0);
  const Value choices = given.is(Kind::list) ? given : List{{given}};
  for (const Value& choice : choices.list().items) {
    const std::string& affix = choice.text().text();
    call.context.spend(kStepWork + affix.size());
    if (end == Ends::start ? text.starts_with(affix) : text.ends_with(affix)) return true;
  }
  return false;
}

Value split_method(const Call& call) {
  return split(call.context, call.subject.text(), call.argument(0, "sep"),
               call.argument(1, "maxsplit", kNoLimit).integer());
}

Value replace_method(const Call& call) {
  const int64_t limit = call.argument(2, "count", kNoLimit).integer();
  if (!call.argument(0).is(Kind::text)) fail("replace() needs a string to look for");
  const List parts = split(call.context, call.subject.text(), call.argument(0), limit);
  return join(call.context, parts, call.argument(1).text());
}

Value join_method(const Call& call) {
  return join(call.context, iterate(call.context, call.argument(0)).list(), call.subject.text());
}

// Fields are {}, {0} or {name}, without conversions or format specifications.
Value format_method(const Call& call) {
  const MarkedText& pattern = call.subject.text();
  const std::string_view bytes = pattern.text();
  TextBuilder out(call.context);
  size_t done = 0;
  size_t next_position = 0;
  for (size_t at = 0; (at = bytes.find_first_of("{}", done)) != std::string_view::npos;) {
    const bool is_doubled = at + 1 < bytes.size() && bytes[at + 1] == bytes[at];
    out.append(pattern.slice(done, is_doubled ? at + 1 : at));
    const size_t end = is_doubled ? at + 1 : bytes.find('}', at);
    if (end == at || end == std::string_view::npos) fail("format() is given an unmatched brace");
    done = end + 1;
    if (is_doubled) continue;
    const std::string_view field = bytes.substr(at + 1, end - at - 1);
    call.context.spend(field.size());
    size_t position = field.empty() ? next_position++ : SIZE_MAX;
    const bool is_number = std::from_chars(field.begin(), field.end(), position).ptr == field.end();
    const Value* value = call.find(is_number ? position : SIZE_MAX, field);
    if (value == nullptr) fail("format() cannot fill the field '{{{}}}'", printable(field));
    out.append(to_text(call.context, *value).text());
  }
  out.append(pattern.slice(done, bytes.size()));
  return out.take();
}

Value get_method(const Call& call) {
  const Value* found = find_key(call.context, call.subject.dict(), call.argument(0));
  return found != nullptr ? *found : call.argument(1, {}, nullptr);
}

Value values_method(const Call& call) {
  call.context.spend(kStepWork, call.subject.dict().size());
  List values;
  for (const auto& [key, value] : call.subject.dict()) values.items.push_back(value);
  return values;
}

constexpr auto kTextMethods = std::to_array<NamedBuiltin>({
    {"capitalize", case_method<Case::capitalized>},
    {"endswith", has_affix<Ends::end>},
    {"format", format_method},
    {"join", join_method},
    {"lower", case_method<Case::lower>},
    {"lstrip", strip_method<Ends::start>},
    {"replace", replace_method},
    {"rstrip", strip_method<Ends::end>},
    {"split", split_method},
    {"startswith", has_affix<Ends::start>},
    {"strip", strip_method<Ends::both>},
    {"upper", case_method<Case::upper>},
});

constexpr auto kDictMethods = std::to_array<NamedBuiltin>({
    {"get", get_method},
    {"items", [](const Call& call) -> Value { return entries(call.context, call.subject.dict()); }},
    {"keys", [](const Call& call) { return iterate(call.context, call.subject); }},
    {"values", values_method},
});

// Global functions

Value make_dict(const Call& call) {
  Dict dict = call.argument(0, {}, Dict()).dict();
  call.context.spend(kValueWork, 1 + dict.size() + call.named.size());
  for (const auto& [name, value] : call.named) set_key(call.context, dict, make_text(name), value);
  return dict;
}

Value make_namespace(const Call& call) {
  const Value fields = make_dict(call);
  Variables* variables = call.context.new_namespace();
  for (const auto& [name, value] : fields.dict()) {
    call.context.spend_on(name.text());
    (*variables)[name.text().text()] = value;
  }
  return Value(variables);
}

Value make_range(const Call& call) {
  constexpr uint64_t kLongestRange = 100'000;  // Jinja's sandbox refuses more, so no template needs it
  const bool has_start = call.positional.size() > 1;
  const int64_t start = has_start ? call.argument(0).integer() : 0;
  const int64_t step = call.argument(2, {}, int64_t{1}).integer();
  const uint64_t size = range_size(start, call.argument(has_start ? 1 : 0).integer(), step);
  if (size > kLongestRange) fail("a range has more than {} numbers", kLongestRange);
  call.context.spend(kStepWork, size);
  List numbers;
  for (uint64_t i = 0; i < size; ++i) numbers.items.emplace_back(static_cast<int64_t>(start + i * step));
  return numbers;
}

Value raise_exception(const Call& call) {
  constexpr size_t kLongestMessage = 300;
  const Value message = to_text(call.context, call.argument(0, "message"));
  fail("it says \"{}\"", printable(message.text().text(), kLongestMessage));
}

Value strftime_now(const Call& call) {
  const Value format = call.argument(0, "format");
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  localtime_r(&now, &local);
  std::array<char, 512> buffer{};
  call.context.spend(buffer.size() + format.text().size());
  const size_t size = std::strftime(buffer.data(), buffer.size(), format.text().text().c_str(), &local);
  MarkedText text;
  text.append({buffer.data(), size}, format.text().marks().empty() ? TextSource::trusted : TextSource::user);
  return text;
}

constexpr auto kGlobals = std::to_array<NamedBuiltin>({
    {"dict", make_dict},
    {"namespace", make_namespace},
    {"raise_exception", raise_exception},
    {"range", make_range},
    {"strftime_now", strftime_now},
});

// Tests

template <Kind... kinds>
Value is_kind(const Call& call) {
  return (call.subject.is(kinds) || ...);
}

template <bool wanted>
Value is_boolean(const Call& call) {
  return call.subject.is(Kind::boolean) && call.subject.truthy() == wanted;
}

Value leaves_remainder(const Call& call, const Value& divisor, int64_t remainder) {
  return equal(call.context, arithmetic(call.context, "%", call.subject, divisor), remainder);
}

constexpr auto kTests = std::to_array<NamedBuiltin>({
    {"boolean", is_kind<Kind::boolean>},
    {"callable", is_kind<Kind::undefined, Kind::function, Kind::loop>},
    {"defined", [](const Call& call) -> Value { return !call.subject.is(Kind::undefined); }},
    {"divisibleby", [](const Call& call) { return leaves_remainder(call, call.argument(0, "num"), 0); }},
    {"even", [](const Call& call) { return leaves_remainder(call, int64_t{2}, 0); }},
    {"false", is_boolean<false>},
    {"float", is_kind<Kind::real>},
    {"integer", is_kind<Kind::integer>},
    {"iterable", is_kind<Kind::undefined, Kind::text, Kind::list, Kind::dict>},
    {"mapping", is_kind<Kind::dict>},
    {"none", is_kind<Kind::none>},
    {"number", is_kind<Kind::boolean, Kind::integer, Kind::real>},
    {"odd", [](const Call& call) { return leaves_remainder(call, int64_t{2}, 1); }},
    {"sameas",
     [](const Call& call) -> Value {
       return call.subject.is(call.argument(0).kind()) && equal(call.context, call.subject, call.argument(0));
     }},
    {"sequence", is_kind<Kind::undefined, Kind::text, Kind::list, Kind::dict>},
    {"string", is_kind<Kind::text>},
    {"true", is_boolean<true>},
    {"undefined", is_kind<Kind::undefined>},
});

// A comparison is also a test, under its symbol or its name.
constexpr auto kComparisons = std::to_array<std::pair<std::string_view, std::string_view>>({{"==", "eq"},
                                                                                            {"==", "equalto"},
                                                                                            {"!=", "ne"},
                                                                                            {"<", "lt"},
                                                                                            {"<", "lessthan"},
                                                                                            {"<=", "le"},
                                                                                            {">", "gt"},
                                                                                            {">", "greaterthan"},
                                                                                            {">=", "ge"},
                                                                                            {"in", "in"}});

}  // namespace

Builtin find_builtin(std::span<const NamedBuiltin> table, std::string_view name) {
  for (const NamedBuiltin& builtin : table) {
    if (builtin.name == name) return builtin.run;
  }
  return nullptr;
}

Builtin find_method(Kind kind, std::string_view name) {
  if (kind == Kind::text) return find_builtin(kTextMethods, name);
  return kind == Kind::dict ? find_builtin(kDictMethods, name) : nullptr;
}

Builtin find_global(std::string_view name) { return find_builtin(kGlobals, name); }

bool apply_test(std::string_view name, const Call& call) {
  if (const Builtin test = find_builtin(kTests, name)) return test(call).truthy();
  for (const auto& [symbol, word] : kComparisons) {
    if (name == symbol || name == word) return compare(call.context, symbol, call.subject, call.argument(0));
  }
  fail("the test '{}' is not supported", printable(name));
}

}  // namespace tidepool::jinja
