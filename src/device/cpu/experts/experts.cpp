#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

#include "base/assert.h"
#include "device/cpu/ops.h"

namespace tidepool::cpu {
namespace {

struct Share {
  int row;
  float weight;
};

struct PanelExperts final : Experts {
  PanelExperts(Context& context, const ExpertsSource& source)
      : routing(source.routing), hidden(source.hidden()), widest(source.widest()) {
    for (const ExpertSource& expert : source.each)
      matrices.emplace_back(load_matrix(context, expert.gate_up), load_matrix(context, expert.down));
  }

  Routing routing;
  size_t hidden;
  size_t widest;
  std::vector<std::pair<std::unique_ptr<Matrix>, std::unique_ptr<Matrix>>> matrices;
};

size_t scratch_floats(size_t hidden, size_t widest, size_t rows) { return rows * (2 * hidden + widest); }

float sigmoid_of(float logit) { return 1 / (1 + std::exp(-logit)); }

// For each expert, the rows that take it.
std::vector<std::vector<Share>> route(const Routing& routing, const ExpertsArgs& args) {
  std::vector<std::vector<Share>> shares(routing.all_experts());
  std::vector<std::pair<float, int>> order(routing.experts);  // the best first
  for (int row = 0; row < args.rows; ++row) {
    const float* logits = args.logits + static_cast<size_t>(row) * routing.logits();
    for (int expert = 0; expert < routing.experts; ++expert) {
      const float merit = args.biases != nullptr ? sigmoid_of(logits[expert]) + args.biases[expert] : logits[expert];
      order[expert] = {std::isnan(merit) ? 0 : -merit, expert};
    }
    std::ranges::partial_sort(order, order.begin() + routing.used);
    const auto score = [&](int expert) {
      return routing.sigmoid ? sigmoid_of(logits[expert]) : std::exp(logits[expert] - logits[order.front().second]);
    };
    float total = 0;
    for (const auto& [rank, expert] : std::span(order).first(routing.normalized ? routing.used : routing.experts))
      total += score(expert);
    for (const auto& [rank, expert] : std::span(order).first(routing.used))
      shares[expert].push_back({row, score(expert) / total * (args.scales != nullptr ? args.scales[expert] : 1)});
    if (routing.shared != SharedExpert::none)
      shares.back().push_back({row, routing.shared == SharedExpert::gated ? sigmoid_of(logits[routing.experts]) : 1});
  }
  return shares;
}

}  // namespace

size_t experts_workspace_bytes(const OpLimits& limits) {
  size_t floats = 0;
  for (const ExpertsShape& shape : limits.experts)
    floats = std::max(floats, scratch_floats(shape.source->hidden(), shape.source->widest(), limits.rows));
  return floats * sizeof(float);
}

std::unique_ptr<Experts> load_experts(Context& context, const ExpertsSource& source) {
  return std::make_unique<PanelExperts>(context, source);
}

// Each expert's weights are read once, for all of its rows. A row adds its experts in their order, whatever the batch.
void mix_experts(Context& context, const ExpertsArgs& args) {
  const auto& experts = static_cast<const PanelExperts&>(*args.experts);
  const size_t hidden = experts.hidden;

  // The products work at the start of the workspace, so these lie at its end.
  const size_t floats = context.workspace.bytes() / sizeof(float);
  const size_t needed = scratch_floats(hidden, experts.widest, args.rows);
  TIDEPOOL_ASSERT(needed <= floats);
  float* inputs = context.workspace.data<float>() + floats - needed;
  float* gathered = inputs + args.rows * hidden;
  float* inner = gathered + args.rows * hidden;
  std::copy_n(args.in, args.rows * hidden, inputs);

  const std::vector<std::vector<Share>> all_shares = route(experts.routing, args);
  for (size_t expert = 0; expert < all_shares.size(); ++expert) {
    const std::vector<Share>& shares = all_shares[expert];
    if (shares.empty()) continue;
    const auto rows = static_cast<int>(shares.size());
    for (int i = 0; i < rows; ++i) std::copy_n(inputs + shares[i].row * hidden, hidden, gathered + i * hidden);
    const auto& [gate_up, down] = experts.matrices[expert];
    matmul(context, {.matrix = gate_up.get(),
                     .in = gathered,
                     .rows = rows,
                     .norm = args.norm,
                     .epsilon = args.epsilon,
                     .out = inner});
    matmul(context, {.matrix = down.get(), .in = inner, .rows = rows, .out = gathered});
    for (int i = 0; i < rows; ++i) {
      float* sum = args.out + shares[i].row * hidden;
      std::transform(sum, sum + hidden, gathered + i * hidden, sum,
                     [weight = shares[i].weight](float old, float more) { return old + weight * more; });
    }
  }
}

}  // namespace tidepool::cpu
