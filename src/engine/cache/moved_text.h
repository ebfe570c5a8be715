#pragma once

#include <vector>

#include "engine/cache/memory_cache.h"
#include "engine/job.h"
#include "engine/settings.h"

namespace tidepool {

// Fills a job's next `rows` prompt tokens from cached text that stood elsewhere, as far as there is any. Returns the
// spans that remain to be computed, of which the last ends where the rows do.
std::vector<Extension> reuse_moved_text(Runner& runner, MemoryCache& cache, const CacheSettings& settings, Job& job,
                                        int rows);

}  // namespace tidepool
