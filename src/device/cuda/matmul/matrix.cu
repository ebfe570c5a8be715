#include "device/cuda/matmul/matrix.cuh"

#include "base/assert.h"
#include "device/cuda/dense.cuh"
#include "device/cuda/matmul/packer.cuh"
#include "device/cuda/matmul/weight_step.cuh"

// Matrices, and the ops that unpack whole rows.
namespace tidepool::cuda {
namespace {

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

}  // namespace

size_t matrix_bytes(const MatrixSource& source) {
  size_t bytes = 0;
  for (const TensorView& part : source.parts) bytes += packed_bytes(part);
  return bytes;
}

PackedMatrix::PackedMatrix(const Context& context, const MatrixSource& source, std::byte* place)
    : Matrix(source),
      storage_(context.allocate(place == nullptr ? matrix_bytes(source) : 0)),
      parts_{.inputs = source.inputs(),
             .outputs = source.outputs(),
             .gated = source.gated,
             .activation = source.activation} {
  TIDEPOOL_ASSERT(source.parts.size() <= kMaxMatrixParts && source.inputs() % kMatrixColumnMultiple == 0);
  const Packer packer(context);
  std::byte* data = place == nullptr ? storage_.data() : place;
  int first_row = 0;
  for (const TensorView& part : source.parts) {
    packer.pack(part, data);
    parts_.parts[parts_.count++] = {data, part.type, part.rows, first_row};
    data += packed_bytes(part);
    first_row += part.rows;
  }
  parts_.largest_factor = packer.finish();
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
