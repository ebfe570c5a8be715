#include <algorithm>
#include <array>
#include <vector>

#include "base/arithmetic.h"
#include "base/assert.h"
#include "device/cpu/dense_kernels.h"
#include "device/cpu/ops.h"
#include "format/awq.h"

namespace tidepool::cpu {
namespace {

// A thread that falls behind hands tasks to the others, but each new task restarts a stream of reads.
constexpr size_t kTasksPerThread = 4;
// With several tiles, a task's weights should still be cached when the next tile comes for them.
constexpr size_t kCachedRunBytes = 256 << 10;

// A panel and its place in the matrix.
struct Slice {
  Panel panel;
  int first_row;
  int rows;
};

// In the order in which a product reads them: a gate's slice comes just before the one that it gates.
std::vector<Slice> lay_out_slices(const MatrixSource& source, std::byte* data) {
  if (source.lookup_only) return {};
  std::vector<Slice> slices;
  int part_start = 0;
  for (const TensorView& part : source.parts) {
    for (int row = 0; row < part.rows; row += kPanelRows)
      slices.push_back({{part.type}, part_start + row, std::min(kPanelRows, part.rows - row)});
    part_start += part.rows;
  }
  std::ranges::stable_sort(slices, {}, [outputs = source.outputs()](const Slice& s) { return s.first_row % outputs; });
  const size_t strand_stride = matrix_bytes(source) / kStrands;
  for (Slice& slice : slices) {
    slice.panel = {slice.panel.type, data, strand_stride};
    data += strand_bytes(slice.panel.type, source.inputs());
  }
  return slices;
}

// Of the prepared inputs, in each form.
struct RowBytes {
  explicit RowBytes(const MatrixSource& source) {
    const size_t groups = source.inputs() / kGroupColumns;
    for (const TensorView& part : source.parts) {
      const Form form = form_of(part.type);
      if (form == Form::floats) floats = groups * sizeof(FloatGroup);
      if (form == Form::shorts) shorts = groups * sizeof(ShortGroup);
      if (form == Form::quantised) quantised = groups * sizeof(QuantisedGroup);
    }
  }

  size_t total() const { return floats + shorts + quantised; }

  size_t floats = 0;
  size_t shorts = 0;
  size_t quantised = 0;
};

struct PanelMatrix final : Matrix {
  PanelMatrix(Context& context, const MatrixSource& weights, std::byte* place)
      : Matrix(weights),
        source(weights),
        row_bytes(weights),
        memory(allocate(place == nullptr ? matrix_bytes(weights) : 0)),
        slices(lay_out_slices(weights, place == nullptr ? memory.data() : place)) {
    const size_t tasks = kTasksPerThread * context.threads.size();
    context.threads.for_each(static_cast<int>(tasks), [&](int task, int /*thread*/) {
      for (size_t i = slices.size() * task / tasks; i < slices.size() * (task + 1) / tasks; ++i)
        pack(context.isa, slices[i]);
    });
  }

  void pack(CpuIsa isa, const Slice& slice) const {
    int row = slice.first_row;
    auto part = source.parts.begin();
    for (; row >= part->rows; ++part) row -= part->rows;
    pack_panel(*part, row, slice.panel);
    if (form_of(part->type) == Form::shorts) TIDEPOOL_KERNEL(isa, fix_points)(slice.panel, inputs() / kGroupColumns);
  }

  MatrixSource source;  // only embed reads its data again
  RowBytes row_bytes;
  Buffer memory;
  std::vector<Slice> slices;
};

// One matmul as two loops of tasks: the first prepares its inputs, and the second produces its outputs.
class Product {
 public:
  // `threads` is its share of them.
  Product(CpuIsa isa, const MatmulArgs& args, std::byte* workspace, int threads)
      : isa_(isa),
        workspace_(workspace),
        args_(args),
        matrix_(static_cast<const PanelMatrix&>(*args.matrix)),
        tiles_(ceil_div(args.rows, kTileRows)),
        group_tiles_(std::min(tiles_, std::max(kLeastGroupTiles, ceil_div(tiles_, threads)))),
        step_(matrix_.source.gated ? 2 : 1),
        steps_(matrix_.slices.size() / step_),
        runs_(std::min(steps_, std::max(kTasksPerThread * threads,
                                        tiles_ > 1 ? matrix_bytes(matrix_.source) / kCachedRunBytes : 0))) {}

