#pragma once

#include "device/cuda/recurrent/delta.cuh"
#include "device/cuda/runtime/half_range.cuh"

// The algebra of delta_prefill.cu on tensor cores, which drafts share.
namespace tidepool::cuda {

inline constexpr int kTile = 16;
inline constexpr int kHeadTiles = kDeltaHead / kTile;
// Nothing is left below this anyway, and differences of small sums keep their digits.
inline constexpr float kLeastLogKeep = -30;

// A 16 x 16 tile of sums, as a lane holds it.
struct Sums {
  float at[2][4] = {};

  __device__ float& operator[](int i) { return at[i / 4][i % 4]; }
  __device__ static int row(int i) { return threadIdx.x % kWarpSize / 4 + i % 4 / 2 * 8; }
  __device__ static int column(int i) { return threadIdx.x % 4 * 2 + i % 2 + i / 4 * 8; }

  __device__ void add_product(const uint32_t (&a)[4], const uint32_t (&b)[4]) {
    mma(at[0], a, b[0], b[1]);
    mma(at[1], a, b[2], b[3]);
  }
  // As the left operand of a later product.
  __device__ void round(uint32_t (&a)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) a[i] = pack_halves(at[i / 2][i % 2 * 2], at[i / 2][i % 2 * 2 + 1]);
  }
};
inline constexpr int kLaneSums = 8;

// A chunk's rows in shared memory, padded so that eight of them fall in different banks.
template <int kRows, int kColumns>
struct alignas(16) SharedRows {
  half at[kRows][kColumns + 8];

  // The tile at (row, column), counted in tiles, as an operand of Sums::add_product.
  __device__ void left(uint32_t (&a)[4], int row, int column) const { load_matrices(a, rows_first(row, column)); }
  __device__ void right(uint32_t (&b)[4], int row, int column) const {
    load_matrices_transposed(b, rows_first(row, column));
  }
  __device__ void right_transposed(uint32_t (&b)[4], int row, int column) const {
    const int lane = lane_index();
    load_matrices(b, &at[row * kTile + lane / 16 * 8 + lane % 8][column * kTile + lane / 8 % 2 * 8]);
  }
  __device__ const half* rows_first(int row, int column) const {
    return &at[row * kTile + lane_index() % 16][column * kTile + lane_index() / 16 * 8];
  }
};

// sums += left * lower'
template <int kTiles>
__device__ void add_causal_product(Sums (&sums)[kTiles], const Sums (&left)[kTiles],
                                   const SharedRows<kTiles * kTile, kTiles * kTile>& lower) {
#pragma unroll
  for (int j = 0; j < kTiles; ++j) {
    uint32_t a[4], b[4];
    left[j].round(a);
#pragma unroll
    for (int i = j; i < kTiles; ++i) {
      lower.right_transposed(b, i, j);
      sums[i].add_product(a, b);
    }
  }
}

// Calls visit(tile, element, column) for each of a lane's sums.
template <int kTiles, typename Visit>
__device__ void for_each_sum(Visit visit) {
#pragma unroll
  for (int i = 0; i < kTiles * kLaneSums; ++i)
    visit(i / kLaneSums, i % kLaneSums, i / kLaneSums * kTile + Sums::column(i % kLaneSums));
}

template <int kTiles>
__device__ float largest_of(Sums (&sums)[kTiles]) {
  float largest = 0;
  for_each_sum<kTiles>([&](int tile, int e, int) { largest = fmaxf(largest, fabsf(sums[tile][e])); });
  return largest;
}

template <int kTiles>
__device__ void multiply(Sums (&sums)[kTiles], float factor) {
  for_each_sum<kTiles>([&](int tile, int e, int) { sums[tile][e] *= factor; });
}

// A chunk is linear in V and S together, so a warp may divide its part of both by this. A row adds at most its value's
// square to the squared length of a column of S, so with 128 keys and 64 rows nothing grows sixteenfold.
__device__ inline float chunk_scale(float lanes_largest) { return half_scale(16 * warp_max(lanes_largest)); }

struct KeyProducts {
  Sums qk, kk;
};

// One tile of Q K' and of K K'.
template <int kRows>
__device__ KeyProducts multiply_by_keys(const SharedRows<kRows, kDeltaHead>& q, const SharedRows<kRows, kDeltaHead>& k,
                                        int row, int column) {
  KeyProducts products;
#pragma unroll
  for (int depth = 0; depth < kHeadTiles; ++depth) {
    uint32_t queries[4], keys[4], earlier[4];
    q.left(queries, row, depth);
    k.left(keys, row, depth);
    k.right_transposed(earlier, column, depth);
    products.qk.add_product(queries, earlier);
    products.kk.add_product(keys, earlier);
  }
  return products;
}

// Turns a warp's 16 columns of V into U, and adds O to `reads`. All is transposed, with the values as rows: each
// product's sums are then the next one's left operand, and never leave the registers.
// state(depth, a) gives a tile of the state.
template <int kTiles, typename State>
__device__ void read_chunk(const SharedRows<kTiles * kTile, kDeltaHead>& q,
                           const SharedRows<kTiles * kTile, kDeltaHead>& k,
                           const SharedRows<kTiles * kTile, kTiles * kTile>& t,
                           const SharedRows<kTiles * kTile, kTiles * kTile>& p, const float* kept, const State& state,
                           Sums (&values)[kTiles], Sums (&reads)[kTiles]) {
  Sums recalled[kTiles];
#pragma unroll
  for (int depth = 0; depth < kHeadTiles; ++depth) {
    uint32_t a[4], b[4];
    state(depth, a);
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      k.right_transposed(b, tile, depth);
      recalled[tile].add_product(a, b);
      q.right_transposed(b, tile, depth);
      reads[tile].add_product(a, b);
    }
  }
  for_each_sum<kTiles>([&](int tile, int e, int row) {
    recalled[tile][e] = values[tile][e] - kept[row] * recalled[tile][e];
    values[tile][e] = 0;
    reads[tile][e] *= kept[row];
  });
  add_causal_product(values, recalled, t);
  add_causal_product(reads, values, p);
}

}  // namespace tidepool::cuda
