#include <limits>

#include "device/cpu/dense_kernels.h"
#include "device/cpu/isa/simd.h"

namespace tidepool::cpu::TIDEPOOL_ISA {
namespace {

constexpr float kNothing = -std::numeric_limits<float>::infinity();

// Calls visit(vector, chain) for all the values, padded with kNothing. Chains take turns, to hide latency.
constexpr size_t kChains = 4;

template <typename Visit>
void for_each_vector(const float* values, size_t count, Visit visit) {
  constexpr size_t kStep = kChains * kLanes;
  const auto step = [&](const float* from) {
    for (size_t chain = 0; chain < kChains; ++chain) visit(load(from + chain * kLanes), chain);
  };
  for (; count >= kStep; values += kStep, count -= kStep) {
    prefetch_ahead(values, kStep * sizeof(float));
    step(values);
  }
  float rest[kStep];
  for (size_t i = 0; i < kStep; ++i) rest[i] = i < count ? values[i] : kNothing;
  step(rest);
}

}  // namespace

float largest_value(const float* values, size_t count) {
  Floats largest[kChains];
  for (Floats& chain : largest) chain = broadcast(kNothing);
  for_each_vector(values, count, [&](Floats value, size_t chain) { largest[chain] = max(value, largest[chain]); });
  return reduce_max(max(max(largest[0], largest[1]), max(largest[2], largest[3])));
}

float total_weight(const float* logits, size_t count, float largest, float temperature) {
  Floats totals[kChains] = {};
  for_each_vector(logits, count, [&](Floats logit, size_t chain) {
    totals[chain] += exp(max((logit - largest) / temperature, broadcast(kNothing)));
  });
  return reduce_sum((totals[0] + totals[1]) + (totals[2] + totals[3]));
}

}  // namespace tidepool::cpu::TIDEPOOL_ISA
