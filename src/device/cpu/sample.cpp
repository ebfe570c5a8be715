#include <algorithm>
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
    const auto best = static_cast<Token>((std::ranges::find(logits_, largest_) - logits_.begin()) % logits_.size());
    if (settings_.temperature <= 0 || !std::isfinite(largest_)) return best;
    float cut = settings_.top_k > 0 && settings_.top_k < std::ssize(logits_) ? top_k_cut() : kNoCut;
    if (settings_.top_p < 1) cut = top_p_cut(cut);
    if (settings_.min_p > 0) cut = std::max(cut, logit_of_weight(settings_.min_p));
    return draw(cut, best);
  }

 private:
  float log_weight(float logit) const { return (logit - largest_) / settings_.temperature; }
  float logit_of_weight(float weight) const { return largest_ + settings_.temperature * std::log(weight); }

  std::span<float> at_least(float cut) const {
    return {scratch_, std::ranges::copy_if(logits_, scratch_, [cut](float logit) { return logit >= cut; }).out};
  }

  float top_k_cut() const {
    const std::span<float> heap(scratch_, settings_.top_k);
    std::ranges::fill(heap, kNoCut);
    float cut = kNoCut;
    for (const float logit : logits_) {
      if (logit > cut) [[unlikely]] {
        std::ranges::pop_heap(heap, std::greater());
        heap.back() = logit;
        std::ranges::push_heap(heap, std::greater());
        cut = heap.front();
      }
    }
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

  Token draw(float cut, Token best) const {
    // The noise of all but one token in a thousand is too small to matter to most, which spares them two logarithms.
    constexpr float kUsualUniform = 0.999F;
    constexpr float kUsualNoise = 6.91F;
    const auto noise = [](float uniform) { return -std::log(-std::log(uniform)); };
    float best_score = noise(sampling_uniform(settings_.noise_key, best));
    for (Token token = 0; token < std::ssize(logits_); ++token) {
      if (!(logits_[token] >= cut)) continue;
      const float uniform = sampling_uniform(settings_.noise_key, token);
      const float score = log_weight(logits_[token]);
      if (uniform < kUsualUniform && score + kUsualNoise < best_score) continue;
      if (const float noisy = score + noise(uniform); noisy > best_score) {
        best_score = noisy;
        best = token;
      }
    }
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

void sample(Context& context, const SampleArgs& args) {
  const size_t vocabulary = args.vocabulary;
  const int tasks = std::min(args.rows, context.threads.size());
  TIDEPOOL_ASSERT(sizeof(float) * tasks * vocabulary <= context.workspace.bytes());
  context.threads.for_each(tasks, [&](int task, int /*thread*/) {
    for (int row = task; row < args.rows; row += tasks) {
      const SampleRow& settings = args.settings[row];
      const std::span<float> logits(args.logits + row * vocabulary, vocabulary);
      for (int i = 0; i < settings.edits; ++i) {
        const LogitEdit& edit = args.edits[settings.first_edit + i];
        float& logit = logits[edit.token];
        logit = (logit > 0 ? logit / edit.penalty : logit * edit.penalty) + edit.bias;
      }
      args.out[row] =
          Sampler(context.isa, settings, logits, context.workspace.data<float>() + task * vocabulary).choose();
    }
  });
}

}  // namespace tidepool::cpu
