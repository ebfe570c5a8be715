#include "device/cuda/attention/attention.cuh"
#include "device/cuda/attention/kv_codecs.cuh"
#include "device/cuda/attention/kv_pages.cuh"
#include "device/cuda/attention/kv_rotation.cuh"

// A lane holds an octet of one head. A row's warps take its queries, then its keys, then its values.
namespace tidepool::cuda {
namespace {

constexpr int kWarps = 8;

constexpr int warps_for(int heads, int head_size) { return ceil_div(heads * head_size, kWarpValues); }

// Whole revolutions are dropped in double precision: a float angle is 0.01 off at position 262,144.
__device__ float2 cosine_and_sine(const Rope& rope, int pair, int position) {
  const double turns = rope.turns[pair] * position;
  float2 angle;
  sincospif(2 * static_cast<float>(turns - rint(turns)), &angle.y, &angle.x);
  return {angle.x * rope.magnitude, angle.y * rope.magnitude};
}

__device__ void sync_head(int size) { size > kWarpValues ? sync_warp_pair() : sync_warp(); }

__device__ float inverse_rms(const AppendArgs& args, const float (&values)[kOctet]) {
  const int size = args.kv.shape.head_size;
  float squares = 0;
#pragma unroll
  for (const float value : values) squares += value * value;
  return rsqrtf(sum_over_head(squares, size) / size + args.epsilon);
}

// Norm and RoPE. Pairs meet in `exchange`, the head's place in shared memory.
__device__ void normalize_and_rope(const AppendArgs& args, bool norms, const float (&weights)[kOctet],
                                   const float2* angles, float* exchange, int dimension, float (&values)[kOctet]) {
  if (norms) {
    const float inverse = inverse_rms(args, values);
#pragma unroll
    for (int i = 0; i < kOctet; ++i) values[i] *= inverse * weights[i];
  }
#pragma unroll
  for (int i = 0; i < kOctet; ++i) exchange[dimension + i] = values[i];
  sync_head(args.kv.shape.head_size);
  const int pairs = args.rope.dimensions / 2;
  const int distance = args.rope.adjacent ? 1 : pairs;
#pragma unroll
  for (int i = 0; i < kOctet; ++i) {
    const int own = dimension + i;
    const bool second = args.rope.adjacent ? i % 2 == 1 : own >= pairs;
    const int first = second ? own - distance : own;
    if (own < args.rope.dimensions) {
      const float2 angle = angles[args.rope.adjacent ? first / 2 : first];
      values[i] = values[i] * angle.x + (second ? exchange[first] : -exchange[first + distance]) * angle.y;
    }
  }
}

__global__ void __launch_bounds__(kWarps* kWarpSize) append_rows(const AppendArgs args) {
  __shared__ float2 angles[kWarpValues];
  __shared__ float exchange[kWarps * kWarpValues];
  let_next_kernel_start();
  const AttentionShape& shape = args.kv.shape;
  const int size = shape.head_size;
  const int row = blockIdx.x;

  const int query_warps = warps_for(shape.heads, size);
  const int kv_warps = warps_for(shape.kv_heads, size);
  const int warp = blockIdx.y * kWarps + warp_index();
  const bool is_query = warp < query_warps;
  const bool is_value = warp >= query_warps + kv_warps;
  const int at =
      (warp - (is_query ? 0 : query_warps) - (is_value ? kv_warps : 0)) * kWarpValues + lane_index() * kOctet;
  const int head = min(at / size, (is_query ? shape.heads : shape.kv_heads) - 1);  // spare lanes repeat the last head
  const int dimension = at % size;

  float weights[kOctet] = {};
  const float* norm = is_query ? args.query_norm : args.key_norm;
  if (norm != nullptr) load_floats(norm + dimension, weights);
  float centre[kOctet] = {};
  if (args.key_offset != nullptr && !is_query && head >= 0)
    load_floats(args.key_offset + head * size + dimension, centre);
  const RowPlace place = locate_row(args.batch, row);
  if (threadIdx.x < args.rope.dimensions / 2)
    angles[threadIdx.x] = cosine_and_sine(args.rope, threadIdx.x, place.position);
  std::byte* page = is_query ? nullptr : page_backing(args.kv, place.sequence, head, place.stored / kPageTokens);
  __syncthreads();
  wait_for_earlier_kernels();
  if (warp >= query_warps + 2 * kv_warps) return;

  const Projections& in = args.projections;
  const int offset = is_query ? head * in.query_stride(shape)
                              : (is_value ? in.values_offset(shape) : in.keys_offset(shape)) + head * size;
  float values[kOctet];
  load_floats(in.data + static_cast<size_t>(row) * in.row_size(shape) + offset + dimension, values);
  if (!is_value) {
    normalize_and_rope(args, norm != nullptr, weights, angles, exchange + threadIdx.x * kOctet - dimension, dimension,
                       values);
#pragma unroll
    for (int i = 0; i < kOctet; ++i) values[i] -= centre[i];
  } else if (args.norms_values) {
    const float inverse = inverse_rms(args, values);
#pragma unroll
    for (float& value : values) value *= inverse;
  }
  if (!is_value || shape.rotates_values()) rotate(size, dimension, is_query ? args.score_scale : 1, values);
  if (is_query) {
    auto* out =
        reinterpret_cast<float4*>(args.queries + (static_cast<size_t>(row) * shape.heads + head) * size + dimension);
    out[0] = {values[0], values[1], values[2], values[3]};
    out[1] = {values[4], values[5], values[6], values[7]};
    return;
  }
  write_octet(is_value ? shape.values() : shape.keys(), page + (is_value ? shape.keys().bytes() : 0),
              place.stored % kPageTokens, dimension, values);
}

}  // namespace

void Attention::append(const AppendArgs& args) {
  const AttentionShape& shape = args.kv.shape;
  const int warps = warps_for(shape.heads, shape.head_size) + 2 * warps_for(shape.kv_heads, shape.head_size);
  context_.launch(append_rows, {dim3(args.batch.row_count, ceil_div(warps, kWarps)), kWarps * kWarpSize}, args);
}

}  // namespace tidepool::cuda
