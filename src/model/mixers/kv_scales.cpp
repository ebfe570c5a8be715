#include "model/mixers/kv_scales.h"

#include <cmath>
#include <numeric>

#include "base/thread_pool.h"

namespace tidepool {
namespace {

// A bound is some hundred times the usual value, which in this range keeps its digits.
constexpr double kLeastBound = 0x1p-4;
constexpr double kLargestBound = 65000;
constexpr int kScaledExponent = 12;

struct Bounds {
  double keys = 0;
  double values = 0;
};

// A projection of a normed row, whose last outputs are the keys and then the values.
struct KvProjection {
  const Linear& linear;
  const Constants<float>& gains;
  const Constants<float>& shifts;  // of a LayerNorm

  std::vector<float> weights(int output) const {
    const TensorView* part = linear.source.parts.data();
    for (; output >= part->rows; ++part) output -= part->rows;
    return dequantize(part->slice(output, 1));
  }

  // By Cauchy-Schwarz: before its gains, a normed row is at most as long as a row of ones.
  double bound(int output) const {
    std::vector<float> row = weights(output);
    double constant = linear.bias.present() ? linear.bias.values[output] : 0;
    if (shifts.present()) constant += std::inner_product(row.begin(), row.end(), shifts.values.begin(), 0.0);
    const auto square = [](double weight, double gain) { return weight * gain * weight * gain; };
    const double squares =
        std::transform_reduce(row.begin(), row.end(), gains.values.begin(), 0.0, std::plus(), square);
    return std::sqrt(squares * static_cast<double>(row.size())) + std::abs(constant);
  }
};

double largest_magnitude(std::span<const float> values) {
  double largest = 0;
  for (const float value : values) largest = std::max<double>(largest, std::abs(value));
  return largest;
}

// Rotating a head may gather its whole length in one value.
double bound_heads(const KvProjection& projection, int first, int heads, int size, bool rotated, ThreadPool& threads) {
  std::vector<double> bounds(static_cast<size_t>(heads) * size);
  threads.for_each(heads * size, [&](int i, int /*thread*/) { bounds[i] = projection.bound(first + i); });
  if (!rotated) return std::ranges::max(bounds);
  double squares = 0;
  for (auto head = bounds.begin(); head != bounds.end(); head += size)
    squares = std::max(squares, std::inner_product(head, head + size, head, 0.0));
  return std::sqrt(squares);
}

Bounds bound(const AttentionMixer& attention, const KvProjection& projection, ThreadPool& threads) {
  const int heads = attention.shape.kv_heads;
  const int size = attention.narrow_head.value_or(attention.shape.head_size);
  const int first_value = projection.linear.source.rows() - heads * size;
  const double ones = std::sqrt(size);
  const double keys = attention.key_norm.present()
                          ? ones * largest_magnitude(attention.key_norm.values)
                          : bound_heads(projection, first_value - heads * size, heads, size, true, threads);
  return {.keys = keys * attention.rope.magnitude + ones * largest_magnitude(attention.key_offset.values),
          .values = attention.norms_values
                        ? ones
                        : bound_heads(projection, first_value, heads, size, attention.shape.rotates_values(), threads)};
}

float scale_for(double bound) {
  const bool fits = bound >= kLeastBound && bound <= kLargestBound;
  return fits || !std::isnormal(static_cast<float>(bound)) ? 1 : std::ldexp(1.0F, kScaledExponent - std::ilogb(bound));
}

}  // namespace

void choose_kv_scales(Model& model, int threads) {
  ThreadPool pool(threads);
  std::vector<float> key_scales(model.layers.size());
  for (size_t index = 0; index < model.layers.size(); ++index) {
    Layer& layer = model.layers[index];
    auto* attention = std::get_if<AttentionMixer>(&layer.mixer);
    if (attention == nullptr) continue;
    if (const std::optional<int> owner = attention->kv_layer) {
      attention->score_scale /= key_scales[*owner];
      attention->value_scale = model.layers[*owner].attention()->value_scale;
      continue;
    }
    Bounds bounds = bound(*attention, {layer.mixer_in, layer.mixer_norm, layer.mixer_norm_bias}, pool);
    if (const auto& taps = model.feature_taps) {
      const Bounds history = bound(*attention, {taps->keys_and_values[index], taps->feature_norm, {}}, pool);
      bounds = {std::max(bounds.keys, history.keys), std::max(bounds.values, history.values)};
    }
    const float key_scale = key_scales[index] = scale_for(bounds.keys);
    for (float& gain : attention->key_norm.values) gain *= key_scale;
    for (float& offset : attention->key_offset.values) offset *= key_scale;
    attention->key_scale = attention->key_norm.present() ? 1 : key_scale;
    attention->score_scale /= key_scale;
    attention->value_scale = scale_for(bounds.values);
  }
}

}  // namespace tidepool
