#include <algorithm>
#include <cmath>
#include <deque>
#include <numeric>
#include <vector>

#include "base/arithmetic.h"
#include "device/testing/random_tensor.h"
#include "device/transfer.h"
#include "support/devices.h"

namespace tidepool::testing {
namespace {

constexpr int kRows = 77;
constexpr float kEpsilon = 1e-5F;

std::vector<double> multiply(const TensorView& matrix, const std::vector<double>& x) {
  const std::vector<float> weights = dequantize(matrix);
  std::vector<double> out(matrix.rows);
  for (size_t i = 0; i < weights.size(); ++i) out[i / x.size()] += weights[i] * x[i % x.size()];
  return out;
}

// A layer of random experts with its inputs, and its result in doubles.
struct Problem {
  // The up projections are always Q8_0 if `mixed`.
  Problem(const Routing& wanted, TensorType type, bool mixed = false) : routing(wanted), source{wanted} {
    const int block = type_info(type).block_values;
    hidden = round_up(288, block);
    Noise noise(routing.experts);
    const auto tensor = [&](TensorType of_type, int rows, int columns) {
      return tensors.emplace_back(of_type, rows, columns, noise.bits()).view();
    };
    for (int expert = 0; expert < routing.all_experts(); ++expert) {
      const int width = round_up(expert < routing.experts ? 64 : 288, block);
      source.each.push_back(
          {{{tensor(type, width, hidden), tensor(mixed ? TensorType::q8_0 : type, width, hidden)}, true},
           {{tensor(type, hidden, width)}}});
    }
    residual = noise.bells(static_cast<size_t>(kRows) * hidden, 3);
    norm = noise.bells(hidden, 0.3F, 1);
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
    const auto given = std::span(residual).subspan(static_cast<size_t>(row) * hidden, hidden);
    std::vector<double> sum(given.begin(), given.end());
    double squares = 0;
    for (const double value : sum) squares += value * value;
    std::vector<double> x = sum;
    for (int i = 0; i < hidden; ++i) x[i] *= norm[i] / std::sqrt(squares / hidden + kEpsilon);
    const ExpertSource* next = source.each.data();
    for (const double share : shares(row)) {
      const auto& [gate_up, down] = *next++;
      if (share == 0) continue;
      std::vector<double> inner = multiply(gate_up.parts[0], x);
      const std::vector<double> up = multiply(gate_up.parts[1], x);
      for (size_t i = 0; i < inner.size(); ++i) inner[i] *= up[i] / (1 + std::exp(-inner[i]));
      const std::vector<double> out = multiply(down.parts[0], inner);
      for (int i = 0; i < hidden; ++i) sum[i] += share * out[i];
    }
    return sum;
  }

  // Takes the first `rows` rows `step` at a time, and returns those.
  std::vector<float> run(Device& device, int step, const ExpertSlots& slots = {}, ExpertUse* use = nullptr,
                         int rows = kRows) const {
    const std::unique_ptr<Experts> experts = device.load_experts(source, slots);
    device.reserve({.rows = step, .generated_rows = step, .experts = {{&source, slots.count}}});
    const Buffer routed = upload(device, logits);
    const Buffer norms = upload(device, norm);
    const Buffer choosing = upload(device, biases);
    const Buffer scaling = upload(device, scales);
    const Buffer stream = upload(device, residual);
    for (int row = 0; row < rows; row += step) {
      float* own = stream.data<float>() + static_cast<size_t>(row) * hidden;
      device.mix_experts({.experts = experts.get(),
                          .logits = routed.data<float>() + static_cast<size_t>(row) * routing.logits(),
                          .biases = choosing.data<float>(),
                          .scales = scaling.data<float>(),
                          .in = own,
                          .rows = std::min(step, rows - row),
                          .norm = norms.data<float>(),
                          .epsilon = kEpsilon,
                          .out = own});
    }
    if (use != nullptr) *use = experts->read_use();
    return download(device, stream.data<float>(), static_cast<size_t>(rows) * hidden);
  }

