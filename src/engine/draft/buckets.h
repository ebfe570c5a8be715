#pragma once

#include <array>
#include <span>

#include "engine/draft/draft.h"

namespace tidepool {

// The sizes of step that drafts keep to. A GPU records a graph for each, and the larger fill the tiles of its products.
inline constexpr std::array kRowBuckets = {1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48};

// Drops the last candidates of the longest drafts, until the rows of their step are a bucket's. Padding instead would
// spend rows on nothing.
void cut_to_bucket(std::span<Draft> drafts);

}  // namespace tidepool
