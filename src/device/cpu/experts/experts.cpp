#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

#include "base/assert.h"
#include "device/cpu/dense_kernels.h"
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
    size_t bytes = 0;
    for (const ExpertSource& expert : source.each) bytes += matrix_bytes(expert.gate_up) + matrix_bytes(expert.down);
    memory = allocate(bytes);
    std::byte* next = memory.data();
    const auto load = [&](const MatrixSource& matrix) {
      return load_matrix(context, matrix, std::exchange(next, next + matrix_bytes(matrix)));
    };
    for (const ExpertSource& expert : source.each) matrices.push_back({load(expert.gate_up), load(expert.down)});
  }

  Routing routing;
  size_t hidden;
  size_t widest;
  Buffer memory;  // of them all, since one expert is too small for huge pages
  std::vector<std::pair<std::unique_ptr<Matrix>, std::unique_ptr<Matrix>>> matrices;
};

size_t scratch_floats(const Routing& routing, size_t hidden, size_t widest, int rows) {
  return rows * hidden + expert_wave_rows(routing, rows) * (hidden + widest);
}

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

// Experts whose products share the threads' loops. One alone is too little work for many threads.
class Wave {
 public:
  // The products work at the start of the workspace, so the wave's rows lie at its end.
  Wave(Context& context, const ExpertsArgs& args)
      : context_(context), args_(args), experts_(static_cast<const PanelExperts&>(*args.experts)) {
    const size_t floats = context.workspace.bytes() / sizeof(float);
    const size_t needed = scratch_floats(experts_.routing, experts_.hidden, experts_.widest, args.rows);
    TIDEPOOL_ASSERT(needed <= floats);
    inputs_ = context.workspace.data<float>() + floats - needed;
    gathered_ = std::copy_n(args.in, args.rows * experts_.hidden, inputs_);
    inner_ = gathered_ + capacity() * experts_.hidden;
  }

  bool has_room(std::span<const Share> more) const { return shares_.size() + more.size() <= capacity(); }

  void add(size_t expert, std::span<const Share> shares) {
    const auto& [gate_up, down] = experts_.matrices[expert];
    const auto rows = static_cast<int>(shares.size());
    float* gathered = gathered_ + shares_.size() * experts_.hidden;
    float* inner = inner_ + shares_.size() * experts_.widest;
    gate_ups_.push_back({.matrix = gate_up.get(),
                         .in = gathered,
                         .rows = rows,
                         .norm = args_.norm,
                         .epsilon = args_.epsilon,
                         .out = inner});
    downs_.push_back({.matrix = down.get(), .in = inner, .rows = rows, .out = gathered});
    shares_.insert(shares_.end(), shares.begin(), shares.end());
  }

  // Leaves the wave empty. A row adds its experts in their order, whatever the batch.
  void run() {
    for_each_share([&](const Share& share, float* gathered) {
      std::copy_n(inputs_ + share.row * experts_.hidden, experts_.hidden, gathered);
    });
    matmuls(context_, gate_ups_);
    matmuls(context_, downs_);
    for_each_share([&](const Share& share, const float* result) {
      TIDEPOOL_KERNEL(context_.isa, add_scaled)
      (result, share.weight, experts_.hidden, args_.out + share.row * experts_.hidden);
    });
    gate_ups_.clear();
    downs_.clear();
    shares_.clear();
  }

 private:
  size_t capacity() const { return expert_wave_rows(experts_.routing, args_.rows); }

  // One thread takes all the shares of a row, in order.
  void for_each_share(const auto& visit) const {
    const int tasks = std::min(args_.rows, context_.threads.size());
    context_.threads.for_each(tasks, [&](int task, int /*thread*/) {
      for (size_t i = 0; i < shares_.size(); ++i) {
        if (shares_[i].row % tasks == task) visit(shares_[i], gathered_ + i * experts_.hidden);
      }
    });
  }

  Context& context_;
  const ExpertsArgs& args_;
  const PanelExperts& experts_;
  float* inputs_;    // [args.rows][hidden], since args.out may be args.in
  float* gathered_;  // [share][hidden]: its input, and later its result
  float* inner_;     // [share][widest], packed within each expert
  std::vector<Share> shares_;
  std::vector<MatmulArgs> gate_ups_;
  std::vector<MatmulArgs> downs_;
};

}  // namespace

size_t experts_workspace_bytes(const OpLimits& limits) {
  size_t floats = 0;
  for (const auto& [source, slots] : limits.experts)
    floats = std::max(floats, scratch_floats(source->routing, source->hidden(), source->widest(), limits.rows));
  return floats * sizeof(float);
}

std::unique_ptr<Experts> load_experts(Context& context, const ExpertsSource& source) {
  return std::make_unique<PanelExperts>(context, source);
}

// Each expert's weights are read once, for all of its rows.
void mix_experts(Context& context, const ExpertsArgs& args) {
  const std::vector<std::vector<Share>> shares = route(static_cast<const PanelExperts&>(*args.experts).routing, args);
  Wave wave(context, args);
  for (size_t expert = 0; expert < shares.size(); ++expert) {
    if (shares[expert].empty()) continue;
    if (!wave.has_room(shares[expert])) wave.run();
    wave.add(expert, shares[expert]);
  }
  wave.run();
}

}  // namespace tidepool::cpu
