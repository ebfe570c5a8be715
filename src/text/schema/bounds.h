#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <limits>

namespace tidepool::schema {

// Both ends are inside.
template <typename T, T Least(), T Most()>
struct Interval {
  T least = Least();
  T most = Most();

  bool holds(T value) const { return least <= value && value <= most; }
  bool empty() const { return least > most; }
  void narrow(const Interval& other) { *this = {std::max(least, other.least), std::min(most, other.most)}; }
  bool operator==(const Interval&) const = default;
};

// It holds every double and every integer of 64 bits.
using Number = long double;

using Counts = Interval<size_t, std::numeric_limits<size_t>::min, std::numeric_limits<size_t>::max>;
using Numbers = Interval<Number, std::numeric_limits<Number>::lowest, std::numeric_limits<Number>::max>;

}  // namespace tidepool::schema
