#pragma once

#include "device/draft_ops.h"
#include "engine/draft/draft.h"

namespace tidepool {

// The tree of the `count` likeliest paths, if positions are independent (DDTree, arXiv 2604.12989). Each level holds
// the candidates for one position, the likeliest first.
Draft build_tree(Token anchor, std::span<const std::vector<DraftCandidate>> levels, int count);

}  // namespace tidepool
