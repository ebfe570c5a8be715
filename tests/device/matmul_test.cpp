#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numeric>
#include <span>
#include <vector>

#include "base/error.h"
#include "device/testing/random_tensor.h"
#include "device/testing/uploaded_batch.h"
#include "device/transfer.h"
#include "support/devices.h"

namespace tidepool::testing {
namespace {

using enum TensorType;

constexpr float kEpsilon = 1e-5F;
constexpr float kPoison = std::numeric_limits<float>::quiet_NaN();
constexpr int kGuardFloats = 64;
constexpr int kInputBlock = 32;
constexpr double kShortNorm = 32764;
constexpr int kRotatedColumns = 128;
constexpr int kMostRowsBeforeInt8 = 96;
constexpr std::array kExtremeSizes = {1e5F, 1.0F, 1e-9F, 3e12F, 1e4F};

enum class Inputs : uint8_t {
  ordinary,  // rows of very different sizes
  outliers,  // a few channels a thousand times the rest, and a row of zeros
  extreme,   // rows far above and far below the range of f16, beside usual ones
  whole,     // whole numbers that both int8 and f16 hold exactly
  largest,   // all 127, against the largest codes
};

enum class Rounding : uint8_t { cpu, gpu_f16, gpu_int8 };

struct Part {
  TensorType type;
  int rows;
};

struct Case {
  std::vector<Part> parts;
  int columns = 0;
  int rows = 0;
  bool norm = false;
  bool bias = false;
  bool gated = false;
  bool accumulate = false;
  Inputs inputs = Inputs::ordinary;
  float weight_size = 1;
  Activation activation = Activation::silu;
  float norm_size = 1;
};

struct Estimate {
  double value;
  double tolerance;
};

bool is_quantised(TensorType type) { return type_info(type).block_values > 1; }
bool is_16_bits(TensorType type) { return type == f16 || type == bf16; }
double norm_of(std::span<const double> x) { return std::sqrt(std::inner_product(x.begin(), x.end(), x.begin(), 0.0)); }

std::vector<float> make_inputs(const Case& shape, Noise& noise) {
  std::vector<float> values = noise.bells(static_cast<size_t>(shape.rows) * shape.columns);
  for (size_t i = 0; i < values.size(); ++i) {
    const size_t row = i / shape.columns;
    if (shape.inputs == Inputs::ordinary) values[i] *= std::array{1.0F, 0.03F, 20.0F}[row % 3];
    if (shape.inputs == Inputs::outliers) values[i] *= row == 1 ? 0.0F : i % shape.columns % 331 == 5 ? 3000.0F : 1.0F;
    if (shape.inputs == Inputs::extreme) values[i] *= kExtremeSizes[row % kExtremeSizes.size()];
    if (shape.inputs == Inputs::whole) values[i] = i % kInputBlock == 3 ? -127 : std::round(values[i] * 36);
    if (shape.inputs == Inputs::largest) values[i] = row % 2 == 0 ? 127 : -127;
  }
  return values;
}

// What rounding both operands to 127 steps of their largest rotated value adds to each term, per unit of squared
// weight. A rotated slice is a bell curve, whose largest value lies about four deviations out.
double variance_of_rotated_bytes(const std::vector<double>& x) {
  double squares = 0;
  double of_largest_slice = 0;
  for (auto first = x.begin(), last = first; first != x.end(); first = last) {
    last += std::min<ptrdiff_t>(kRotatedColumns, x.end() - first);
    const double own = std::inner_product(first, last, first, 0.0);
    squares += own;
    of_largest_slice = std::max(of_largest_slice, own);
  }
  return std::pow(4.0 / 127, 2) / 12 * (of_largest_slice / kRotatedColumns + squares / static_cast<double>(x.size()));
}

// A case's operands, and its result in doubles.
struct Problem {
  explicit Problem(Case wanted) : shape(std::move(wanted)) {
    Noise noise(shape.columns + shape.rows);
    for (const Part& part : shape.parts)
      tensors.emplace_back(part.type, part.rows, shape.columns, noise.bits(), shape.inputs == Inputs::largest,
                           shape.weight_size);
    for (const RandomTensor& tensor : tensors) source.parts.push_back(tensor.view());
    source.gated = shape.gated;
    source.activation = shape.activation;
    in = make_inputs(shape, noise);
    if (shape.norm) norm = noise.bells(shape.columns, 0.3F * shape.norm_size, shape.norm_size);
    if (shape.bias) bias = noise.bells(source.rows());
    before = noise.bells(static_cast<size_t>(shape.rows) * source.outputs());
    if (!shape.accumulate) std::ranges::fill(before, kPoison);
  }

