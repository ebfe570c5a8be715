#include "device/cuda/attention/kv_codecs.cuh"
#include "device/cuda/attention/kv_pages.cuh"
#include "device/cuda/recall/reuse.cuh"

// A thread holds an octet of a head, so a block codes several keys at a time.
namespace tidepool::cuda {
namespace {

constexpr int kThreads = 8 * kWarpSize;

// Leaves what the code does not stand for.
__device__ void write_code(const AttentionShape& shape, int dimension, float (&values)[kOctet], uint8_t* index,
                           int code, bool stores) {
  const int size = shape.head_size;
  const HeadIndex layout = head_index(shape);
  float magnitude = 0, squares = 0, level_squares = 0, levels[kOctet] = {};
#pragma unroll
  for (const float value : values) magnitude += fabsf(value), squares += value * value;
  const float weight = sum_over_head(magnitude, size) * (first_plane_weight(shape.index_bits) / size);
  for (int plane = 0; plane < shape.index_bits; ++plane) {
    int signs = 0;
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      const bool positive = values[i] > levels[i] * weight;
      signs |= (positive ? 1 : 0) << i;
      levels[i] += positive ? plane_share(plane) : -plane_share(plane);
    }
    if (stores) index[code * layout.code_bytes() + (plane * size + dimension) / kOctet] = static_cast<uint8_t>(signs);
  }
#pragma unroll
  for (const float level : levels) level_squares += level * level;
  squares = sum_over_head(squares, size);
  const uint8_t scale = index_scale_byte(sqrtf(squares / sum_over_head(level_squares, size)));
  if (stores && dimension == 0) index[layout.scales_offset() + code] = scale;
#pragma unroll
  for (int i = 0; i < kOctet; ++i) values[i] -= levels[i] * index_scale(scale);
}

// Grid: (most KV heads, layers).
__global__ void __launch_bounds__(kThreads) index_chunk(const IndexKeysArgs args) {
  __shared__ float sums[kThreads * kOctet];
  begin_kernel();
  const IndexedLayer layer = args.layers[blockIdx.y];
  const AttentionShape& shape = layer.shape;
  if (blockIdx.x >= shape.kv_heads) return;
  const int size = shape.head_size;
  const int dimension = threadIdx.x * kOctet % size;
  const int first_token = threadIdx.x * kOctet / size, tokens_at_once = kThreads * kOctet / size;
  uint8_t* index = layer.index + args.id * chunk_index_bytes(shape) + blockIdx.x * head_index(shape).bytes();
  const auto read_key = [&](int token, float(&key)[kOctet]) {
    read_stored(shape.keys(), args.chunk + layer.offset + page_offset(shape, blockIdx.x, token / kPageTokens),
                token % kPageTokens, dimension, key);
  };

  float key[kOctet], centre[kOctet] = {}, rest[kOctet] = {};
  for (int token = first_token; token < kChunkTokens; token += tokens_at_once) {
    read_key(token, key);
#pragma unroll
    for (int i = 0; i < kOctet; ++i) centre[i] += key[i];
  }
#pragma unroll
  for (int i = 0; i < kOctet; ++i) sums[threadIdx.x * kOctet + i] = centre[i];
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kOctet; ++i) {
    for (int at = dimension + i; at < kThreads * kOctet; at += size) rest[i] += sums[at];
    centre[i] = rest[i] /= kChunkTokens;
  }
  for (int code = kChunkTokens; code < kChunkCodes; ++code)
    write_code(shape, dimension, rest, index, code, /*stores=*/first_token == 0);

  for (int token = first_token; token < kChunkTokens; token += tokens_at_once) {
    read_key(token, key);
#pragma unroll
    for (int i = 0; i < kOctet; ++i) key[i] -= centre[i] - rest[i];
    write_code(shape, dimension, key, index, token, /*stores=*/true);
  }
}

}  // namespace

void index_keys(const Context& context, const IndexKeysArgs& args) {
  context.launch(index_chunk, {dim3(args.most_kv_heads, args.layer_count), kThreads}, args);
}

}  // namespace tidepool::cuda
