#include "device/cuda/recall/reuse.cuh"

#include <algorithm>

#include "device/cuda/attention/kv_codecs.cuh"
#include "device/cuda/attention/kv_pages.cuh"
#include "device/cuda/attention/kv_rotation.cuh"

// A block has a thread for each octet of a head, and at least a warp. Lanes past a short head repeat it.
namespace tidepool::cuda {
namespace {

int head_threads(const AttentionShape& shape) { return std::max(shape.head_size / kOctet, kWarpSize); }
__device__ int lane_dimension(const AttentionShape& shape) { return threadIdx.x * kOctet % shape.head_size; }

// `source` is chunk id * kChunkTokens + token.
__device__ const std::byte* source_page(const KvLayer& kv, int source, int kv_head) {
  return kv.tables.backings[source / kChunkTokens].data + kv.offset +
         page_offset(kv.shape, kv_head, source / kPageTokens);
}

__device__ float head_dot(const float (&a)[kOctet], const float (&b)[kOctet], int head_size) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kOctet; ++i) sum += a[i] * b[i];
  return sum_over_head(sum, head_size);
}

__device__ bool ends_its_sequence(const Batch& batch, int row, int sequence) {
  return row + 1 == batch.row_count || batch.spans[batch.rows[row + 1].span].sequence != sequence;
}

// Grid: (rows, kv_heads). The row that fills a chunk sums it up.
__global__ void summarize_rows(const SummarizeArgs args) {
  begin_kernel();
  const AttentionShape& shape = args.kv.shape;
  const int size = shape.head_size;
  const int row = blockIdx.x;
  const int kv_head = blockIdx.y;
  if (args.batch.spans[args.batch.rows[row].span].kind == SpanKind::draft) return;
  const RowPlace place = locate_row(args.batch, row);
  if (args.last_queries != nullptr && ends_its_sequence(args.batch, row, place.sequence)) {
    const size_t row_size = shape.heads * size;
    const int group_size = shape.group() * size;
    for (int i = kv_head * group_size + threadIdx.x; i < (kv_head + 1) * group_size; i += blockDim.x)
      args.last_queries[place.sequence * row_size + i] = args.queries[row * row_size + i];
  }
  if ((place.stored + 1) % kChunkTokens != 0) return;

  const int id = chunk_id(args.kv, place.sequence, place.stored / kChunkTokens);
  const int dimension = lane_dimension(shape);
  float sum[kOctet] = {};
  for (int token = 0; token < kChunkTokens; ++token) {
    float key[kOctet];
    read_stored(shape.keys(), source_page(args.kv, id * kChunkTokens + token, kv_head), token % kPageTokens, dimension,
                key);
#pragma unroll
    for (int i = 0; i < kOctet; ++i) sum[i] += key[i];
  }
  const size_t at = (static_cast<size_t>(id) * shape.kv_heads + kv_head) * size + dimension;
  if (args.means != nullptr) *reinterpret_cast<uint4*>(args.means + at) = to_halves(sum, 1.0F / kChunkTokens);
  if (args.summaries == nullptr) return;
  const float squares = head_dot(sum, sum, size);
  const float scale = squares > 0 ? 127 * rsqrtf(squares) : 0;
#pragma unroll
  for (int i = 0; i < kOctet; ++i) args.summaries[at + i] = static_cast<int8_t>(__float2int_rn(sum[i] * scale));
}

// Grid: (chunks).
__global__ void score_summaries(const ScoreChunksArgs args) {
  begin_kernel();
  const AttentionShape& shape = args.kv.shape;
  const int size = shape.head_size;
  const int dimension = lane_dimension(shape);
  const size_t id = chunk_id(args.kv, args.sequence, blockIdx.x);
  float best = -1;
  for (int head = 0; head < shape.heads; ++head) {
    float query[kOctet], summary[kOctet];
    load_floats(args.last_queries + (static_cast<size_t>(args.sequence) * shape.heads + head) * size + dimension,
                query);
#pragma unroll
    for (int i = 0; i < kOctet; ++i)
      summary[i] = args.summaries[(id * shape.kv_heads + head / shape.group()) * size + dimension + i];
    const float lengths = sqrtf(head_dot(query, query, size)) * sqrtf(head_dot(summary, summary, size));
    const float product = head_dot(query, summary, size);
    best = fmaxf(best, lengths > 0 ? product / lengths : 0);
  }
  if (threadIdx.x == 0) args.scores[blockIdx.x] = args.accumulate ? args.scores[blockIdx.x] + best : best;
}

// Grid: (rows, blocks that cover all KV heads). Spare lanes repeat the last head.
__global__ void read_tokens(const ReadRowsArgs args) {
  begin_kernel();
  const AttentionShape& shape = args.kv.shape;
  const int size = shape.head_size;
  const int first = (blockIdx.y * blockDim.x + threadIdx.x) * kOctet;
  const int kv_head = min(first / size, shape.kv_heads - 1);
  const int dimension = first % size;
  const int source = args.sources[blockIdx.x];
  const std::byte* page = source_page(args.kv, source, kv_head);

  float key[kOctet], value[kOctet], centre[kOctet] = {};
  read_stored(shape.keys(), page, source % kPageTokens, dimension, key);
  read_stored(shape.values(), page + shape.keys().bytes(), source % kPageTokens, dimension, value);
  rotate_back(size, dimension, key);
  if (shape.rotates_values()) rotate_back(size, dimension, value);
  const int at = kv_head * size + dimension;
  if (args.key_offset != nullptr) load_floats(args.key_offset + at, centre);

  float* row = args.out + static_cast<size_t>(blockIdx.x) * 2 * shape.kv_heads * size;
#pragma unroll
  for (int i = 0; i < kOctet; ++i) key[i] += centre[i];
#pragma unroll
  for (int i = 0; i < kOctet; i += 4) {
    *reinterpret_cast<float4*>(row + at + i) = {key[i], key[i + 1], key[i + 2], key[i + 3]};
    *reinterpret_cast<float4*>(row + shape.kv_heads * size + at + i) = {value[i], value[i + 1], value[i + 2],
                                                                        value[i + 3]};
  }
}

}  // namespace

void summarize(const Context& context, const SummarizeArgs& args) {
  context.launch(summarize_rows, {dim3(args.batch.row_count, args.kv.shape.kv_heads), head_threads(args.kv.shape)},
                 args);
}

void score_chunks(const Context& context, const ScoreChunksArgs& args) {
  if (args.chunks > 0) context.launch(score_summaries, {dim3(args.chunks), head_threads(args.kv.shape)}, args);
}

void read_rows(const Context& context, const ReadRowsArgs& args) {
  const int octets = args.kv.shape.kv_heads * args.kv.shape.head_size / kOctet;
  const int threads = std::min(round_up(octets, kWarpSize), 4 * kWarpSize);
  if (args.rows > 0) context.launch(read_tokens, {dim3(args.rows, ceil_div(octets, threads)), threads}, args);
}

}  // namespace tidepool::cuda
