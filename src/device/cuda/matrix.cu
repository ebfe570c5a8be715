#include "device/cuda/matrix.cuh"

#include <algorithm>

#include "base/assert.h"
#include "device/cuda/cuda_device.h"
#include "device/cuda/dense.cuh"
#include "device/cuda/weight_step.cuh"

// Packing weights on the GPU, and the ops that unpack whole rows.
namespace tidepool::cuda {
namespace {

constexpr size_t kUploadBytes = size_t{16} << 20;
constexpr int kStepsPerBlock = 4;

// One group of a row, as the file has it.
struct FileGroup {
  const uint8_t* block;  // for floats, the group's first value
  int index;             // within a block of 256

  __device__ uint32_t half_at(int offset) const { return *reinterpret_cast<const uint16_t*>(block + offset); }

  template <TensorType kType>
  __device__ uint32_t code(int i) const {
    constexpr WeightLayout kLayout = layout_of(kType);
    if constexpr (kType == TensorType::q8_0) {
      return block[2 + i] ^ 0x80;
    } else if constexpr (kType == TensorType::q6_k) {
      const int low = block[index / 4 * 64 + index % 2 * 32 + i] >> (index % 4 / 2 * 4) & 15;
      return low | (block[128 + index / 4 * 32 + i] >> (index % 4 * 2) & 3) << 4;
    } else if constexpr (kLayout.scaling == Scaling::k_affine) {
      const int low = block[(kLayout.bits == 5 ? 48 : 16) + index / 2 * 32 + i] >> (index % 2 * 4) & 15;
      return kLayout.bits == 5 ? low | (block[16 + i] >> index & 1) << 4 : low;
    } else {
      const uint8_t* high = block + (kLayout.has_offset() ? 4 : 2);
      const int low = high[4 * kLayout.high_bits() + i % 16] >> (i / 16 * 4) & 15;
      return kLayout.bits == 5 ? low | (high[i / 8] >> (i % 8) & 1) << 4 : low;
    }
  }

