#include "text/jinja/operators.h"

#include <algorithm>
#include <cmath>

#include "text/jinja/printing.h"
#include "text/jinja/strings.h"

namespace tidepool::jinja {
namespace {

bool both(Kind kind, const Value& left, const Value& right) { return left.is(kind) && right.is(kind); }

double real_arithmetic(std::string_view symbol, double left, double right) {
  if (symbol == "+") return left + right;
  if (symbol == "-") return left - right;
  if (symbol == "*") return left * right;
  if (symbol == "/") return left / right;
  if (symbol == "**") return std::pow(left, right);
  double remainder = std::fmod(left, right);
  if (remainder != 0 && (remainder < 0) != (right < 0)) remainder += right;
  return symbol == "%" ? remainder : std::round((left - remainder) / right);
}

int64_t integer_arithmetic(std::string_view symbol, int64_t left, int64_t right) {
  int64_t result = 0;
  bool overflows = false;
  if (symbol == "+") {
    overflows = __builtin_add_overflow(left, right, &result);
  } else if (symbol == "-") {
    overflows = __builtin_sub_overflow(left, right, &result);
  } else if (symbol == "*") {
    overflows = __builtin_mul_overflow(left, right, &result);
  } else if (symbol == "**") {
    result = right == 0 ? 1 : integer_arithmetic("**", left, right / 2);
    overflows = __builtin_mul_overflow(result, result, &result) ||
                (right % 2 == 1 && __builtin_mul_overflow(result, left, &result));
  } else if (left == INT64_MIN && right == -1) {
    overflows = true;
  } else {
    const bool rounds_down = left % right != 0 && (left < 0) != (right < 0);
    result = symbol == "%" ? left % right + (rounds_down ? right : 0) : left / right - (rounds_down ? 1 : 0);
  }
  if (overflows) fail("an integer does not fit 64 bits");
  return result;
}

Value number_arithmetic(std::string_view symbol, const Value& left, const Value& right) {
  if ((symbol[0] == '/' || symbol == "%") && right.real() == 0) fail("division by zero");
  const bool stays_whole =
      left.is_whole() && right.is_whole() && symbol != "/" && (symbol != "**" || right.integer() >= 0);
  if (stays_whole) return integer_arithmetic(symbol, left.integer(), right.integer());
  return real_arithmetic(symbol, left.real(), right.real());
}

void extend(Context& context, List& list, const List& more) {
  context.spend(kStepWork, 1 + more.items.size());
  list.items.insert(list.items.end(), more.items.begin(), more.items.end());
}

Value repeat(Context& context, const Value& sequence, int64_t times) {
  if (sequence.is(Kind::text)) {
    TextBuilder out(context);
    for (int64_t i = 0; i < times; ++i) out.append(sequence.text());
    return out.take();
  }
  List list{.form = sequence.list().form};
  for (int64_t i = 0; i < times; ++i) extend(context, list, sequence.list());
  return list;
}

bool contains(Context& context, const Value& container, const Value& wanted) {
  if (container.is(Kind::undefined)) return false;
  if (container.is(Kind::dict)) return find_key(context, container.dict(), wanted) != nullptr;
  if (container.is(Kind::text)) {
    context.spend_on(container.text());
    return find_text(container.text().text(), wanted.text().text()) != std::string_view::npos;
  }
  return std::ranges::any_of(container.list().items, [&](const Value& item) { return equal(context, item, wanted); });
}

}  // namespace

Value arithmetic(Context& context, std::string_view symbol, const Value& left, const Value& right) {
  if (symbol == "~" || (symbol == "+" && both(Kind::text, left, right))) {
    TextBuilder out(context);
    out.append(to_text(context, left).text());
    out.append(to_text(context, right).text());
    return out.take();
  }
  if (left.is_number() && right.is_number()) return number_arithmetic(symbol, left, right);
  if (symbol == "+" && both(Kind::list, left, right)) {
    List list{.form = left.list().form};
    extend(context, list, left.list());
    extend(context, list, right.list());
    return list;
  }
  if (symbol == "*" && right.is_whole()) return repeat(context, left, right.integer());
  if (symbol == "*" && left.is_whole()) return repeat(context, right, left.integer());
  fail("'{}' does not apply to {} and {}", symbol, left.kind_name(), right.kind_name());
}

bool compare(Context& context, std::string_view symbol, const Value& left, const Value& right) {
  if (symbol == "==" || symbol == "!=") return equal(context, left, right) == (symbol == "==");
  if (symbol.ends_with("in")) return contains(context, right, left) == (symbol == "in");
  const bool is_strictly_so = symbol[0] == '<' ? less(context, left, right) : less(context, right, left);
  return is_strictly_so || (symbol.ends_with('=') && equal(context, left, right));
}

bool equal(Context& context, const Value& left, const Value& right) {
  context.spend(kStepWork);
  if (left.is_whole() && right.is_whole()) return left.integer() == right.integer();
  if (left.is_number() && right.is_number()) return left.real() == right.real();
  if (left.kind() != right.kind()) return false;
  switch (left.kind()) {
    case Kind::text:
      context.spend(std::min(left.text().size(), right.text().size()));
      return left.text().text() == right.text().text();
    case Kind::list:
      return left.list().form == right.list().form &&
             std::ranges::equal(left.list().items, right.list().items,
                                [&](const Value& a, const Value& b) { return equal(context, a, b); });
    case Kind::dict:
      return left.dict().size() == right.dict().size() && std::ranges::all_of(left.dict(), [&](const auto& entry) {
               const Value* other = find_key(context, right.dict(), entry.first);
               return other != nullptr && equal(context, entry.second, *other);
             });
    case Kind::name_space:
      return &left.name_space() == &right.name_space();
    default:
      return left.is_absent();
  }
}

bool less(Context& context, const Value& left, const Value& right) {
  context.spend(kStepWork);
  if (left.is_whole() && right.is_whole()) return left.integer() < right.integer();
  if (left.is_number() && right.is_number()) return left.real() < right.real();
  if (both(Kind::text, left, right)) {
    context.spend(std::min(left.text().size(), right.text().size()));
    return left.text().text() < right.text().text();
  }
  if (!both(Kind::list, left, right)) fail("{} and {} have no order", left.kind_name(), right.kind_name());
  const std::vector<Value>& first = left.list().items;
  const std::vector<Value>& second = right.list().items;
  for (size_t i = 0; i < std::min(first.size(), second.size()); ++i) {
    if (!equal(context, first[i], second[i])) return less(context, first[i], second[i]);
  }
  return first.size() < second.size();
}

const Value* find_key(Context& context, const Dict& dict, const Value& key) {
  for (const auto& [known, value] : dict) {
    if (equal(context, known, key)) return &value;
  }
  return nullptr;
}

void set_key(Context& context, Dict& dict, Value key, Value value) {
  for (auto& [known, old] : dict) {
    if (!equal(context, known, key)) continue;
    old = std::move(value);
    return;
  }
  dict.emplace_back(std::move(key), std::move(value));
}

}  // namespace tidepool::jinja
