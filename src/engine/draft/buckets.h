#pragma once

#include <array>

namespace tidepool {

// The sizes of step that drafts keep to. A GPU records a graph for each, and the larger fill the tiles of its products.
inline constexpr std::array kRowBuckets = {1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48};

}  // namespace tidepool
