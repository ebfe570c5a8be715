#include "model/blocks.h"

#include <fmt/core.h>

#include <cmath>
#include <utility>

#include "model/rope.h"

namespace tidepool {
namespace {

constexpr int kMaxHeads = 1024;

}  // namespace

void read_attention(const Reader& reader, int hidden, const AttentionStyle& style, Layer& layer) {
  const int heads = reader.positive_count({"attention.head_count", "num_attention_heads"});
  const int kv_heads = reader.positive_count({"attention.head_count_kv", "num_key_value_heads"}, heads);
  const int size = reader.positive_count({"attention.key_length", "head_dim"}, hidden / heads);
  if (size != 64 && size != 128 && size != 256) {
    reader.refuse(fmt::format("its attention heads have size {}, and only 64, 128 and 256 are supported", size));
  }
  if (heads > kMaxHeads || heads % kv_heads != 0 || heads / kv_heads > kMaxGroup) {
    reader.refuse(fmt::format("it has {} query heads on {} KV heads, and only equal groups of up to {} are supported",
                              heads, kv_heads, kMaxGroup));
  }
  AttentionMixer mixer{.shape = {heads, kv_heads, size, style.window},
                       .gated = style.gated,
                       .score_scale = 1 / std::sqrt(static_cast<float>(size)),
                       .rope = style.without_rope ? RopeSpec() : read_rope(reader, size)};
  mixer.rope.adjacent = style.adjacent_rope;
  if (style.head_norms) {
    mixer.query_norm = reader.norm({"attn_q_norm", "self_attn.q_norm"}, size, style.norms_less_one);
    mixer.key_norm = reader.norm({"attn_k_norm", "self_attn.k_norm"}, size, style.norms_less_one);
  }
  layer.mixer_in = reader.linear(hidden, {{{"attn_q", "self_attn.q_proj"}, heads * size * (style.gated ? 2 : 1)},
                                          {{"attn_k", "self_attn.k_proj"}, kv_heads * size},
                                          {{"attn_v", "self_attn.v_proj"}, kv_heads * size}});
  layer.mixer_out = reader.linear(heads * size, {{{"attn_output", "self_attn.o_proj"}, hidden}});

  // Qwen2's key biases can dwarf the keys. Left in, they would give all keys one index code and waste their precision.
  if (const std::span bias = layer.mixer_in.bias.values; !bias.empty() && !style.head_norms) {
    const int first = Projections{.gated = style.gated}.keys_offset(mixer.shape);
    mixer.key_offset.values = mean_after_rope(mixer.rope, bias.subspan(first, static_cast<size_t>(kv_heads) * size),
                                              size, reader.trained_context());
  }
  layer.mixer = std::move(mixer);
}

void read_gated_delta(const Reader& reader, int hidden, Layer& layer) {
  const DeltaShape shape{.key_heads = reader.positive_count({"ssm.group_count", "linear_num_key_heads"}),
                         .value_heads = reader.positive_count({"ssm.time_step_rank", "linear_num_value_heads"}),
                         .tiled = reader.is_gguf() && reader.find_count({"ssm.v_head_reordered", ""}) != 0};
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

void read_feed_forward(const Reader& reader, int hidden, Layer& layer) {
  if (const auto activation = reader.find_text({"", "hidden_act"}); activation && activation != "silu") {
    reader.refuse(fmt::format("its activation is {}, and only silu is supported", *activation));
  }
  layer.mixture = read_mixture(reader, hidden);
  if (layer.mixture) return;
  if (reader.has_tensor({"", "shared_mlp.input_linear.weight"})) {
    // Granite 4 keeps the gate's rows and then the others in one tensor.
    const int width = reader.positive_count({"", "shared_intermediate_size"});
    layer.gate_up = reader.linear(hidden, {{{"", "shared_mlp.input_linear"}, 2 * width}});
    const TensorView both = layer.gate_up.source.parts.front();
    layer.gate_up.source.parts = {{both.type, width, hidden, both.data}, {both.type, width, hidden, both.row(width)}};
    layer.down = reader.linear(width, {{{"", "shared_mlp.output_linear"}, hidden}});
  } else {
    const int width = reader.positive_count({"feed_forward_length", "intermediate_size"});
    layer.gate_up = reader.linear(hidden, {{{"ffn_gate", "mlp.gate_proj"}, width}, {{"ffn_up", "mlp.up_proj"}, width}});
    layer.down = reader.linear(width, {{{"ffn_down", "mlp.down_proj"}, hidden}});
  }
  layer.gate_up.source.gated = true;
}

Layer read_dense_layer(const Reader& reader, int hidden, const AttentionStyle& style) {
  Layer layer;
  layer.mixer_norm = reader.norm(kMixerNorm, hidden);
  read_attention(reader, hidden, style, layer);
  const bool renamed = reader.has_tensor({"post_attention_norm.weight", ""});
  layer.ffn_norm = reader.norm({renamed ? "post_attention_norm" : "ffn_norm", "post_attention_layernorm"}, hidden);
  read_feed_forward(reader, hidden, layer);
  return layer;
}

float read_epsilon(const Reader& reader) {
  constexpr Name kEpsilon{"attention.layer_norm_rms_epsilon", "rms_norm_eps"};
  const double epsilon = reader.find_number(kEpsilon).value_or(1e-6);
  if (epsilon < 0 || epsilon > 1) reader.refuse(reader.setting_name(kEpsilon) + " is out of range");
  return static_cast<float>(epsilon);
}

}  // namespace tidepool
