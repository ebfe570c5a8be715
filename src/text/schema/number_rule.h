#pragma once

#include <string_view>

#include "text/schema/bounds.h"

namespace tidepool::schema {

// In decimal, so that 19.99 is a multiple of 0.01.
bool is_multiple(Number value, Number step);

// The spellings of the numbers in a range. An integer has neither a point nor an exponent.
class NumberRule {
 public:
  NumberRule() = default;
  // A `step` of 0 is none.
  NumberRule(Numbers range, Number step, bool integer);

  bool empty() const { return !has_value(range_, Numbers().most); }
  // Whether `text` can grow into such a number, given that all but its last character can. No exponent is counted on
  // before it begins: with a maximum of 10, a model that wants 500 is stopped at 5 and not left to write 500e-2.
  bool admits_start(std::string_view text) const;
  // Takes a start that is admitted.
  bool admits(std::string_view text) const;

 private:
  struct Spelling;

  bool has_value(Numbers range, Number below) const;
  bool exponent_can_fit(const Spelling& spelling, const Numbers& range) const;

  Numbers range_;
  Number step_ = 0;
  bool integer_ = false;
};

}  // namespace tidepool::schema