  // The 6-bit scale (which = 0) or minimum (which = 1) of any group of a Q4_K or Q5_K block.
  __device__ uint32_t six_bits(int group, int which) const {
    const uint8_t* packed = block + 4;
    if (group < 4) return packed[4 * which + group] & 63;
    return (packed[group + 4] >> (4 * which) & 15) | (packed[4 * which + group - 4] >> 6) << 4;
  }
};

template <TensorType kType>
__device__ void pack_codes(const FileGroup& group, uint32_t* words) {
  constexpr WeightLayout kLayout = layout_of(kType);
  if constexpr (kLayout.scaling == Scaling::none) {
    for (int i = 0; i < kLayout.bits; ++i) words[i] = reinterpret_cast<const uint32_t*>(group.block)[i];
  } else {
    for (int i = 0; i < kGroupColumns; ++i) {
      const uint32_t code = group.code<kType>(i);
      const int run = i / kRunColumns;
      const int pair = i % kRunColumns / 2;
      if constexpr (kLayout.bits == 8) {
        words[2 * run + pair % 2] |= code << (pair / 2 * 8 + i % 2 * 16);
      } else {
        words[run] |= (code & 15) << (4 * pair + i % 2 * 16);
        const uint32_t high = code >> 4 << (4 + pair % 2 * 4 + i % 2 * 16);
        if (high != 0) words[kLayout.high_word(run)] |= __funnelshift_l(high, high, kLayout.high_rotation(run, pair));
      }
    }
  }
}

// `group` is the lane's group in the step's first slice.
template <TensorType kType>
__device__ void pack_scales(const FileGroup& group, int side, Step<kType>& step) {
  constexpr WeightLayout kLayout = layout_of(kType);
  uint32_t* words = step.lane + kLayout.code_words();
  const auto put = [side](uint32_t& word, uint32_t bits) { word |= bits << (16 * side); };
  if constexpr (kLayout.scaling == Scaling::k_signed) {
    put(step.lone_quad, group.half_at(208));
    for (int slice = 0; slice < 2; ++slice)
      put(words[slice], group.half_at(192 + 8 * slice + 2 * group.index) ^ 0x8080);
  } else if constexpr (kLayout.scaling == Scaling::k_affine) {
    put(step.quad[0], group.half_at(0));
    put(step.quad[1], group.half_at(2) ^ 0x8000);  // minima are subtracted
    for (int t = 0; t < kQuadLanes; ++t)
      put(step.quad[2 + t / 2], (group.six_bits(4 + t, 1) | group.six_bits(4 + t, 0) >> 4 << 6) << (t % 2 * 8));
    const int t = group.index;
    put(words[0], group.six_bits(t, 0) | group.six_bits(t, 1) << 6 | (group.six_bits(4 + t, 0) & 15) << 12);
  } else if constexpr (kLayout.scaling != Scaling::none) {
    put(words[0], group.half_at(0));
    if constexpr (kLayout.has_offset()) put(words[1], group.half_at(2));
  }
}

// Each warp of these kernels takes one step of a tile. Returns false for warps past the last step.
__device__ bool find_step(const WeightLayout& layout, int inputs, int& index) {
  index = blockIdx.y * kStepsPerBlock + warp_index();
  return index < layout.steps(inputs);
}

Grid step_grid(int tiles, TensorType type, int inputs) {
  return {dim3(tiles, ceil_div(layout_of(type).steps(inputs), kStepsPerBlock)), kStepsPerBlock * kWarpSize};
}

template <TensorType kType>
__device__ void pack_step(Step<kType> step, const TensorView& file, const TypeInfo& info, std::byte* out,
                          int* largest) {
  constexpr WeightLayout kLayout = layout_of(kType);
  int index = 0;
  if (!find_step(kLayout, file.columns, index)) return;
  for (int side = 0; side < 2; ++side) {
    for (int slice = 0; slice < kLayout.slices(); ++slice) {
      const int64_t row = blockIdx.x * kTileRows + side * kQuads + quad_index();
      const int column = index * kLayout.columns() + slice * kSliceColumns + quad_lane() * kGroupColumns;
      if (row >= file.rows || column >= file.columns) continue;
      const int64_t block = (row * file.columns + column) / info.block_values;
      const FileGroup group{reinterpret_cast<const uint8_t*>(file.data) + block * info.block_bytes,
                            slice * kQuadLanes + quad_lane()};
      pack_codes<kType>(group, step.lane + (2 * slice + side) * kLayout.bits);
      if (slice == 0) pack_scales(group, side, step);
    }
  }
  step.store(out + blockIdx.x * kLayout.tile_bytes(file.columns) + index * kLayout.step_bytes());
  if constexpr (kLayout.scaling != Scaling::none) {
    float own = 0;
#pragma unroll
    for (int run = 0; run < step.kRuns; ++run) {
      const float2 sides = __half22float2(__habs2(step.factors(run)));
      own = fmaxf(own, fmaxf(sides.x, sides.y));
    }
    if (const int bits = __float_as_int(warp_max(own)); lane_index() == 0 && bits > *largest) atomicMax(largest, bits);
  }
}

// `largest` holds the bits of a float, the largest factor so far.
__global__ void pack_kernel(TensorView file, TypeInfo info, std::byte* out, int* largest) {
  wait_for_earlier_kernels();
  with_step(file.type, [&](auto step) { pack_step(step, file, info, out, largest); });
}

__global__ void expand_kernel(PackedPart part, int inputs, int first_row, int rows, half* out) {
  begin_kernel();
  const int tile = first_row / kTileRows + blockIdx.x;
  with_step(part.type, [&]<TensorType kType>(Step<kType> step) {
    constexpr WeightLayout kLayout = layout_of(kType);
    int index = 0;
    if (!find_step(kLayout, inputs, index)) return;
    step.load(part.data + tile * kLayout.tile_bytes(inputs) + index * kLayout.step_bytes());
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const int64_t row = tile * kTileRows + side * kQuads + quad_index() - first_row;
      if (row < 0 || row >= rows) continue;
      auto* runs = reinterpret_cast<uint4*>(out + row * padded_inputs(inputs) + index * kLayout.columns());
#pragma unroll
      for (int run = 0; run < step.kRuns; ++run) runs[run * kQuadLanes + quad_lane()] = step.halves(run, side);
    }
  });
}

__global__ void embed_kernel(PackedPart table, int inputs, const Row* rows, float scale, float* out) {
  begin_kernel();
  const Token token = rows[blockIdx.x].token;
  if (quad_index() != token % kQuads) return;
  with_step(table.type, [&]<TensorType kType>(Step<kType> step) {
    constexpr WeightLayout kLayout = layout_of(kType);
    int index = 0;
    if (!find_step(kLayout, inputs, index)) return;
    step.load(table.data + token / kTileRows * kLayout.tile_bytes(inputs) + index * kLayout.step_bytes());
    auto* pairs = reinterpret_cast<float2*>(out + static_cast<size_t>(blockIdx.x) * inputs);
#pragma unroll
    for (int i = 0; i < 4 * step.kRuns; ++i) {
      const int run = i / 4;
      const int column = index * kLayout.columns() + run / kGroupRuns * kSliceColumns + quad_lane() * kGroupColumns +
                         2 * i % kGroupColumns;
      const float2 pair = token % kTileRows < kQuads ? step.floats(run, 0, i % 4) : step.floats(run, 1, i % 4);
      if (column < inputs) pairs[column / 2] = {pair.x * scale, pair.y * scale};
    }
  });
}

size_t part_bytes(const TensorView& part) {
  constexpr size_t kAllocationGrain = 512;
  return round_up(ceil_div(part.rows, kTileRows) * layout_of(part.type).tile_bytes(part.columns), kAllocationGrain);
}

void pack(const Context& context, const TensorView& part, std::byte* out, int* largest) {
  const int batch = std::max(static_cast<int>(kUploadBytes / part.row_bytes()) / kTileRows, 1) * kTileRows;
  const Buffer staging = context.allocate(std::min(batch, part.rows) * part.row_bytes());
  for (int row = 0; row < part.rows; row += batch) {
    const TensorView rows{part.type, std::min(batch, part.rows - row), part.columns, staging.data()};
    TIDEPOOL_CUDA_CHECK(
        cudaMemcpyAsync(staging.data(), part.row(row), rows.bytes(), cudaMemcpyDefault, context.stream()));
    context.launch(pack_kernel, step_grid(ceil_div(rows.rows, kTileRows), part.type, part.columns), rows,
                   type_info(part.type), out + row / kTileRows * layout_of(part.type).tile_bytes(part.columns),
                   largest);
  }
}

}  // namespace

