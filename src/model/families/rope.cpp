#include "model/families/rope.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <complex>
#include <numbers>

namespace tidepool {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

// transformers has kept these in all of these places.
template <typename T>
std::optional<T> find_setting(const Reader& model, std::optional<T> (Reader::*find)(Name) const, Name name) {
  for (const std::string_view parent : {"rope_parameters.full_attention.", "rope_parameters.", "rope_scaling.", ""}) {
    if (auto value = (model.*find)({name.gguf, fmt::format("{}{}", parent, name.huggingface)})) return value;
  }
  return {};
}

double positive(const Reader& model, Name name, double fallback) {
  const double value = find_setting(model, &Reader::find_number, name).value_or(fallback);
  if (value <= 0) model.refuse(fmt::format("the RoPE setting {} is not positive", name.huggingface));
  return value;
}

double original_context(const Reader& model) {
  return positive(model, {"rope.scaling.original_context_length", "original_max_position_embeddings"},
                  model.trained_context());
}

// Slows the pairs that turn too few times over the original context, and leaves the fast ones alone.
void scale_llama3(const Reader& model, double factor, std::vector<double>& turns) {
  const double context = original_context(model);
  const double low = positive(model, {"", "low_freq_factor"}, 1);
  const double high = positive(model, {"", "high_freq_factor"}, 4);
  for (double& rate : turns) {
    const double kept = high > low ? std::clamp((context * rate - low) / (high - low), 0.0, 1.0) : context * rate > low;
    rate *= kept + (1 - kept) / factor;
  }
}

void scale_yarn(const Reader& model, double base, double factor, RopeSpec& rope) {
  std::vector<double>& turns = rope.turns.values;
  const auto pairs = static_cast<double>(turns.size());
  const auto pair_turning = [&](double times) {
    return pairs * std::log(original_context(model) / (kTurn * times)) / std::log(base);
  };
  const double low =
      std::max(0.0, std::floor(pair_turning(positive(model, {"rope.scaling.yarn_beta_fast", "beta_fast"}, 32))));
  const double high = std::min(
      2 * pairs - 1, std::ceil(pair_turning(positive(model, {"rope.scaling.yarn_beta_slow", "beta_slow"}, 1))));
  for (size_t j = 0; j < turns.size(); ++j) {
    const double slowed = std::clamp((static_cast<double>(j) - low) / std::max(high - low, 1e-3), 0.0, 1.0);
    turns[j] *= 1 - slowed + slowed / factor;
  }
  rope.magnitude =
      static_cast<float>(positive(model, {"", "attention_factor"}, 1 + 0.1 * std::log(std::max(factor, 1.0))));
}

// There are factors for short texts too. Switching to those would make a token's keys depend on how its text goes on.
void scale_longrope(const Reader& model, RopeSpec& rope) {
  std::vector<double>& turns = rope.turns.values;
  if (!find_setting(model.layer(0), &Reader::find_number, {"", "long_factor"}))
    model.refuse("its longrope has no factors");
  for (int j = 0; j < std::ssize(turns); ++j) turns[j] /= positive(model.layer(j), {"", "long_factor"}, 1);
  const double context = std::max(original_context(model), 2.0);
  const double factor = std::max(positive(model, {"", "factor"}, model.trained_context() / context), 1.0);
  rope.magnitude = static_cast<float>(
      positive(model, {"", "attention_factor"}, std::sqrt(1 + std::log(factor) / std::log(context))));
}

RopeSpec unscaled_rope(const Reader& model, int head_size, int dimensions, double base) {
  if (dimensions % 2 != 0 || dimensions > head_size) {
    model.refuse(fmt::format("RoPE over {} dimensions does not suit heads of {}", dimensions, head_size));
  }
  RopeSpec rope;
  for (int j = 0; j < dimensions; j += 2)
    rope.turns.values.push_back(std::pow(base, -static_cast<double>(j) / dimensions) / kTurn);
  return rope;
}

// GGUF stores the kinds of scaling that it has no keys for as divisors.
void apply_divisors(const Reader& model, RopeSpec& rope) {
  const Reader whole = model.layer(-1);
  for (const Name name : {Name{"rope_freqs.weight"}, Name{"rope_factors_long.weight"}}) {
    if (!whole.has_tensor(name)) continue;
    const std::vector<float> divisors = whole.constants(name, rope.turns.values.size()).values;
    for (size_t j = 0; j < divisors.size(); ++j) rope.turns.values[j] /= divisors[j];
  }
  if (whole.has_tensor({"rope_factors_long.weight"}))
    rope.magnitude = model.positive_number({"rope.scaling.attn_factor"}, 1);
}

}  // namespace

