#include <algorithm>
#include <cmath>
#include <deque>
#include <vector>

#include "device/transfer.h"
#include "support/devices.h"
#include "support/random_tensor.h"

namespace tidepool::testing {
namespace {

constexpr int kHidden = 96;
constexpr int kWidth = 64;
constexpr int kSharedWidth = 160;
constexpr int kRows = 37;
constexpr float kEpsilon = 1e-5F;

std::vector<double> multiply(const TensorView& matrix, const std::vector<double>& x) {
  const std::vector<float> weights = dequantize(matrix);
  std::vector<double> out(matrix.rows);
  for (size_t i = 0; i < weights.size(); ++i) out[i / x.size()] += weights[i] * x[i % x.size()];
  return out;
}

// A layer of random experts with its inputs, and its result in doubles.
struct Problem {
  Problem(const Routing& wanted, TensorType type) : routing(wanted) {
    Noise noise(routing.experts);
    const auto tensor = [&](int rows, int columns) {
      return tensors.emplace_back(type, rows, columns, noise.bits()).view();
    };
    for (int expert = 0; expert < routing.all_experts(); ++expert) {
      const int width = expert < routing.experts ? kWidth : kSharedWidth;
      sources.push_back({.parts = {tensor(width, kHidden), tensor(width, kHidden)}, .gated = true});
      sources.push_back({.parts = {tensor(kHidden, width)}});
    }
    residual = noise.bells(size_t{kRows} * kHidden, 3);
    norm = noise.bells(kHidden, 0.3F, 1);
    logits = noise.bells(static_cast<size_t>(kRows) * routing.logits(), 2);
    std::fill_n(logits.begin(), routing.logits(), 500.0F);  // all tied, and too large for a plain exponential
    if (routing.sigmoid) biases = noise.bells(routing.experts, 0.3F);
    if (routing.sigmoid) scales = noise.bells(routing.experts, 0.2F, 1);
  }

  std::vector<double> shares(int row) const {
    const float* own = logits.data() + static_cast<size_t>(row) * routing.logits();
    std::vector<double> all(routing.all_experts());
    const auto score = [&](int expert) {
      return routing.sigmoid ? 1 / (1 + std::exp(-double{own[expert]})) : std::exp(double{own[expert]});
    };
    const auto merit = [&](int expert) { return score(expert) + (biases.empty() ? 0 : biases[expert]); };
    double total = 0;
    for (int expert = 0; expert < routing.experts; ++expert) {
      int ahead = 0;
      for (int other = 0; other < routing.experts; ++other)
        ahead += merit(other) > merit(expert) || (merit(other) == merit(expert) && other < expert) ? 1 : 0;
      all[expert] = ahead < routing.used ? score(expert) : 0;
      total += routing.normalized ? all[expert] : score(expert);
      all[expert] *= scales.empty() ? 1 : scales[expert];
    }
    for (double& share : all) share /= total;
    if (routing.shared == SharedExpert::gated) all.back() = 1 / (1 + std::exp(-double{own[routing.experts]}));
    if (routing.shared == SharedExpert::whole) all.back() = 1;
    return all;
  }

  std::vector<double> expected(int row) const {
    const auto given = std::span(residual).subspan(static_cast<size_t>(row) * kHidden, kHidden);
    std::vector<double> sum(given.begin(), given.end());
    double squares = 0;
    for (const double value : sum) squares += value * value;
    std::vector<double> x = sum;
    for (int i = 0; i < kHidden; ++i) x[i] *= norm[i] / std::sqrt(squares / kHidden + kEpsilon);
    const MatrixSource* source = sources.data();
    for (const double share : shares(row)) {
      std::vector<double> inner = multiply(source->parts[0], x);
      const std::vector<double> up = multiply(source->parts[1], x);
      for (size_t i = 0; i < inner.size(); ++i) inner[i] *= up[i] / (1 + std::exp(-inner[i]));
      const std::vector<double> out = multiply(source[1].parts[0], inner);
      for (int i = 0; i < kHidden; ++i) sum[i] += share * out[i];
      source += 2;
    }
    return sum;
  }

  // Takes the rows `step` at a time.
  std::vector<float> run(Device& device, int step) const {
    std::vector<std::shared_ptr<const Matrix>> matrices;
    for (const MatrixSource& source : sources) matrices.push_back(device.load_matrix(source));
    std::vector<ExpertMatrices> experts;
    for (size_t i = 0; i < matrices.size(); i += 2) experts.push_back({matrices[i].get(), matrices[i + 1].get()});
    device.reserve({.rows = step,
                    .generated_rows = step,
                    .matrices = sources,
                    .experts = {kHidden, routing.shared != SharedExpert::none ? kSharedWidth : kWidth}});
    const Buffer routed = upload(device, logits);
    const Buffer norms = upload(device, norm);
    const Buffer choosing = upload(device, biases);
    const Buffer weighing = upload(device, scales);
    const Buffer stream = upload(device, residual);
    for (int row = 0; row < kRows; row += step) {
      float* own = stream.data<float>() + static_cast<size_t>(row) * kHidden;
      device.mix_experts({.routing = routing,
                          .experts = experts,
                          .logits = routed.data<float>() + static_cast<size_t>(row) * routing.logits(),
                          .biases = choosing.data<float>(),
                          .scales = weighing.data<float>(),
                          .in = own,
                          .rows = std::min(step, kRows - row),
                          .norm = norms.data<float>(),
                          .epsilon = kEpsilon,
                          .out = own});
    }
    return download(device, stream.data<float>(), residual.size());
  }

  Routing routing;
  std::deque<RandomTensor> tensors;
  std::vector<MatrixSource> sources;  // gate_up and down of each expert in turn
  std::vector<float> residual;
  std::vector<float> norm;
  std::vector<float> logits;
  std::vector<float> biases;
  std::vector<float> scales;
};

class ExpertsTest : public DeviceTest {
 protected:
  void SetUp() override {
    if (on_gpu()) GTEST_SKIP() << "experts have no CUDA kernels";
    DeviceTest::SetUp();
  }
};

TEST_P(ExpertsTest, MatchesTheDefinition) {
  for (const Routing routing : {Routing{8, 2}, Routing{8, 2, false}, Routing{60, 3, true, SharedExpert::gated},
                                Routing{3, 3}, Routing{9, 3, true, SharedExpert::whole, true}}) {
    const Problem problem(routing, TensorType::f32);
    const std::vector<float> actual = problem.run(device(), kRows);
    for (int row = 0; row < kRows; ++row) {
      const std::vector<double> expected = problem.expected(row);
      for (int i = 0; i < kHidden; ++i)
        ASSERT_NEAR(actual[row * kHidden + i], expected[i], 2e-5) << routing.experts << " experts, row " << row;
    }
  }
}

TEST_P(ExpertsTest, ARowDoesNotDependOnItsBatch) {
  const Problem problem({8, 3, true, SharedExpert::gated}, TensorType::q8_0);
  const std::vector<float> together = problem.run(device(), kRows);
  EXPECT_NE(together, problem.residual);
  EXPECT_EQ(problem.run(device(), 1), together);
  EXPECT_EQ(problem.run(device(), 5), together);
}

TIDEPOOL_ON_ALL_DEVICES(ExpertsTest);

}  // namespace
}  // namespace tidepool::testing
