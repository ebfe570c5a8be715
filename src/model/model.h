#pragma once

#include <algorithm>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "device/device.h"
#include "format/checkpoint.h"

// A decoder as its family describes it. Each weight knows its source from the start, which is enough to plan memory,
// and gains a copy on a device when it is loaded.
namespace tidepool {

// A small tensor, converted on the host.
template <typename T>
struct Constants {
  std::vector<T> values;
  Buffer loaded;

  bool present() const { return !values.empty(); }
  const T* data() const { return loaded.data<T>(); }
};

struct Linear {
  MatrixSource source;
  Constants<float> bias;
  std::shared_ptr<const Matrix> loaded;

  bool present() const { return !source.parts.empty(); }
};

struct RopeSpec {
  Constants<double> turns;  // as in Rope
  bool adjacent = false;
  float magnitude = 1;

  Rope times(float factor) const { return {turns.data(), 2 * static_cast<int>(turns.values.size()), adjacent, factor}; }
};

struct AttentionMixer {
  AttentionShape shape;
  bool gated = false;
  float score_scale = 1;
  RopeSpec rope;
  Constants<float> query_norm;
  Constants<float> key_norm;
  Constants<float> key_offset;  // as in AppendArgs
  bool sees_block = false;      // the rows of a span see the later ones too
  bool norms_values = false;
  int narrow_head = 0;          // unless 0, the projections have heads of this size, which zeros fill up to the shape's
  std::optional<int> kv_layer;  // it has no keys and values, and attends to those of this earlier layer
  Linear output_gate;  // if present, each head's result, or each of its values, is multiplied by softplus(this)
  // What the projections' keys and values are multiplied by before they are stored; see choose_kv_scales().
  float key_scale = 1;
  float value_scale = 1;
};

struct DeltaMixer {
  DeltaShape shape;
  Constants<float> conv;
  Constants<float> decay;
  Constants<float> dt_bias;
  Constants<float> norm;
};

struct ExpertWeights {
  ExpertsSource source;
  std::vector<float> heat;  // as in ExpertSlots
  std::unique_ptr<const Experts> loaded;
};

struct Mixture {
  Routing& routing() { return experts.source.routing; }
  const Routing& routing() const { return experts.source.routing; }

  Linear router;
  ExpertWeights experts;
  Constants<float> biases;  // as in ExpertsArgs, like the next
  Constants<float> scales;
  float logit_cap = 0;

  // Where the layer has a dense block too, the two results are normed and added.
  Constants<float> router_norm;
  Constants<float> input_norm;
  Constants<float> output_norm;
  Constants<float> dense_output_norm;
};

// Gemma's, for what each block adds to the residual stream.
struct OutputNorms {
  Constants<float> mixer;
  Constants<float> ffn;
  float scale = 1;  // of the whole stream, as it leaves the layer
};

// A third block: x += norm(out(gelu(gate(x)) * this layer's part of the token's TokenInputs))
struct TokenGate {
  Linear gate;
  Linear out;
  Constants<float> norm;
};

template <typename Visit>
void visit_present(Visit& visit, auto&... weights) {
  ((weights.present() ? visit(weights) : void()), ...);
}

// x += mixer_out(mixer(mixer_in(norm(x))));  x += down(gate_up(norm(x)))
struct Layer {
  Constants<float> mixer_norm;
  Linear mixer_in;
  std::variant<AttentionMixer, DeltaMixer> mixer;
  Linear mixer_out;
  Constants<float> ffn_norm;
  Linear gate_up;  // if it is not gated, its activation is applied to all its outputs
  Linear down;
  std::optional<Mixture> mixture;  // in place of those two, or beside them

  // What only some families have.
  std::optional<OutputNorms> output_norms;
  std::optional<TokenGate> token_gate;
  Constants<float> mixer_norm_bias;  // which makes that norm a LayerNorm, like the next
  Constants<float> ffn_norm_bias;
  bool parallel = false;  // the feed-forward block reads what the mixer's LayerNorm gave

  const AttentionMixer* attention() const { return std::get_if<AttentionMixer>(&mixer); }