  std::vector<double> normed(int row) const {
    const auto given = std::span(in).subspan(static_cast<size_t>(row) * shape.columns, shape.columns);
    std::vector<double> x(given.begin(), given.end());
    if (!shape.norm) return x;
    double squares = 0;
    for (const double value : x) squares += value * value;
    for (size_t i = 0; i < x.size(); ++i) x[i] *= norm[i] / std::sqrt(squares / shape.columns + kEpsilon);
    return x;
  }

  // The variance that rounding adds to each term of a product with `x`, per unit of squared weight.
  std::vector<double> term_variances(const std::vector<double>& x, TensorType type, Rounding rounding) const {
    if (rounding == Rounding::gpu_int8) return std::vector(x.size(), variance_of_rotated_bytes(x));
    const bool gpu = rounding == Rounding::gpu_f16;
    // The GPU rounds both operands to f16, by up to 2^-11 each; a chain of n sums in f32 drifts by sqrt(n) roundings.
    double relative = gpu ? 0x1p-11 : 0x1p-24 * std::sqrt(shape.columns);
    // Terms that are all alike round alike, so their errors add up in full.
    if (shape.inputs == Inputs::largest) relative *= std::sqrt(shape.columns);
    // Against quantised weights the CPU rounds each block of inputs to 127 steps, and against 16-bit ones to a
    // norm of 32,764 steps.
    const bool int8 = !gpu && is_quantised(type) && shape.inputs != Inputs::whole && shape.inputs != Inputs::largest;
    std::vector<double> variances(x.size());
    for (size_t first = 0; first < x.size(); first += kInputBlock) {
      double step = 0;
      for (size_t i = first; int8 && i < first + kInputBlock; ++i) step = std::max(step, std::abs(x[i]) / 127);
      if (!gpu && is_16_bits(type)) step = norm_of(std::span(x).subspan(first, kInputBlock)) / kShortNorm;
      for (size_t i = first; i < first + kInputBlock; ++i)
        variances[i] = x[i] * x[i] * relative * relative + step * step / 12;
    }
    return variances;
  }

  // [rows][matrix rows], with six deviations of the rounding noise as the tolerance.
  std::vector<std::vector<Estimate>> products(Rounding rounding) const {
    std::vector<std::vector<Estimate>> all(shape.rows);
    for (const TensorView& part : source.parts) {
      const std::vector<float> weights = dequantize(part);
      std::vector<double> steps(part.rows);
      for (size_t i = 0; i < weights.size(); ++i)
        steps[i / shape.columns] = std::max(steps[i / shape.columns], std::abs(weights[i]) / 4096.0);
      // A weight that is a difference of two terms carries their rounding, however small it is itself.
      const double typical = is_quantised(part.type) ? std::pow(shape.weight_size, 2) / shape.columns : 0;
      for (int row = 0; row < shape.rows; ++row) {
        const std::vector<double> x = normed(row);
        const std::vector<double> variances = term_variances(x, part.type, rounding);
        for (const float* w = weights.data(); w != weights.data() + weights.size(); w += shape.columns) {
          double sum = shape.bias ? bias[all[row].size()] : 0;
          double variance = 0;
          for (int i = 0; i < shape.columns; ++i) {
            sum += w[i] * x[i];
            variance += (w[i] * w[i] + typical) * variances[i];
            // The CPU holds a row of 16-bit weights in at least 4,096 steps of its largest.
            if (rounding == Rounding::cpu && is_16_bits(part.type))
              variance += std::pow(x[i] * steps[(w - weights.data()) / shape.columns], 2) / 12;
          }
          all[row].push_back({sum, 6 * std::sqrt(variance) + 1e-6 * std::abs(sum)});
        }
      }
    }
    return all;
  }

