#include <limits>

#include "device/cpu/dense_kernels.h"
#include "device/cpu/isa/simd.h"

namespace tidepool::cpu::TIDEPOOL_ISA {
namespace {

constexpr float kNothing = -std::numeric_limits<float>::infinity();

// Calls visit(vector, chain) for all the values, padded with kNothing. Each chain reads a stream of its own.
constexpr size_t kChains = 4;

template <typename Visit>
void for_each_vector(const float* values, size_t count, Visit visit) {
  constexpr size_t kLine = 16;
  constexpr size_t kStep = kChains * kLine;
  const auto step = [&](const float* from, size_t stride) {
    for (size_t chain = 0; chain < kChains; ++chain, from += stride) {
      prefetch_ahead(from, kLine * sizeof(float));
      for (size_t i = 0; i < kLine; i += kLanes) visit(load(from + i), chain);
    }
  };
  const size_t stream = count / kStep * kLine;
  for (size_t i = 0; i < stream; i += kLine) step(values + i, stream);
  float rest[kStep];
  for (size_t i = 0; i < kStep; ++i) rest[i] = i < count % kStep ? values[kChains * stream + i] : kNothing;
  step(rest, kLine);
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