size_t matrix_bytes(const MatrixSource& source) {
  size_t bytes = 0;
  for (const TensorView& part : source.parts) bytes += part_bytes(part);
  return bytes;
}

PackedMatrix::PackedMatrix(const Context& context, const MatrixSource& source)
    : Matrix(source),
      storage_(context.allocate(matrix_bytes(source))),
      parts_{.inputs = source.inputs(),
             .outputs = source.outputs(),
             .gated = source.gated,
             .activation = source.activation} {
  TIDEPOOL_ASSERT(source.parts.size() <= kMaxMatrixParts && source.inputs() % kMatrixColumnMultiple == 0);
  const Buffer largest = context.allocate(sizeof(int));
  TIDEPOOL_CUDA_CHECK(cudaMemsetAsync(largest.data(), 0, sizeof(int), context.stream()));
  std::byte* data = storage_.data();
  int first_row = 0;
  for (const TensorView& part : source.parts) {
    pack(context, part, data, largest.data<int>());
    parts_.parts[parts_.count++] = {data, part.type, part.rows, first_row};
    data += part_bytes(part);
    first_row += part.rows;
  }
  TIDEPOOL_CUDA_CHECK(
      cudaMemcpyAsync(&parts_.largest_factor, largest.data(), sizeof(float), cudaMemcpyDefault, context.stream()));
  // Kernels that start early read weights before they wait.
  TIDEPOOL_CUDA_CHECK(cudaStreamSynchronize(context.stream()));
}

void expand_rows(const Context& context, const PackedPart& part, int inputs, int first_row, int rows, half* out) {
  const int tiles = ceil_div(first_row % kTileRows + rows, kTileRows);
  context.launch(expand_kernel, step_grid(tiles, part.type, inputs), part, inputs, first_row, rows, out);
}

void embed(const Context& context, const EmbedArgs& args) {
  const PackedParts& table = parts_of(args.table);
  TIDEPOOL_ASSERT(table.count == 1);
  if (args.batch.row_count == 0) return;
  context.launch(embed_kernel, step_grid(args.batch.row_count, table.parts[0].type, table.inputs), table.parts[0],
                 table.inputs, args.batch.rows, args.scale, args.out);
}

}  // namespace tidepool::cuda
