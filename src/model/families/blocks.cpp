#include "model/families/blocks.h"

#include <fmt/core.h>

#include <cmath>
#include <utility>

#include "model/families/rope.h"

namespace tidepool {
namespace {

constexpr int kMaxHeads = 1024;
constexpr Name kKeys{"attn_k", "self_attn.k_proj"};
constexpr Name kQueryNorm{"attn_q_norm", "self_attn.q_norm"};

// With heads of the size that the file has.
AttentionShape read_heads(const Reader& reader, int hidden, const AttentionStyle& style) {
  if (style.sized_by_tensors) {
    const int size = reader.weight(kQueryNorm).columns;
    const Reader owner = reader.layer(style.kv_layer.value_or(reader.layer_index()));
    return {reader.weight(kQueries).rows / size, owner.weight(kKeys).rows / size, size, style.window};
  }
  const int heads = reader.positive_count({"attention.head_count", "num_attention_heads"});
  return {heads, reader.positive_count({"attention.head_count_kv", "num_key_value_heads"}, heads),
          reader.positive_count({"attention.key_length", "head_dim"}, hidden / heads), style.window};
}

void check_heads(const Reader& reader, const AttentionShape& shape, const AttentionStyle& style) {
  const int size = shape.head_size;
  const bool can_pad = size > 64 && size < 128 && !style.head_norms && !style.gated;
  if (size != 64 && size != 128 && size != 256 && size != 512 && !can_pad) {
    reader.refuse(fmt::format("its attention heads have size {}, and only 64 to 128, 256 and 512 are supported", size));
  }
  if (shape.heads > kMaxHeads || std::min(shape.heads, shape.kv_heads) == 0 || shape.heads % shape.kv_heads != 0 ||
      shape.group() > kMaxGroup) {
    reader.refuse(fmt::format("it has {} query heads on {} KV heads, and only equal groups of up to {} are supported",
                              shape.heads, shape.kv_heads, kMaxGroup));
  }
}

Linear read_projections(const Reader& reader, int hidden, const AttentionShape& shape, const AttentionStyle& style) {
  const int queries = shape.heads * shape.head_size * (style.gated ? 2 : 1);
  const int keys = shape.kv_heads * shape.head_size;
  if (style.kv_layer) return reader.linear(hidden, {{kQueries, queries}});
  if (const Name fused{"attn_qkv", "self_attn.qkv_proj"}; reader.has_module(fused))
    return reader.linear(hidden, {{fused, queries + 2 * keys}});
  const Name values{"attn_v", "self_attn.v_proj"};
  return reader.linear(
      hidden,
      {{kQueries, queries}, {kKeys, keys}, {style.norms_values && !reader.has_module(values) ? kKeys : values, keys}});
}

// A tensor with the gate's rows and then the others.
Linear read_joined_gate_up(const Reader& reader, int hidden, Name name) {
  const int width = reader.weight(name).rows / 2;
  Linear linear = reader.linear(hidden, {{name, 2 * width}});
  const TensorView both = linear.source.parts.front();
  linear.source.parts = {both.slice(0, width), both.slice(width, width)};
  return linear;
}

}  // namespace

void read_attention(const Reader& reader, int hidden, const AttentionStyle& style, Layer& layer) {
  const AttentionShape shape = read_heads(reader, hidden, style);
  check_heads(reader, shape, style);
  const int size = shape.head_size;
  const auto rope = style.sliding_rope && style.window > 0 ? read_sliding_rope : read_rope;
  AttentionMixer mixer{.shape = shape,
                       .gated = style.gated,
                       .score_scale = 1 / std::sqrt(static_cast<float>(size)),
                       .rope = style.without_rope ? RopeSpec() : rope(reader, size),
                       .norms_values = style.norms_values,
                       .narrow_head = size % 64 != 0 ? std::optional(size) : std::nullopt,
                       .kv_layer = style.kv_layer};
  mixer.shape.head_size = round_up(size, 64);
  mixer.rope.adjacent = style.adjacent_rope;
  if (style.head_norms) {
    mixer.query_norm = reader.norm(kQueryNorm, size, style.norms_less_one);
    if (!style.kv_layer) mixer.key_norm = reader.norm({"attn_k_norm", "self_attn.k_norm"}, size, style.norms_less_one);
  }
  layer.mixer_in = read_projections(reader, hidden, shape, style);
  const std::string_view out = reader.has_module({"", "self_attn.dense"}) ? "self_attn.dense" : "self_attn.o_proj";
  layer.mixer_out = reader.linear(shape.heads * size, {{{"attn_output", out}, hidden}});

  // Qwen2's key biases can dwarf the keys. Left in, they would give all keys one index code and waste their precision.
  if (const std::span bias = layer.mixer_in.bias.values; !bias.empty() && !style.head_norms && !mixer.narrow_head) {
    const int first = Projections{.gated = style.gated}.keys_offset(mixer.shape);
    mixer.key_offset.values = mean_after_rope(
        mixer.rope, bias.subspan(first, static_cast<size_t>(shape.kv_heads) * size), size, reader.trained_context());
  }
  layer.mixer = std::move(mixer);
}

int read_window(const Reader& reader, int period, bool first_is_full) {
  // GGUF has a flag for each layer, or the period.
  constexpr Name kPattern{"attention.sliding_window_pattern", "sliding_window_pattern"};
  const int pattern = reader.find_count(kPattern).value_or(period);
  const std::optional<std::string> kind = reader.find_text({"", "layer_types"});
  const bool slides = kind          ? kind == "sliding_attention"
                      : pattern > 1 ? (reader.layer_index() + (first_is_full ? 0 : 1)) % pattern != 0
                                    : pattern == 1 && reader.is_per_layer(kPattern);
  return slides ? reader.find_count({"attention.sliding_window", "sliding_window"}).value_or(0) : 0;
}

void read_gated_delta(const Reader& reader, int hidden, Layer& layer) {
  const Reader all = reader.layer(-1);  // recurrent layers share one shape
  const DeltaShape shape{.key_heads = all.positive_count({"ssm.group_count", "linear_num_key_heads"}),
                         .value_heads = all.positive_count({"ssm.time_step_rank", "linear_num_value_heads"}),
                         .tiled = reader.is_gguf() && all.find_count({"ssm.v_head_reordered", ""}) != 0};
  if (reader.positive_count({"ssm.state_size", "linear_key_head_dim"}) != DeltaShape::kHeadSize ||
      reader.positive_count({"ssm.conv_kernel", "linear_conv_kernel_dim"}) != DeltaShape::kConvWidth ||
      shape.value_heads > kMaxHeads || shape.value_heads % shape.key_heads != 0 || shape.value_heads % 2 != 0) {
    reader.refuse(
        "only DeltaNet with an even number of heads of 128 in equal groups and a convolution of 4 is supported");
  }
  layer.mixer_in = reader.linear(hidden, {{{"attn_qkv", "linear_attn.in_proj_qkv"}, shape.channels()},
                                          {{"attn_gate", "linear_attn.in_proj_z"}, shape.outputs()},
                                          {{"ssm_alpha", "linear_attn.in_proj_a"}, shape.value_heads},
                                          {{"ssm_beta", "linear_attn.in_proj_b"}, shape.value_heads}});
  layer.mixer_out = reader.linear(shape.outputs(), {{{"ssm_out", "linear_attn.out_proj"}, hidden}});

  const std::string_view dt_bias = reader.has_tensor({"ssm_dt", ""}) ? "ssm_dt" : "ssm_dt.bias";  // Ollama's name
  DeltaMixer mixer{.shape = shape,
                   .conv = reader.constants({"ssm_conv1d.weight", "linear_attn.conv1d.weight"},
                                            static_cast<size_t>(shape.channels()) * DeltaShape::kConvWidth),
                   .decay = reader.constants({"ssm_a", "linear_attn.A_log"}, shape.value_heads),
                   .dt_bias = reader.constants({dt_bias, "linear_attn.dt_bias"}, shape.value_heads),
                   .norm = reader.norm({"ssm_norm", "linear_attn.norm"}, DeltaShape::kHeadSize)};
  if (!reader.is_gguf()) {
    for (float& decay : mixer.decay.values) decay = -std::exp(decay);
  }
  layer.mixer = std::move(mixer);
}

void read_mlp(const Reader& reader, int hidden, Activation activation, Layer& layer) {
  Name down{"ffn_down", "mlp.down_proj"};
  if (const Name joined{"", "shared_mlp.input_linear"}; reader.has_module(joined)) {  // Granite 4
    layer.gate_up = read_joined_gate_up(reader, hidden, joined);
    down = {"", "shared_mlp.output_linear"};
  } else if (reader.architecture() == "phi3") {
    layer.gate_up = read_joined_gate_up(reader, hidden, {"ffn_up", "mlp.gate_up_proj"});
  } else {
    const Name gate{"ffn_gate", "mlp.gate_proj"};
    const bool varies = reader.find_count({"", "use_double_wide_mlp"}) == 1;  // in Gemma 4
    const int width =
        varies ? reader.weight(gate).rows : reader.positive_count({"feed_forward_length", "intermediate_size"});
    layer.gate_up = reader.linear(hidden, {{gate, width}, {{"ffn_up", "mlp.up_proj"}, width}});
  }
  layer.gate_up.source.gated = true;
  layer.gate_up.source.activation = activation;
  layer.down = reader.linear(layer.gate_up.source.outputs(), {{down, hidden}});
}

void read_feed_forward(const Reader& reader, int hidden, Layer& layer) {
  if (const auto activation = reader.find_text({"", "hidden_act"}); activation && activation != "silu") {
    reader.refuse(fmt::format("its activation is {}, and only silu is supported", *activation));
  }
  layer.mixture = read_mixture(reader, hidden, Activation::silu);
  if (!layer.mixture) read_mlp(reader, hidden, Activation::silu, layer);
}

Layer read_dense_layer(const Reader& reader, int hidden, const AttentionStyle& style) {
  Layer layer;
  layer.mixer_norm = reader.norm(kMixerNorm, hidden);
  read_attention(reader, hidden, style, layer);
  const bool renamed = reader.has_tensor({"post_attention_norm.weight", ""});
  layer.ffn_norm = reader.norm(renamed ? Name{"post_attention_norm"} : kFfnNorm, hidden);
  read_feed_forward(reader, hidden, layer);
  return layer;
}

float read_epsilon(const Reader& reader) {
  constexpr Name kEpsilon{"attention.layer_norm_rms_epsilon", "rms_norm_eps"};
  const double of_layer_norm = reader.find_number({"attention.layer_norm_epsilon", "layer_norm_eps"}).value_or(1e-6);
  const double epsilon = reader.find_number(kEpsilon).value_or(of_layer_norm);
  if (epsilon < 0 || epsilon > 1) reader.refuse(reader.setting_name(kEpsilon) + " is out of range");
  return static_cast<float>(epsilon);
}

float read_cap(const Reader& reader, Name name) {
  return reader.find_number(name).value_or(0) == 0 ? 0 : reader.positive_number(name, 0);
}

}  // namespace tidepool