RopeSpec read_rope(const Reader& model, int head_size) {
  std::optional<std::string> kind = find_setting(model, &Reader::find_text, {"rope.scaling.type", "rope_type"});
  if (!kind) kind = model.find_text({"", "rope_scaling.type"});
  const auto turning = static_cast<int>(std::min(1.0, positive(model, {"", "partial_rotary_factor"}, 1)) * head_size);
  const int dimensions =
      model.positive_count({"rope.dimension_count", ""}, kind == "proportional" ? head_size : turning);
  const double base = positive(model, {"rope.freq_base", "rope_theta"}, 10000);
  RopeSpec rope = unscaled_rope(model, head_size, dimensions, base);
  std::vector<double>& turns = rope.turns.values;
  if (kind && kind != "default" && kind != "none") {
    const double factor = positive(model, {"rope.scaling.factor", "factor"}, 1);
    if (kind == "llama3") {
      scale_llama3(model, factor, turns);
    } else if (kind == "yarn") {
      scale_yarn(model, base, factor, rope);
    } else if (kind == "longrope") {
      scale_longrope(model, rope);
    } else if (kind == "linear" || kind == "proportional") {
      for (double& rate : turns) rate /= factor;
      if (kind == "proportional") std::fill(turns.begin() + std::min(turning, dimensions) / 2, turns.end(), 0);
    } else {
      model.refuse(fmt::format(
          "its RoPE scaling is {}, and only linear, llama3, longrope, proportional and yarn are supported", *kind));
    }
  }
  apply_divisors(model, rope);
  return rope;
}

// The inner names are Ollama's, and those of Gemma 3's first files.
RopeSpec read_sliding_rope(const Reader& model, int head_size) {
  const auto kind = model.find_text({"", "rope_parameters.sliding_attention.rope_type"});
  if (kind && kind != "default") model.refuse("scaled RoPE in sliding-window layers is not supported");
  const double share = std::min(1.0, positive(model, {"", "sliding_attention.partial_rotary_factor"}, 1));
  const int dimensions =
      model.positive_count({"rope.dimension_count_swa"},
                           model.positive_count({"rope.swa.dimension_count"}, static_cast<int>(share * head_size)));
  const double base = positive(model, {"rope.freq_base_swa", "sliding_attention.rope_theta"},
                               positive(model, {"rope.swa.freq_base", "rope_local_base_freq"}, 10000));
  return unscaled_rope(model, head_size, dimensions, base);
}

std::vector<float> mean_after_rope(const RopeSpec& rope, std::span<const float> heads, int head_size, int positions) {
  std::vector<float> means(heads.begin(), heads.end());
  const size_t pairs = rope.turns.values.size();
  for (size_t head = 0; head < means.size(); head += head_size) {
    for (size_t j = 0; j < pairs; ++j) {
      float& a = means[head + (rope.adjacent ? 2 * j : j)];
      float& b = means[head + (rope.adjacent ? 2 * j + 1 : j + pairs)];
      // The centre of an arc of the unit circle.
      const double half_angle = kTurn * rope.turns.values[j] * positions / 2;
      const double length = rope.magnitude * (half_angle != 0 ? std::sin(half_angle) / half_angle : 1);
      const std::complex<double> mean = std::complex<double>(a, b) * std::polar(1.0, half_angle) * length;
      a = static_cast<float>(mean.real());
      b = static_cast<float>(mean.imag());
    }
  }
  return means;
}

}  // namespace tidepool
