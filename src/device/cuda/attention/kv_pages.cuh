#pragma once

#include <type_traits>

#include "base/arithmetic.h"
#include "device/attention_ops.h"
#include "device/cuda/runtime/context.cuh"
#include "device/cuda/runtime/intrinsics.cuh"

// Where rows and pages are. Only copies and next_row(), which lets no kernel start early, write a batch and the chunk
// tables, so a kernel may look things up in them ahead of wait_for_earlier_kernels().
namespace tidepool::cuda {

struct RowPlace {
  int sequence;
  int position;
  int stored;  // the index of its own key and value
  int start;   // of its span
  uint64_t hidden;
};

__device__ inline RowPlace locate_row(const Batch& batch, int row) {
  const Row& own = batch.rows[row];
  const Span& span = batch.spans[own.span];
  return {span.sequence, own.position, span.start + row - span.first_row, span.start, own.hidden};
}

__device__ inline int chunk_id(const KvLayer& kv, int sequence, int chunk) {
  return kv.tables.ids[sequence * kv.chunks_per_sequence + chunk];
}

// Within the layer's part of its chunk.
__device__ inline int page_offset(const AttentionShape& shape, int kv_head, int page) {
  return (kv_head * kChunkPages + page % kChunkPages) * shape.page_bytes();
}

__device__ inline std::byte* page_backing(const KvLayer& kv, int sequence, int kv_head, int page) {
  return kv.tables.backings[chunk_id(kv, sequence, page / kChunkPages)].data + kv.offset +
         page_offset(kv.shape, kv_head, page);
}

// Returns visit(std::integral_constant<int, head_size>).
template <typename Visit>
auto with_head_size(int head_size, const Visit& visit) {
  if (head_size == 64) return visit(std::integral_constant<int, 64>{});
  if (head_size == 128) return visit(std::integral_constant<int, 128>{});
  if (head_size == 256) return visit(std::integral_constant<int, 256>{});
  return visit(std::integral_constant<int, 512>{});
}

}  // namespace tidepool::cuda
