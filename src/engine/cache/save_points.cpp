#include "engine/cache/save_points.h"

#include <algorithm>
#include <set>

namespace tidepool {
namespace {

constexpr int kFewBorders = 8;

}  // namespace

std::vector<int> choose_save_points(const Request& request, int start, int branch, int interval) {
  // If the same prompt comes again, its last token must be computed for the logits.
  const int last = static_cast<int>(request.prompt.size()) - (request.background ? 0 : 1);
  const int stable = request.stable_tokens > 0 ? std::min(request.stable_tokens, last) : last;
  std::set<int> points = {start, std::max(start, stable)};
  const auto add = [&](int point, int gap_after) {
    const auto next = points.lower_bound(point);
    if (point <= start || next == points.end()) return;
    if (*next - point >= gap_after && point - *std::prev(next) >= kWorthSaving) points.insert(point);
  };
  add(request.system_tokens, 1);
  add(branch, 1);
  const bool few = std::ranges::count_if(request.borders, [&](int border) { return border > start; }) <= kFewBorders;
  const int widest_gap = few ? kWorthSaving : std::max(kWorthSaving, interval / 2);
  for (size_t i = request.borders.size(); i-- > 0;)
    add(request.borders[i], std::clamp((stable - request.borders[i]) / 2, kWorthSaving, widest_gap));
  for (int point = (start / interval + 1) * interval; point < stable; point += interval) add(point, interval / 4);
  return {std::next(points.begin()), points.end()};
}

}  // namespace tidepool
