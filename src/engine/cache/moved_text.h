#pragma once

#include <vector>

#include "engine/cache/memory_cache.h"
#include "engine/job.h"
#include "plan/settings.h"

namespace tidepool {

bool may_move_text(Runner& runner, const Job& job);

// What choose_recomputed() would like to have free before the job's next `rows`, which is mostly nothing.
Room room_to_weigh(Runner& runner, const ReuseRules& rules, const Job& job, int rows);

// Marks, once, the share of the whole prompt that cacheblend computes: seams, anchored passages, and then the tokens
// that the prompt's end attends to most while all are stale. It runs steps of its own, so no other step may be open. If
// the next `rows` end the prompt it leaves this to reuse_moved_text(), which then moves the text only once.
void choose_recomputed(Runner& runner, MemoryCache& cache, const ReuseRules& rules, Job& job, int rows);

// Fills a job's next `rows` prompt tokens from cached text that stood elsewhere, as far as there is any. Returns the
// spans that remain to be computed, of which the last ends where the rows do.
std::vector<SequenceInput> reuse_moved_text(Runner& runner, MemoryCache& cache, const ReuseRules& rules, Job& job,
                                            int rows);

}  // namespace tidepool
