#include "device/cuda/matmul/row_product.cuh"

#include <algorithm>
#include <span>

// The product with up to three rows as a kernel of its own, with one block per SM.
namespace tidepool::cuda {
namespace {

constexpr int kMaxBlockTiles = 128;  // on average; bounds the shared memory for sums

template <int kRows, bool kOnlyUsual>
__global__ void __launch_bounds__(kRowThreads, 1) row_product_kernel(const __grid_constant__ RowProduct product) {
  extern __shared__ InputSlice slices[];
  let_next_kernel_start();
  multiply_rows<kRows, kOnlyUsual, kMaxProductRows + 1 - kRows>(product, blockIdx.x, slices, [] {});
}

// Hands out blocks one by one, each to the part whose blocks have the most to read. Returns the most tiles of a block.
int divide_parts(int sm_count, RowProduct& product) {
  const PackedParts& matrix = product.matrix;
  const int parts = matrix.gated ? 1 : matrix.count;
  int blocks[kMaxMatrixParts] = {};
  std::fill_n(blocks, parts, 1);
  const auto block_tiles = [&](int i) { return ceil_div(matrix.parts[i].tiles(), blocks[i]); };
  const auto need = [&](int i) {
    return block_tiles(i) == 1 ? 0 : block_tiles(i) * layout_of(matrix.parts[i].type).tile_bytes(matrix.inputs);
  };
  const int total = round_up(ceil_div(matrix.tiles(), kMaxBlockTiles), sm_count);
  for (int given = parts; given < total; ++given) {
    int neediest = 0;
    for (int i = 1; i < parts; ++i) neediest = need(i) > need(neediest) ? i : neediest;
    if (need(neediest) > 0) ++blocks[neediest];
  }
  for (int i = 0; i < kMaxMatrixParts; ++i) product.first_block[i + 1] = product.first_block[i] + blocks[i];
  int most = 0;
  for (int i = 0; i < parts; ++i) {
    const WeightLayout layout = layout_of(matrix.parts[i].type);
    const int tiles = matrix.parts[i].tiles();
    product.divisions[i] = {layout.shape(), layout.steps(matrix.inputs), tiles / blocks[i], tiles % blocks[i]};
    most = std::max(most, block_tiles(i));
  }
  return matrix.gated ? 2 * most : most;
}

}  // namespace

std::optional<RowProduct> plan_row_product(const Context& context, const MatmulArgs& args) {
  if (args.rows > kMaxProductRows) return std::nullopt;
  RowProduct product{.matrix = parts_of(args.matrix), .args = args, .usual = true};
  const PackedParts& matrix = product.matrix;
  if (matrix.gated && matrix.parts[0].type != matrix.parts[1].type) return std::nullopt;
  product.slots = kRowWarps + divide_parts(context.sm_count(), product);
  for (const PackedPart& part : std::span(matrix.parts, matrix.count)) {
    product.usual &= is_usual(part.type);
    if (is_lattice(part.type))
      product.codebook_points = std::max(product.codebook_points, lattice::grid_of(part.type).points);
  }
  if (product.shared_bytes() > context.max_shared_bytes() || (args.rows > 1 && !product.usual)) return std::nullopt;
  return product;
}

void launch_row_product(const Context& context, const RowProduct& product) {
  const auto kernel = !product.usual           ? row_product_kernel<1, false>
                      : product.args.rows == 1 ? row_product_kernel<1, true>
                      : product.args.rows == 2 ? row_product_kernel<2, true>
                                               : row_product_kernel<3, true>;
  context.launch(kernel, {product.blocks(), kRowThreads, product.shared_bytes()}, product);
}

}  // namespace tidepool::cuda