  size_t input_bytes() const { return args_.rows * matrix_.row_bytes.total(); }

  int input_tasks() const { return ceil_div(args_.rows, kRowsPerTask); }
  void prepare_inputs(int task) const {
    for (int row = task * kRowsPerTask; row < std::min(args_.rows, (task + 1) * kRowsPerTask); ++row) prepare(row);
  }

  // In the order [group of tiles][run of outputs][tile of the group], so a thread keeps to the rows that it prepared.
  int output_tasks() const { return static_cast<int>(runs_) * tiles_; }
  void produce_outputs(int task) const {
    const int first_tile = task / static_cast<int>(runs_) / group_tiles_ * group_tiles_;
    const int tiles = std::min(group_tiles_, tiles_ - first_tile);
    const int within = task - first_tile * static_cast<int>(runs_);
    const size_t run = within / tiles;
    for (size_t i = steps_ * run / runs_; i < steps_ * (run + 1) / runs_; ++i)
      produce(&matrix_.slices[i * step_], (first_tile + within % tiles) * kTileRows);
  }

 private:
  static constexpr int kRowsPerTask = 16;     // neighbouring rows share cache lines
  static constexpr int kLeastGroupTiles = 2;  // each group reads all the weights

  Tile tile_at(int first_row) const {
    const RowBytes& bytes = matrix_.row_bytes;
    std::byte* floats = workspace_ + first_row * bytes.floats;
    std::byte* shorts = workspace_ + args_.rows * bytes.floats + first_row * bytes.shorts;
    std::byte* quantised = workspace_ + args_.rows * (bytes.floats + bytes.shorts) + first_row * bytes.quantised;
    return {std::min(kTileRows, args_.rows - first_row),
            matrix_.inputs() / kGroupColumns,
            bytes.floats > 0 ? reinterpret_cast<FloatGroup*>(floats) : nullptr,
            bytes.shorts > 0 ? reinterpret_cast<ShortGroup*>(shorts) : nullptr,
            bytes.quantised > 0 ? reinterpret_cast<QuantisedGroup*>(quantised) : nullptr,
            isa_ == CpuIsa::amx};
  }

  void prepare(int row) const {
    const float* in = args_.in + static_cast<size_t>(row) * matrix_.inputs();
    TIDEPOOL_KERNEL(isa_, prepare_row)(in, args_.norm, args_.epsilon, tile_at(row - row % kTileRows), row % kTileRows);
  }

  void multiply(const Slice& slice, const Tile& tile, PanelSums& sums) const {
    const Form form = form_of(slice.panel.type);
    const auto kernel = form == Form::quantised ? TIDEPOOL_KERNEL(isa_, multiply_quantised)
                        : form == Form::shorts  ? TIDEPOOL_KERNEL(isa_, multiply_shorts)
                                                : TIDEPOOL_KERNEL(isa_, multiply_floats);
    kernel(slice.panel, tile, sums);
    for (int row = 0; args_.bias != nullptr && row < tile.rows; ++row) {
      for (int i = 0; i < slice.rows; ++i) sums.rows[row][i] += args_.bias[slice.first_row + i];
    }
  }

  // The outputs of one slice, or of a gated pair, for the tile that starts at `first_row`.
  void produce(const Slice* slice, int first_row) const {
    const Tile tile = tile_at(first_row);
    const bool gated = matrix_.source.gated;
    const size_t stride = matrix_.outputs();
    const PanelOutput output{args_.out + first_row * stride + slice->first_row,
                             stride,
                             tile.rows,
                             slice->rows,
                             args_.accumulate,
                             matrix_.source.activation};
    PanelSums gate;
    PanelSums sums;
    output.prefetch();
    if (gated) multiply(slice[0], tile, gate);
    multiply(slice[gated ? 1 : 0], tile, sums);
    TIDEPOOL_KERNEL(isa_, store_sums)(sums, gated ? &gate : nullptr, output);
  }

