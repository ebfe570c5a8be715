#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <limits>
#include <span>

#include "base/assert.h"
#include "device/cpu/dense_kernels.h"
#include "device/cpu/ops.h"

namespace tidepool::cpu {
namespace {

// Every filter comes down to a cut: the smallest logit that stays. No cut lets a NaN or minus infinity through.
constexpr float kNoCut = std::numeric_limits<float>::lowest();

class Sampler {
 public:
  // `scratch` is as long as `logits`.
  Sampler(CpuIsa isa, const SampleRow& settings, std::span<const float> logits, float* scratch)
      : isa_(isa),
        settings_(settings),
        logits_(logits),
        scratch_(scratch),
        largest_(TIDEPOOL_KERNEL(isa, largest_value)(logits.data(), logits.size())) {}

  Token choose() const {
    if (settings_.temperature <= 0 || !std::isfinite(largest_)) return first_largest();
    float cut = settings_.top_k > 0 && settings_.top_k < std::ssize(logits_) ? top_k_cut() : kNoCut;
    if (settings_.top_p < 1) cut = top_p_cut(cut);
    if (settings_.min_p > 0) cut = std::max(cut, logit_of_weight(settings_.min_p));
    return draw(std::min(cut, largest_));
  }

 private:
  float log_weight(float logit) const { return (logit - largest_) / settings_.temperature; }
  float logit_of_weight(float weight) const { return largest_ + settings_.temperature * std::log(weight); }

  // Calls visit(token) in order for the logits that reach `cut`, which the visitor may raise. Few do as a rule, so
  // one vector pass rules out most blocks.
  template <typename Visit>
  void for_each_reaching(const float& cut, Visit visit) const {
    constexpr size_t kBlock = 1024;
    for (size_t first = 0; first < logits_.size(); first += kBlock) {
      const size_t end = std::min(first + kBlock, logits_.size());
      if (TIDEPOOL_KERNEL(isa_, largest_value)(&logits_[first], end - first) < cut) continue;
      for (size_t token = first; token < end; ++token) {
        if (logits_[token] >= cut) visit(static_cast<Token>(token));
      }
    }
  }

  std::span<float> at_least(float cut) const {
    size_t count = 0;
    for_each_reaching(cut, [&](Token token) { scratch_[count++] = logits_[token]; });
    return {scratch_, count};
  }

  float top_k_cut() const {
    const std::span<float> heap(scratch_, settings_.top_k);
    std::ranges::fill(heap, kNoCut);
    float cut = kNoCut;
    for_each_reaching(cut, [&](Token token) {
      std::ranges::pop_heap(heap, std::greater());
      heap.back() = logits_[token];
      std::ranges::push_heap(heap, std::greater());
      cut = heap.front();
    });
    return cut;
  }

  float top_p_cut(float earlier_cut) const {
    const std::span<const float> kept = earlier_cut == kNoCut ? logits_ : at_least(earlier_cut);
    const float total = TIDEPOOL_KERNEL(isa_, total_weight)(kept.data(), kept.size(), largest_, settings_.temperature);
    // Logits lighter than this all fit into the share that is dropped.
    const float light = (1 - settings_.top_p) * total / static_cast<float>(2 * kept.size());
    std::span<float> range = at_least(std::max(earlier_cut, logit_of_weight(std::min(light, 1.0F))));
    // Halves the range that holds the logit with which the mass, summed from the top, reaches its goal.
    for (double missing = double{settings_.top_p} * total; range.size() > 1;) {
      const std::span<float> upper = range.first(range.size() / 2);
      std::ranges::nth_element(range, upper.end(), std::greater());
      double mass = 0;
      for (const float logit : upper) mass += std::exp(log_weight(logit));
      range = mass >= missing ? upper : range.subspan(upper.size());
      if (mass < missing) missing -= mass;
    }
    return range.front();
  }

  Token first_largest() const {
    Token best = -1;
    for_each_reaching(largest_, [&](Token token) { best = best < 0 ? token : best; });
    return std::max(best, 0);
  }

  Token draw(float cut) const {
    // All but one token in a thousand get less noise than this, which spares most of them two logarithms.
    constexpr float kUsualUniform = 0.999F;
    constexpr float kUsualNoise = 6.91F;
    Token best = 0;
    float best_score = kNoCut;
    for_each_reaching(cut, [&](Token token) {
      const float uniform = sampling_uniform(settings_.noise_key, token);
      const float score = log_weight(logits_[token]);
      if (uniform < kUsualUniform && score + kUsualNoise < best_score) return;
      if (const float noisy = score - std::log(-std::log(uniform)); noisy > best_score) {
        best_score = noisy;
        best = token;
      }
    });
    return best;
  }

  CpuIsa isa_;
  SampleRow settings_;
  std::span<const float> logits_;
  float* scratch_;
  float largest_;
};

}  // namespace

size_t sample_workspace_bytes(const OpLimits& limits, int threads) {
  return sizeof(float) * std::min(limits.sampled_rows, threads) * limits.vocabulary;
}

void mask_logits(const MaskArgs& args) {
  for (int token = 0; token < args.vocabulary; ++token) {
    if ((args.allowed[token / 32] >> token % 32 & 1) == 0) args.logits[token] = -INFINITY;
  }
}

void sample(Context& context, const SampleArgs& args) {
  const size_t vocabulary = args.vocabulary;
  const int tasks = std::min(args.rows, context.threads.size());
  TIDEPOOL_ASSERT(sizeof(float) * tasks * vocabulary <= context.workspace.bytes());
  context.threads.for_each(tasks, [&](int task, int /*thread*/) {
    for (int row = task; row < args.rows; row += tasks) {
      const SampleRow& settings = args.settings[row];
      const std::span<float> logits(args.logits + row * vocabulary, vocabulary);
      const std::span<const LogitEdit> edits(args.edits + settings.first_edit, settings.edits);
      std::array<float, kMaxEditsPerRow> unedited;
      for (size_t i = 0; i < edits.size(); ++i) {
        float& logit = logits[edits[i].token];
        unedited[i] = logit;
        logit = (logit > 0 ? logit / edits[i].penalty : logit * edits[i].penalty) + edits[i].bias;
      }
      const Token drawn = args.out[row] =
          Sampler(context.isa, settings, logits, context.workspace.data<float>() + task * vocabulary).choose();
      if (args.drawn_logits == nullptr) continue;
      const auto edit = std::ranges::find(edits, drawn, &LogitEdit::token);
      args.drawn_logits[row] = edit != edits.end() ? unedited[edit - edits.begin()] : logits[drawn];
    }
  });
}

}  // namespace tidepool::cpu