  Routing routing;
  std::deque<RandomTensor> tensors;
  ExpertsSource source;
  int hidden;
  std::vector<float> residual;
  std::vector<float> norm;
  std::vector<float> logits;
  std::vector<float> biases;
  std::vector<float> scales;
};

class ExpertsTest : public DeviceTest {
 protected:
  // `rounding` is the relative error of one value. It enters at five places, and six deviations are allowed.
  void check(const Problem& problem, std::initializer_list<int> steps, double rounding, int stride = 1) {
    std::vector<std::vector<float>> results;
    for (const int step : steps) {
      const int rows = emulated() ? std::min(4 * step, kRows) : kRows;
      results.push_back(problem.run(device(), step, {}, nullptr, rows));
    }
    for (int row = 0; row < kRows; row += stride) {
      const std::vector<double> expected = problem.expected(row);
      const size_t first = static_cast<size_t>(row) * problem.hidden;
      double squares = 0;
      for (int i = 0; i < problem.hidden; ++i) squares += std::pow(expected[i] - problem.residual[first + i], 2);
      const double tolerance = 2e-5 + 6 * rounding * std::sqrt(5 * squares / problem.hidden);
      for (const std::vector<float>& actual : results) {
        for (int i = 0; i < problem.hidden && first < actual.size(); ++i)
          ASSERT_NEAR(actual[first + i], expected[i], tolerance) << problem.routing.experts << " experts, row " << row;
      }
    }
  }
};

TEST_P(ExpertsTest, MatchesTheDefinition) {
  for (const Routing routing : {Routing{8, 2}, Routing{8, 2, false}, Routing{60, 3, true, SharedExpert::gated},
                                Routing{3, 3}, Routing{41, 20}, Routing{9, 3, true, SharedExpert::whole, true}})
    check(Problem(routing, TensorType::f32), {1, 6, kRows}, on_gpu() ? 0x1p-12 : 0);
}

// Against quantised weights the CPU rounds inputs to 127 steps of a block's largest, which is some four deviations.
TEST_P(ExpertsTest, TakesEveryType) {
  for (const TypeInfo& info : tensor_types()) {
    SCOPED_TRACE(info.name);
    check(Problem({5, 2, true, SharedExpert::gated}, info.type, true), {1, 11, kRows}, on_gpu() ? 0x1p-11 : 0x1p-7, 38);
  }
}

// The norm's weights set the size of the inputs, and its square is that of the inner values.
TEST_P(ExpertsTest, TakesValuesBeyondTheRangeOfF16) {
  for (const float size : {300.0F, 1e6F}) {
    SCOPED_TRACE(size);
    Problem problem({8, 2, true, SharedExpert::gated}, TensorType::f32);
    for (float& weight : problem.norm) weight *= size;
    check(problem, {1, 6, kRows}, on_gpu() ? 0x1p-12 : 0x1p-22, 4);
  }
}

TEST_P(ExpertsTest, ARowDoesNotDependOnItsBatch) {
  const Problem problem({8, 3, true, SharedExpert::gated}, TensorType::q8_0);
  const std::vector<float> together = problem.run(device(), kRows);
  EXPECT_NE(together, problem.residual);
  EXPECT_EQ(problem.run(device(), 7), together);
  if (on_gpu()) return;  // where a lone row is rounded otherwise
  EXPECT_EQ(problem.run(device(), 1), together);
}

TEST_P(ExpertsTest, SlotsChangeNoBit) {
  const Problem problem({24, 3, true, SharedExpert::gated}, TensorType::q4_0);
  for (const int step : {1, 3, 30}) {
    const std::vector<float> resident = problem.run(device(), step);
    for (const int slots : {1, 10, 23}) EXPECT_EQ(problem.run(device(), step, {slots}), resident) << slots;
  }
}

TEST_P(ExpertsTest, HotExpertsKeepTheirSlots) {
  if (!on_gpu()) GTEST_SKIP() << "the CPU holds all experts";
  // Rows take two of the last six experts in turn, and every tenth row two of the others.
  Problem problem({24, 2}, TensorType::q4_0);
  for (int row = 0; row < kRows; ++row) {
    float* logits = &problem.logits[static_cast<size_t>(row) * 24];
    std::fill_n(logits + (row % 10 == 9 ? row / 10 * 2 : 18 + row % 3 * 2), 2, 900.0F);
  }
  ExpertUse learned;
  problem.run(device(), 1, {8}, &learned);
  EXPECT_EQ(learned.chosen, 2 * kRows);
  EXPECT_GE(learned.missed, 6 + 12);
  EXPECT_NEAR(std::reduce(learned.heat.begin(), learned.heat.end()), 2 * kRows, 0.5);

  ExpertUse again;
  problem.run(device(), 1, {8, learned.heat}, &again);
  EXPECT_LE(again.missed, 14);
}

TIDEPOOL_ON_ALL_DEVICES(ExpertsTest);

}  // namespace
}  // namespace tidepool::testing