  CpuIsa isa_;
  std::byte* workspace_;
  const MatmulArgs& args_;
  const PanelMatrix& matrix_;
  int tiles_;
  int group_tiles_;
  size_t step_;  // the slices that make one run of outputs
  size_t steps_;
  size_t runs_;
};

// One loop over the tasks of all the products.
template <auto kCount, auto kRun>
void for_each_task(ThreadPool& threads, std::span<const Product> products) {
  int tasks = 0;
  for (const Product& product : products) tasks += (product.*kCount)();
  threads.for_each(tasks, [&](int task, int /*thread*/) {
    const Product* product = products.data();
    for (; task >= (product->*kCount)(); ++product) task -= (product->*kCount)();
    (product->*kRun)(task);
  });
}

void run(ThreadPool& threads, std::span<const Product> products) {
  for_each_task<&Product::input_tasks, &Product::prepare_inputs>(threads, products);
  for_each_task<&Product::output_tasks, &Product::produce_outputs>(threads, products);
}

}  // namespace

size_t matrix_bytes(const MatrixSource& source) {
  if (source.lookup_only) return 0;  // its rows are read from the file
  size_t bytes = 0;
  for (const TensorView& part : source.parts)
    bytes += ceil_div(part.rows, kPanelRows) * kStrands * strand_bytes(part.type, part.columns);
  return bytes;
}

size_t dense_workspace_bytes(const OpLimits& limits, int threads) {
  size_t bytes = std::max(delta_workspace_bytes(limits, threads), sample_workspace_bytes(limits, threads));
  for (const MatrixSource& source : limits.matrices) bytes = std::max(bytes, limits.rows * RowBytes(source).total());
  for (const ExpertsShape& shape : limits.experts) {
    const int rows = expert_wave_rows(shape.source->routing, limits.rows);
    for (const ExpertSource& expert : shape.source->each)
      bytes = std::max({bytes, rows * RowBytes(expert.gate_up).total(), rows * RowBytes(expert.down).total()});
  }
  return bytes;
}

std::unique_ptr<Matrix> load_matrix(Context& context, MatrixSource source, std::byte* place) {
  TIDEPOOL_ASSERT(source.inputs() % kGroupColumns == 0);
  std::array<std::vector<std::byte>, kMaxMatrixParts> storage;
  for (size_t i = 0; i < source.parts.size(); ++i)
    source.parts[i] = in_blocks(source.parts[i], storage[i], context.threads.size());
  return std::make_unique<PanelMatrix>(context, source, place);
}

void embed(Context& context, const EmbedArgs& args) {
  const TensorView& table = static_cast<const PanelMatrix&>(*args.table).source.parts.front();
  const size_t width = table.columns;
  context.threads.for_each(args.batch.row_count, [&](int row, int /*thread*/) {
    const Token token = args.batch.rows[row].token;
    TIDEPOOL_ASSERT(token >= 0 && token < table.rows);
    const std::span out(args.out + row * width, width);
    dequantize(table.type, table.row(token), out);
    for (float& value : out) value *= args.scale;
  });
}

void matmul(Context& context, const MatmulArgs& args) {
  const Product product(context.isa, args, context.workspace.data(), context.threads.size());
  TIDEPOOL_ASSERT(product.input_bytes() <= context.workspace.bytes());
  run(context.threads, {&product, 1});
}

void matmuls(Context& context, std::span<const MatmulArgs> each) {
  const int threads = ceil_div(context.threads.size(), static_cast<int>(each.size()));
  std::vector<Product> products;
  products.reserve(each.size());
  size_t used = 0;
  for (const MatmulArgs& args : each)
    used += products.emplace_back(context.isa, args, context.workspace.data() + used, threads).input_bytes();
  TIDEPOOL_ASSERT(used <= context.workspace.bytes());
  run(context.threads, products);
}

}  // namespace tidepool::cpu
