#include "device/cuda/matmul/matmul.cuh"

#include <algorithm>

#include "base/assert.h"
#include "device/cuda/matmul/gemm.cuh"
#include "device/cuda/matmul/matvec.cuh"
#include "device/cuda/matmul/row_product.cuh"

// Picks one of three ways to multiply by the number of rows: row_product.cuh, matvec.cuh or gemm.cuh.
namespace tidepool::cuda {
namespace {

// Up to here the packed weights meet the inputs directly. With more rows, the quicker product pays for expanding them.
// That comes sooner in int8, and sooner still on a card whose f16 is slow beside its memory.
constexpr int kMaxDirectRows = 512;
constexpr int kHopperRowsBeforeInt8 = 256;
constexpr int kRowsBeforeInt8 = 96;
constexpr int kFewestDirectRows = 96;  // the logits of four drafts
constexpr size_t kPartialSumBytes = size_t{96} << 20;

// A very tall matrix takes fewer, to bound its partial sums.
int most_direct_rows(int matrix_rows, Precision precision, bool on_hopper) {
  const int worthwhile = precision == Precision::f16 ? kMaxDirectRows
                         : on_hopper                 ? kHopperRowsBeforeInt8
                                                     : kRowsBeforeInt8;
  const auto fitting = static_cast<int>(kPartialSumBytes / sizeof(float) / matrix_rows);
  return std::min(worthwhile, std::max(fitting / kMaxPassRows * kMaxPassRows, kFewestDirectRows));
}

bool is_direct(const Context& context, const MatmulArgs& args) {
  const PackedParts& matrix = parts_of(args.matrix);
  return args.rows <= most_direct_rows(matrix.rows(), matrix.precision(), context.has_warpgroups());
}

FewRows few_rows(const Context& context, const MatmulArgs& args, std::byte* place) {
  const PackedParts& matrix = parts_of(args.matrix);
  const FewRows work(place, args.rows, matrix.inputs, matrix.rows());
  TIDEPOOL_ASSERT(place + work.bytes <= context.workspace().data() + context.workspace().bytes());
  return work;
}

}  // namespace

// For any card.
size_t matmul_workspace_bytes(const OpLimits& limits, Precision setting) {
  size_t bytes = 0;
  for (const MatrixSource& matrix : limits.matrices) {
    const Precision precision = matrix_precision(matrix, setting);
    const int rows =
        std::min(round_up(limits.rows, kMaxPassRows), most_direct_rows(matrix.rows(), precision, /*on_hopper=*/true));
    const size_t handed_over = matrix.gated ? FewRows(nullptr, rows, matrix.outputs(), 0).input_bytes : 0;
    bytes = std::max(bytes, handed_over + FewRows(nullptr, rows, matrix.inputs(), matrix.rows()).bytes);
    if (limits.rows > most_direct_rows(matrix.rows(), precision, /*on_hopper=*/false))
      bytes = std::max(bytes, gemm_workspace_bytes(matrix, limits.rows, precision));
  }
  return bytes;
}

void matmul(const Context& context, const MatmulArgs& args) {
  if (args.rows == 0) return;
  if (const auto product = plan_row_product(context, args)) return launch_row_product(context, *product);
  if (!is_direct(context, args)) return gemm(context, args);
  const FewRows work = few_rows(context, args, context.workspace().data());
  prepare_inputs(context, args, work);
  matvec(context, args, work);
}

void feed_forward(const Context& context, const MatmulArgs& gated, const MatmulArgs& down) {
  const auto takes_matvec = [&](const MatmulArgs& args) {
    return args.rows > 0 && is_direct(context, args) && !plan_row_product(context, args);
  };
  if (!takes_matvec(gated) || !takes_matvec(down)) return matmul(context, gated), matmul(context, down);
  const FewRows second = few_rows(context, down, context.workspace().data());
  const FewRows first = few_rows(context, gated, context.workspace().data() + second.input_bytes);
  prepare_inputs(context, gated, first);
  matvec(context, gated, first, &second);
  matvec(context, down, second);
}

}  // namespace tidepool::cuda
