#include "text/schema/number_rule.h"

#include <fmt/core.h>

#include <array>
#include <charconv>
#include <cmath>
#include <optional>
#include <string>

namespace tidepool::schema {
namespace {

constexpr size_t kLongestNumber = 308;  // one with more digits may not be a double
constexpr int kLargestExponent = 324;
constexpr Number kRounding = 4e-16L;  // of a quotient of doubles

// Empty if no double is near it.
std::optional<Number> read_double(std::string_view text) {
  double value = 0;
  if (std::from_chars(text.data(), text.data() + text.size(), value).ec != std::errc()) return {};
  return value;
}

Number read_integer(std::string_view digits) {
  Number value = 0;
  for (const char digit : digits) value = value * 10 + (digit - '0');
  return value;
}

// The shortest decimal that stands for a double, as digits and a power of ten.
std::pair<uint64_t, int> shortest_decimal(double value) {
  std::array<char, 32> text{};
  std::to_chars(text.data(), text.data() + text.size() - 1, std::abs(value), std::chars_format::scientific);
  uint64_t digits = 0;
  int power = 1;
  const char* at = text.data();
  for (; *at != 'e'; ++at) {
    if (*at == '.') continue;
    digits = digits * 10 + (*at - '0');
    --power;
  }
  return {digits, power + std::atoi(at + 1)};
}

}  // namespace

bool is_multiple(Number value, Number step) {
  if (value == 0 || std::trunc(step) == step) return std::fmod(value, step) == 0;
  auto [rest, power] = shortest_decimal(static_cast<double>(value));
  const auto [divisor, divisor_power] = shortest_decimal(static_cast<double>(step));
  if (power < divisor_power) return false;
  for (rest %= divisor; power > divisor_power; --power) rest = rest * 10 % divisor;
  return rest == 0;
}

// The parts of the start of a JSON number.
struct NumberRule::Spelling {
  explicit Spelling(std::string_view text) {
    const auto take = [&](std::string_view any) {
      const bool found = !text.empty() && any.find(text.front()) != std::string_view::npos;
      if (found) text.remove_prefix(1);
      return found;
    };
    const auto digits = [&] {
      const std::string_view run(text.begin(), std::ranges::find_if(text, [](char c) { return c < '0' || c > '9'; }));
      text.remove_prefix(run.size());
      return run;
    };
    negative = take("-");
    magnitude = text;
    whole = digits();
    if (!whole.empty() && take(".")) fraction = digits();
    mantissa = magnitude.substr(0, magnitude.size() - text.size());
    if (!whole.empty() && fraction != "" && take("eE")) {
      exponent_sign = take("-") ? -1 : take("+") ? 1 : 0;
      exponent = digits();
    }
    sound = text.empty() && (whole.size() < 2 || whole.front() != '0') && exponent.value_or("").size() <= 3;
  }

  bool negative;
  std::string_view magnitude;  // all but the sign
  std::string_view mantissa;
  std::string_view whole;
  std::optional<std::string_view> fraction;
  std::optional<std::string_view> exponent;
  int exponent_sign = 0;
  bool sound;
};

NumberRule::NumberRule(Numbers range, Number step, bool integer) : range_(range), step_(step), integer_(integer) {
  if (integer) {
    range_ = {std::ceil(range.least), std::floor(range.most)};
  } else if (step != 0) {
    // An exclusive bound lies just inside a double, closer than has_value() can see.
    const auto is_excluded = [&](Number bound) {
      const Number near = static_cast<double>(bound);
      return std::isfinite(near) && !range.holds(near) && is_multiple(near, step);
    };
    if (is_excluded(range.least)) range_.least += step / 2;
    if (is_excluded(range.most)) range_.most -= step / 2;
  }
}

bool NumberRule::has_value(Numbers range, Number below) const {
  if (range.empty() || range.least >= below) return false;
  if (step_ == 0 || range.least == Numbers().least) return true;
  const Number slack = integer_ ? 0 : kRounding;
  const auto steps = [&](Number value, int side) { return value / step_ + side * slack * std::abs(value / step_); };
  const Number first = std::ceil(steps(range.least, -1));
  return first <= steps(range.most, 1) && (below == Numbers().most || first < steps(below, -1));
}

bool NumberRule::exponent_can_fit(const Spelling& spelling, const Numbers& range) const {
  const auto fits = [&](int exponent) {
    const std::optional<Number> value = read_double(fmt::format("{}e{}", spelling.mantissa, exponent));
    return value && range.holds(*value) && (step_ == 0 || is_multiple(*value, step_));
  };
  const std::string_view digits = *spelling.exponent;
  const bool may_fall = spelling.exponent_sign < 0 || (spelling.exponent_sign == 0 && digits.empty());
  auto first = static_cast<int>(read_integer(digits));
  for (int size = static_cast<int>(digits.size()), count = 1; size <= 3; ++size, first *= 10, count *= 10) {
    for (int exponent = first; exponent < first + count && exponent <= kLargestExponent; ++exponent) {
      if ((spelling.exponent_sign >= 0 && fits(exponent)) || (may_fall && fits(-exponent))) return true;
    }
  }
  return false;
}

bool NumberRule::admits_start(std::string_view text) const {
  const Spelling spelling(text);
  if (!spelling.sound || text.size() > kLongestNumber || (integer_ && (spelling.fraction || spelling.exponent)))
    return false;
  const Numbers range = spelling.negative ? Numbers{-range_.most, -range_.least} : range_;  // of the magnitude
  const auto has_between = [&](Number from, Number below) {
    return has_value({std::max(from, range.least), range.most}, below);
  };
  if (spelling.exponent) return exponent_can_fit(spelling, range);
  if (range_ == Numbers() && step_ == 0) return true;
  if (spelling.whole.empty()) return range.most > 0 && has_between(0, Numbers().most);
  if (spelling.fraction) {
    const std::string digits(spelling.mantissa);
    const Number from = read_double(digits + "0").value_or(0);
    return (!spelling.fraction->empty() && admits(text)) ||
           has_between(from, read_double(digits + "999999999999999999999").value_or(0));
  }
  Number from = read_integer(spelling.whole);
  if (from == 0) return has_between(0, 1);
  Number below = from + 1;
  for (size_t size = text.size(); size <= kLongestNumber && from <= range.most; ++size, from *= 10, below *= 10) {
    if (has_between(from, std::max(below, std::nextafter(from, Numbers().most)))) return true;
  }
  return false;
}

bool NumberRule::admits(std::string_view text) const {
  const Spelling spelling(text);
  if (spelling.whole.empty() || spelling.fraction == "" || spelling.exponent == "") return false;
  const std::optional<Number> magnitude =
      spelling.fraction || spelling.exponent ? read_double(spelling.magnitude) : read_integer(spelling.whole);
  return magnitude && range_.holds(spelling.negative ? -*magnitude : *magnitude) &&
         (step_ == 0 || is_multiple(*magnitude, step_));
}

}  // namespace tidepool::schema
