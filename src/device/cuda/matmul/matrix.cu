#include "device/cuda/matmul/matrix.cuh"

#include "base/assert.h"
#include "device/cuda/dense.cuh"
#include "device/cuda/matmul/expand.cuh"
#include "device/cuda/matmul/packer.cuh"
#include "device/cuda/matmul/round_rows.cuh"
#include "device/cuda/matmul/weight_step.cuh"

// Matrices, and the lookup of their rows.
namespace tidepool::cuda {
namespace {

size_t rotation_bytes(const MatrixSource& source) {
  constexpr size_t kAllocationGrain = 512;
  if (matrix_precision(source, Precision::int8) == Precision::f16) return 0;
  return round_up((padded_inputs(source.inputs()) + source.rows()) * sizeof(float), kAllocationGrain);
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

Precision matrix_precision(const MatrixSource& source, Precision setting) {
  return source.lookup_only || source.makes_logits || source.inputs() > kMaxRotatedColumns ? Precision::f16 : setting;
}

size_t matrix_bytes(const MatrixSource& source) {
  size_t bytes = rotation_bytes(source);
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
  if (matrix_precision(source, context.precision()) == Precision::f16) return;
  parts_.column_factors = reinterpret_cast<float*>(data);
  parts_.row_magnitudes = parts_.column_factors + padded_inputs(parts_.inputs);
  measure_rotation(context, parts_);
}

void embed(const Context& context, const EmbedArgs& args) {
  const PackedParts& table = parts_of(args.table);
  TIDEPOOL_ASSERT(table.count == 1);
  if (args.batch.row_count == 0) return;
  context.launch(embed_kernel, step_grid(args.batch.row_count, table.parts[0].type, table.inputs), table.parts[0],
                 table.inputs, args.batch.rows, args.scale, args.out);
}

}  // namespace tidepool::cuda