  // Calls visit(weight) for each Linear, ExpertWeights and Constants. `Self` is Layer, const or not.
  template <typename Self, typename Visit>
  static void for_each_weight(Self& layer, Visit&& visit) {
    const auto each = [&](auto&... weights) { (visit(weights), ...); };
    each(layer.mixer_norm, layer.mixer_in, layer.mixer_out, layer.ffn_norm);
    visit_present(visit, layer.gate_up, layer.down, layer.mixer_norm_bias, layer.ffn_norm_bias);
    if (auto& mixture = layer.mixture) {
      each(mixture->router, mixture->experts);
      visit_present(visit, mixture->biases, mixture->scales, mixture->router_norm, mixture->input_norm,
                    mixture->output_norm, mixture->dense_output_norm);
    }
    if (auto* attention = std::get_if<AttentionMixer>(&layer.mixer)) {
      each(attention->rope.turns, attention->query_norm, attention->key_norm, attention->key_offset);
      visit_present(visit, attention->output_gate);
    }
    if (auto* delta = std::get_if<DeltaMixer>(&layer.mixer))
      each(delta->conv, delta->decay, delta->dt_bias, delta->norm);
    if (auto& norms = layer.output_norms) each(norms->mixer, norms->ffn);
    if (auto& block = layer.token_gate) each(block->gate, block->out, block->norm);
  }
};

// A short vector for each token and layer: the mean, scaled to keep its size, of a row of a table and of a normed
// projection of the token's embedding.
struct TokenInputs {
  Linear table;
  Linear projection;
  Constants<float> norm;  // as long as one layer's part
};

// How a drafter reads its target, whose embedding and head it borrows. A token's features are the sum of projections of
// the target's residual stream; all of the drafter's layers make the keys and values of their history from those.
struct Bridge {
  struct Capture {
    int layer;  // the stream as it leaves this one of the target's
    Linear projection;
  };

  std::vector<Capture> captures;        // in order of layer
  std::vector<Linear> keys_and_values;  // per layer of the drafter
  Constants<float> feature_norm;
  std::shared_ptr<const void> storage;  // of the projections, which are cut from one matrix

  // A block drafter fills in all masked rows of a block at once.
  int block_rows = 0;
  Token mask = 0;

  // A prediction head goes token by token. Its one capture is of the token before, under the target's final norm and
  // then this one, and the token's own embedding joins it.
  Constants<float> capture_norm;
  Constants<float> token_norm;
  Linear token_projection;

  bool predicts_next() const { return block_rows == 0; }

  // As in Layer.
  template <typename Self, typename Visit>
  static void for_each_weight(Self& bridge, Visit&& visit) {
    for (auto& capture : bridge.captures) visit(capture.projection);
    for (auto& linear : bridge.keys_and_values) visit(linear);
    visit(bridge.feature_norm);
    if (!bridge.predicts_next()) return;
    visit(bridge.capture_norm);
    visit(bridge.token_norm);
    visit(bridge.token_projection);
  }
};

struct Model {
  Checkpoint checkpoint;  // keeps the sources mapped
  std::string family;
  int hidden = 0;
  int vocabulary = 0;
  int trained_context = 0;
  float epsilon = 0;
  Linear embedding;
  std::vector<Layer> layers;
  Constants<float> output_norm;
  Linear head;
  float embedding_scale = 1;
  float logit_cap = 0;  // as in CapArgs, unless 0
  Constants<float> output_norm_bias;
  std::optional<TokenInputs> token_inputs;
  bool rings = false;  // its sliding-window layers keep only their windows, outside the chunks

  std::unique_ptr<Model> drafter;  // it keeps its keys and values in the same chunks
  std::optional<Bridge> bridge;    // in a drafter, unless it is an ordinary model

  bool in_ring(const AttentionMixer& attention) const { return rings && attention.shape.window > 0; }
  // Whether a sequence has more than its chunks, so that it can resume only where that was saved.
  bool stateful() const {
    return rings || std::ranges::any_of(layers, [](const Layer& layer) { return layer.attention() == nullptr; });
  }
  // As Checkpoint::check_unchanged, for the drafter too.
  void check_files_unchanged() const;
  bool tied() const { return head.source.parts.front().data == embedding.source.parts.front().data; }
};

struct KvFormat {
  KvType keys = KvType::q8_0;
  KvType values = KvType::q8_0;
  int index_bits = 4;  // per dimension, or as many as a code has room for
};

void apply_format(const KvFormat& format, Model& model);

// Checks every setting and shape, and touches none of the large tensors.
Model read_model(const Checkpoint& checkpoint, const KvFormat& format);

}  // namespace tidepool
