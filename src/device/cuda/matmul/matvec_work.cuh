#pragma once

#include "device/cuda/matmul/matvec.cuh"

// How a product with a few rows is divided. A band is a tile of weights for each warp of a block, which share the
// inputs. The stages of all bands form one line of units, which is cut evenly among the blocks.
namespace tidepool::cuda {

inline constexpr int kBandTiles = 16;
inline constexpr int kBandRows = kBandTiles * kTileRows;

struct BandProduct {
  PackedParts matrix;
  FewRows work;
  Gain gain;
  int first_bands[kMaxMatrixParts + 1];  // of each part, within a pass
  int step_bytes[kMaxMatrixParts];
  int stage_steps[kMaxMatrixParts];
  int bands;  // of a pass
  unsigned units;
  unsigned blocks;
  int slots;  // of the ring, where there is one
  int slot_bytes;

  __device__ int first_unit(int block) const { return units * block / blocks; }
  __device__ int block_of(int unit) const { return ((unit + 1) * blocks - 1) / units; }
  __device__ int part_of(int band) const {
    int part = 0;
    while (band >= first_bands[part + 1]) ++part;
    return part;
  }
  __device__ float* piece(int block, int band) const {
    return work.pieces + static_cast<size_t>(block + band) * work.pass_rows * kBandRows;
  }
};

// A block's run of units within one band.
struct Piece {
  __device__ Piece(const BandProduct& product, int first_unit, int end_unit) : band(first_unit / product.work.stages) {
    const int first_stage = first_unit - band * product.work.stages;
    const int pass = band / product.bands;
    const int index = product.part_of(band - pass * product.bands);
    const PackedPart& part = product.matrix.parts[index];
    const int first_tile = (band - pass * product.bands - product.first_bands[index]) * kBandTiles;
    stage_steps = product.stage_steps[index];
    const int tile_steps = ceil_div(product.matrix.inputs * stage_steps, kStageColumns);
    type = part.type;
    tiles = min(part.tiles() - first_tile, kBandTiles);
    step_bytes = product.step_bytes[index];
    tile_bytes = tile_steps * step_bytes;
    stages = min(product.work.stages - first_stage, end_unit - first_unit);
    steps = min(stages * stage_steps, tile_steps - first_stage * stage_steps);
    first_weights = part.data + static_cast<size_t>(first_tile) * tile_bytes + first_stage * stage_steps * step_bytes;
    inputs = product.work.inputs + (pass * product.work.stages + first_stage) * kStageEntries * product.work.pass_rows;
  }

  // Warps past the end of a part repeat its last tile.
  __device__ int own_tile() const { return min(warp_index(), tiles - 1); }
  __device__ const std::byte* weights(int tile) const { return first_weights + tile * tile_bytes; }

  int band;
  TensorType type;
  int tiles;
  int step_bytes;
  int tile_bytes;
  int stage_steps;
  int stages;
  int steps;  // a matrix may end half way through a stage
  const std::byte* first_weights;
  const uint4* inputs;
};

// Calls visit(piece) for each of the block's.
template <typename Visit>
__device__ __forceinline__ void for_each_piece(const BandProduct& product, const Visit& visit) {
  const int end = product.first_unit(blockIdx.x + 1);
  for (int unit = product.first_unit(blockIdx.x); unit < end;) {
    const Piece piece(product, unit, end);
    unit += piece.stages;
    visit(piece);
  }
}

// By each warp, for its tile.
template <int kMmas>
__device__ void store_sums(const BandProduct& product, const Piece& piece, const float (&sums)[kMmas][4]) {
  const float undo = layout_of(piece.type).scaling == Scaling::none ? 1 : product.gain.undo;
  float* out =
      product.piece(blockIdx.x, piece.band) + 2 * quad_lane() * kBandRows + warp_index() * kTileRows + quad_index();
#pragma unroll
  for (int i = 0; i < 4 * kMmas; ++i)
    out[(i / 4 * kMmaRows + i % 2) * kBandRows + i % 4 / 2 * kQuads] = sums[i / 4][i % 4] * undo;
}

}  // namespace tidepool::cuda