  std::vector<Estimate> expected(Rounding rounding) const {
    std::vector<Estimate> out;
    for (const std::vector<Estimate>& row : products(rounding)) {
      for (int i = 0; i < source.outputs(); ++i) {
        Estimate result = row[i];
        if (shape.gated) {
          const Estimate up = row[source.outputs() + i];
          const double x = result.value;
          const bool silu = shape.activation == Activation::silu;
          const double gate =
              silu ? x / (1 + std::exp(-x)) : x / 2 * (1 + std::tanh(0.79788456 * (x + 0.044715 * x * x * x)));
          const double steepest_slope = silu ? 1.1 : 1.13;
          result = {gate * up.value, steepest_slope * result.tolerance * (std::abs(up.value) + up.tolerance) +
                                         std::abs(gate) * up.tolerance};
        }
        if (shape.accumulate) result.value += before[out.size()];
        out.push_back({result.value, result.tolerance + 1e-6 * std::abs(result.value)});
      }
    }
    return out;
  }

  // Takes the rows `step` at a time.
  std::vector<float> run(Device& device, int step) const {
    const auto matrix = device.load_matrix(source);
    device.reserve({.rows = step, .generated_rows = step, .matrices = {source}});
    std::vector<float> guarded = before;
    guarded.resize(before.size() + kGuardFloats, 7);
    const Buffer inputs = upload(device, in);
    const Buffer norms = upload(device, norm);
    const Buffer biases = upload(device, bias);
    const Buffer out = upload(device, guarded);
    for (int row = 0; row < shape.rows; row += step) {
      device.matmul({.matrix = matrix.get(),
                     .in = inputs.data<float>() + static_cast<size_t>(row) * shape.columns,
                     .rows = std::min(step, shape.rows - row),
                     .norm = shape.norm ? norms.data<float>() : nullptr,
                     .epsilon = kEpsilon,
                     .bias = shape.bias ? biases.data<float>() : nullptr,
                     .accumulate = shape.accumulate,
                     .out = out.data<float>() + static_cast<size_t>(row) * source.outputs()});
    }
    EXPECT_EQ(download(device, out.data<float>() + before.size(), kGuardFloats), std::vector<float>(kGuardFloats, 7));
    return download(device, out.data<float>(), before.size());
  }

  Case shape;
  std::vector<RandomTensor> tensors;
  MatrixSource source;
  std::vector<float> in;
  std::vector<float> norm;
  std::vector<float> bias;
  std::vector<float> before;  // what the output holds
};

int columns_for(TensorType type, int wanted) {
  const int block = type_info(type).block_values;
  return (wanted + block - 1) / block * block;
}

class MatmulTest : public DeviceTest {
 protected:
  // Calls judge(actual, expected) for each precision that makes a difference.
  void run_in_each_precision(const Problem& problem, const auto& judge) {
    const int rows = problem.shape.rows;
    if (!on_gpu()) return judge(problem.run(device(), rows), problem.expected(Rounding::cpu));
    if (rows <= kMostRowsBeforeInt8) return judge(problem.run(device(), rows), problem.expected(Rounding::gpu_f16));
    judge(problem.run(device(), rows), problem.expected(Rounding::gpu_int8));
    SCOPED_TRACE("in f16");
    judge(problem.run(*open_device({.name = cuda_device(), .precision = Precision::f16}), rows),
          problem.expected(Rounding::gpu_f16));
  }

