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

// A small tensor, converted on the host. An empty one stands for an absent weight.
template <typename T>
struct Constants {
  std::vector<T> values;
  Buffer loaded;

  const T* data() const { return loaded.data<T>(); }
};

struct Linear {
  MatrixSource source;
  Constants<float> bias;
  std::shared_ptr<const Matrix> loaded;
};

struct RopeSpec {
  Constants<double> turns;  // as in Rope
  bool adjacent = false;
  float magnitude = 1;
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
};

struct DeltaMixer {
  DeltaShape shape;
  Constants<float> conv;
  Constants<float> decay;
  Constants<float> dt_bias;
  Constants<float> norm;
};

struct Expert {
  Linear gate_up;
  Linear down;
};

struct Mixture {
  Routing routing;
  Linear router;
  std::vector<Expert> experts;  // one for each of its outputs
};

// x += mixer_out(mixer(mixer_in(norm(x))));  x += down(gate_up(norm(x)))
struct Layer {
  Constants<float> mixer_norm;
  Linear mixer_in;
  std::variant<AttentionMixer, DeltaMixer> mixer;
  Linear mixer_out;
  Constants<float> ffn_norm;
  Linear gate_up;
  Linear down;
  std::optional<Mixture> mixture;  // in place of those two

  // Calls visit(weight) for each Linear and Constants. `Self` is Layer, const or not.
  template <typename Self, typename Visit>
  static void for_each_weight(Self& layer, Visit&& visit) {
    const auto each = [&](auto&... weights) { (visit(weights), ...); };
    each(layer.mixer_norm, layer.mixer_in, layer.mixer_out, layer.ffn_norm);
    if (layer.mixture) {
      visit(layer.mixture->router);
      for (auto& expert : layer.mixture->experts) each(expert.gate_up, expert.down);
    } else {
      each(layer.gate_up, layer.down);
    }
    if (auto* attention = std::get_if<AttentionMixer>(&layer.mixer))
      each(attention->rope.turns, attention->query_norm, attention->key_norm, attention->key_offset);
    if (auto* delta = std::get_if<DeltaMixer>(&layer.mixer))
      each(delta->conv, delta->decay, delta->dt_bias, delta->norm);
  }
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

  std::unique_ptr<Model> drafter;  // it runs on the same device, and keeps its keys and values in the same chunks
  std::optional<Bridge> bridge;    // in a drafter, unless it is an ordinary model

  bool recurrent() const {
    return std::ranges::any_of(layers,
                               [](const Layer& layer) { return std::holds_alternative<DeltaMixer>(layer.mixer); });
  }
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
