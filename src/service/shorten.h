#pragma once

#include "engine/compress/compressor.h"
#include "service/query.h"

namespace tidepool::service {

// Compresses a query's prompt in place. Only what users and tools have said can change. `target` tells whether a raw
// prompt spells special tokens.
Compressed shorten(Query& query, Compressor& compressor, const Tokenizer& target,
                   CompressionRequest::UncachedBytes uncached_bytes = {});

}  // namespace tidepool::service