  void check(const Case& shape) {
    const Problem problem(shape);
    const int outputs = problem.source.outputs();
    run_in_each_precision(problem, [&](const std::vector<float>& actual, const std::vector<Estimate>& expected) {
      for (size_t i = 0; i < actual.size(); ++i) {
        ASSERT_NEAR(actual[i], expected[i].value, expected[i].tolerance)
            << type_info(shape.parts[0].type).name << " of " << shape.columns << " columns, row " << i / outputs
            << " of " << shape.rows << ", output " << i % outputs << " of " << outputs;
      }
    });
  }
};

TEST_P(MatmulTest, EveryTypeAtEveryBatchSize) {
  for (const TypeInfo& info : tensor_types()) {
    for (const int rows : {1, 2, 3, 4, 7, 8, 9, 17, 33, 64, 200, 530})
      check({.parts = {{info.type, 48}}, .columns = columns_for(info.type, rows >= 200 ? 96 : 576), .rows = rows});
  }
}

TEST_P(MatmulTest, OddShapes) {
  for (const TypeInfo& info : tensor_types()) {
    for (const int rows : {1, 5, 19}) {
      check({.parts = {{info.type, 261}}, .columns = columns_for(info.type, 96), .rows = rows});
      check({.parts = {{info.type, 4}}, .columns = columns_for(info.type, 960), .rows = rows});
      check({.parts = {{info.type, 21}}, .columns = 5120, .rows = rows, .norm = true});
    }
  }
}

TEST_P(MatmulTest, UnusualInputs) {
  for (const TypeInfo& info : tensor_types()) {
    for (const int rows : {1, 3, 20}) {
      for (const Inputs inputs : {Inputs::outliers, Inputs::whole, Inputs::largest})
        check({.parts = {{info.type, 19}}, .columns = 512, .rows = rows, .inputs = inputs});
      check({.parts = {{info.type, 19}}, .columns = 512, .rows = rows, .norm = true, .inputs = Inputs::outliers});
    }
  }
}

TEST_P(MatmulTest, InputsBeyondTheRangeOfF16) {
  for (const TensorType type : {bf16, q4_k}) {
    for (const int rows : {1, 6, 70, 520}) {
      for (int options = 0; options < 4; ++options) {
        SCOPED_TRACE(options);
        check({.parts = {{type, 21}, {type, 21}},
               .columns = 256,
               .rows = rows,
               .bias = options == 1,
               .gated = options == 2,
               .accumulate = options == 3,
               .inputs = Inputs::extreme});
      }
      for (const float size : {1e6F, 1e-7F})
        check({.parts = {{type, 21}}, .columns = 256, .rows = rows, .norm = true, .norm_size = size});
    }
  }
}

TEST_P(MatmulTest, AGpuRefusesWeightsThatItWouldClip) {
  if (!on_gpu()) GTEST_SKIP() << "the CPU does not round weights to f16";
  const RandomTensor tensor(bf16, 16, 256, 1, false, 1e7F);
  EXPECT_THROW(device().load_matrix({{tensor.view()}}), Error);
}

TEST_P(MatmulTest, VeryLargeAndSmallWeights) {
  for (const TensorType type : {TensorType::q4_k, TensorType::q5_0, TensorType::q8_0}) {
    for (const float size : {0.05F, 3000.0F})
      check({.parts = {{type, 40}, {TensorType::f16, 8}}, .columns = 256, .rows = 5, .weight_size = size});
  }
}

TEST_P(MatmulTest, NormBiasGateAndResidualInEveryCombination) {
  for (const TensorType type : {bf16, q4_k}) {
    for (const int rows : {1, 2, 3, 6, 35, 513}) {
      for (int options = 0; options < 16; ++options) {
        SCOPED_TRACE(options);
        check({.parts = {{type, 37}, {type, 37}},
               .columns = 256,
               .rows = rows,
               .norm = (options & 1) != 0,
               .bias = (options & 2) != 0,
               .gated = (options & 4) != 0,
               .accumulate = (options & 8) != 0});
      }
    }
  }
}

TEST_P(MatmulTest, GatesWithGelu) {
  for (const int rows : {1, 6, 100, 520})
    check(
        {.parts = {{f16, 37}, {f16, 37}}, .columns = 256, .rows = rows, .gated = true, .activation = Activation::gelu});
}

TEST_P(MatmulTest, PartsOfDifferentTypes) {
  for (const int rows : {1, 8, 50, 515}) {
    check({{{q6_k, 261}, {q4_k, 64}, {f32, 4}, {q8_0, 4}}, 512, rows, true, true});
    check({{{q5_0, 48}, {bf16, 5}, {q4_1, 35}}, 576, rows, true, true});
    check({{{q4_k, 70}, {q5_k, 70}}, 512, rows, true, false, true});
    check({{{f16, 70}, {q5_1, 70}}, 96, rows, false, true, true});
  }
}

TEST_P(MatmulTest, FeedForwardGivesTheBitsOfTwoProducts) {
  for (const auto& [rows, inputs] : {std::pair{1, Inputs::ordinary},
                                     {2, Inputs::ordinary},
                                     {23, Inputs::ordinary},
                                     {41, Inputs::ordinary},
                                     {130, Inputs::ordinary},
                                     {600, Inputs::ordinary},
                                     {7, Inputs::extreme},
                                     {130, Inputs::extreme}}) {
    const bool usual = inputs == Inputs::ordinary;
    const Problem up({{{TensorType::q4_0, 608}, {TensorType::q4_0, 608}}, 96, rows, usual, usual, true, false, inputs});
    const Problem down({{{TensorType::q8_0, 96}}, 608, rows});
    const std::array matrices = {device().load_matrix(up.source), device().load_matrix(down.source)};
    device().reserve({.rows = rows, .generated_rows = rows, .matrices = {up.source, down.source}});
    const Buffer norm = upload(device(), up.norm), bias = upload(device(), up.bias);
    const auto run = [&, rows = rows](bool joined) {
      const Buffer residual = upload(device(), up.in), between = upload(device(), up.before);
      const MatmulArgs first{matrices[0].get(), residual.data<float>(), rows,  norm.data<float>(),
                             kEpsilon,          bias.data<float>(),     false, between.data<float>()};
      const MatmulArgs second{.matrix = matrices[1].get(),
                              .in = first.out,
                              .rows = rows,
                              .accumulate = true,
                              .out = residual.data<float>()};
      if (joined) {
        device().feed_forward(first, second);
      } else {
        device().matmul(first);
        device().matmul(second);
      }
      return download(device(), second.out, up.in.size());
    };
    const std::vector<float> joined = run(true);
    EXPECT_NE(joined, up.in);
    EXPECT_EQ(joined, run(false)) << rows;
  }
}

TEST_P(MatmulTest, ManyOutputs) {
  for (const int rows : {1, 4, 18}) check({{{q4_k, 1100}, {q4_k, 1100}}, 256, rows, true, false, true});
  check({.parts = {{q6_k, 9001}}, .columns = 256, .rows = 2});
}

// Single outputs could all be within their tolerance, and yet be several times as far off as they should.
TEST_P(MatmulTest, ManyRowsAreAsCloseAsTheirRoundingAllowsOnAverage) {
  for (const Inputs inputs : {Inputs::ordinary, Inputs::outliers}) {
    const Problem problem({.parts = {{q4_k, 150}, {q6_k, 150}}, .columns = 768, .rows = 515, .inputs = inputs});
    run_in_each_precision(problem, [](const std::vector<float>& actual, const std::vector<Estimate>& expected) {
      double squared_deviations = 0;
      for (size_t i = 0; i < actual.size(); ++i) {
        if (actual[i] != expected[i].value)
          squared_deviations += std::pow(6 * (actual[i] - expected[i].value) / expected[i].tolerance, 2);
      }
      EXPECT_LT(squared_deviations / static_cast<double>(actual.size()), 1.1);
    });
  }
}

TEST_P(MatmulTest, WeightsThatAreExpandedInSeveralSlabs) {
  if (!on_gpu() || emulated()) GTEST_SKIP() << "only a GPU expands weights, and these are too many to emulate";
  const Problem problem({{{q4_k, 6500}, {q4_k, 6500}}, 8192, 600, true, true, true});
  const std::vector<float> together = problem.run(device(), problem.shape.rows);
  const std::vector<float> apart = problem.run(device(), 8);
  double largest = 0;
  for (const float value : apart) largest = std::max<double>(largest, std::abs(value));
  for (size_t i = 0; i < apart.size(); ++i) ASSERT_NEAR(together[i], apart[i], 0.02 * largest) << i;
}

TEST_P(MatmulTest, CpuBitsDependOnNeitherBatchNorThreads) {
  if (on_gpu()) GTEST_SKIP() << "only the CPU promises equal bits";
  DeviceOptions options = GetParam().options;
  for (const TypeInfo& info : tensor_types()) {
    SCOPED_TRACE(info.name);
    const Problem problem(
        {{{info.type, 53}, {info.type, 53}}, columns_for(info.type, 288), 61, true, true, true, true});
    const std::vector<float> whole = problem.run(device(), problem.shape.rows);
    for (const int step : {1, 2, 7, 17}) EXPECT_EQ(problem.run(device(), step), whole) << step << " rows at a time";
    for (const int threads : {1, 3}) {
      options.threads = threads;
      EXPECT_EQ(problem.run(*open_device(options), problem.shape.rows), whole) << threads << " threads";
    }
  }
}

TEST_P(MatmulTest, EmbedReadsRowsOfEveryType) {
  const std::vector<Token> tokens = {260, 0, 17, 17, 131};
  BatchBuilder builder;
  builder.add(SpanKind::reply, 0, 9, std::span(tokens).first(1));
  builder.add(SpanKind::prompt, 1, 0, std::span(tokens).subspan(1));
  const UploadedBatch batch(device(), builder);
  for (const TypeInfo& info : tensor_types()) {
    const size_t columns = columns_for(info.type, 576);
    const RandomTensor tensor(info.type, 261, static_cast<int>(columns), 1);
    const MatrixSource source{{tensor.view()}};
    const auto table = device().load_matrix(source);
    device().reserve({.rows = 5, .generated_rows = 1, .matrices = {source}});
    const Buffer out = upload(device(), std::vector<float>(tokens.size() * columns, kPoison));
    device().embed({table.get(), batch.batch(), out.data<float>()});
    const std::vector<float> actual = download(device(), out.data<float>(), tokens.size() * columns);
    const std::vector<float> weights = dequantize(tensor.view());
    for (size_t i = 0; i < actual.size(); ++i)
      ASSERT_NEAR(actual[i], weights[tokens[i / columns] * columns + i % columns], 1e-7) << info.name << " at " << i;
  }
}

TEST_P(MatmulTest, GatherCopiesRows) {
  const size_t width = 96;
  const std::vector<float> values = Noise(1).bells(7 * width);
  const std::vector<int32_t> indices = {6, 0, 6, 3};
  device().reserve({.rows = 7});
  const Buffer in = upload(device(), values);
  const Buffer chosen = upload(device(), indices);
  const Buffer out = upload(device(), std::vector<float>(indices.size() * width, kPoison));
  device().gather({in.data<float>(), chosen.data<int32_t>(), 4, width, out.data<float>()});
  const std::vector<float> actual = download(device(), out.data<float>(), indices.size() * width);
  for (size_t i = 0; i < actual.size(); ++i) ASSERT_EQ(actual[i], values[indices[i / width] * width + i % width]);
}

TEST_P(MatmulTest, ReplayReadsFreshInputsAndKeepsKeysApart) {
  const int width = 256;
  const RandomTensor tensor(q4_k, width, width, 1);
  const MatrixSource source{{tensor.view()}};
  const auto matrix = device().load_matrix(source);
  device().reserve({.rows = 2, .generated_rows = 2, .matrices = {source}});
  Noise noise(2);
  const Buffer x = upload(device(), noise.bells(size_t{2} * width));
  const Buffer y = device().allocate(x.bytes());
  for (const int rows : {1, 2, 1, 1, 2}) {
    const auto enqueue = [&] {
      device().matmul({.matrix = matrix.get(), .in = x.data<float>(), .rows = rows, .out = y.data<float>()});
      device().matmul(
          {.matrix = matrix.get(), .in = y.data<float>(), .rows = rows, .accumulate = true, .out = x.data<float>()});
    };
    const std::vector<float> fresh = noise.bells(size_t{2} * width);
    device().copy(x.data(), fresh.data(), x.bytes());
    enqueue();
    const std::vector<float> direct = download(device(), x.data<float>(), fresh.size());
    device().copy(x.data(), fresh.data(), x.bytes());
    device().replay(rows, enqueue);
    EXPECT_NE(direct, fresh);
    EXPECT_EQ(download(device(), x.data<float>(), fresh.size()), direct);
  }
}

TIDEPOOL_ON_ALL_DEVICES(MatmulTest);
INSTANTIATE_TEST_SUITE_P(Tiles, MatmulTest, ::testing::Values(TestDevice{"amx", {.threads = 2}}),
                         ::testing::PrintToStringParamName());

}  // namespace
}  // namespace tidepool::testing
