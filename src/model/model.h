#pragma once

#include <algorithm>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "format/checkpoint.h"
#include "model/draft/feature_taps.h"
#include "model/layer.h"

namespace tidepool {

// A short vector for each token and layer: the mean, scaled to keep its size, of a row of a table and of a normed
// projection of the token's embedding.
struct TokenInputs {
  Linear table;
  Linear projection;
  Constants<float> norm;  // as long as one layer's part

  static void describe(auto& self, auto& to) {
    auto& [table, projection, norm] = self;
    to.weights(table, projection, norm);
  }
};

// A decoder as its family describes it.
struct Model {
  Checkpoint checkpoint;  // keeps the sources mapped
  std::string family;
  int hidden = 0;
  int vocabulary = 0;
  int trained_context = 0;
  float epsilon = 0;
  Linear embedding;  // a drafter with feature taps has none, and no `head`
  std::vector<Layer> layers;
  Constants<float> output_norm;
  Linear head;
  float embedding_scale = 1;
  float logit_cap = 0;  // unless 0, a logit l becomes logit_cap * tanh(l / logit_cap)
  Constants<float> output_norm_bias;
  std::optional<TokenInputs> token_inputs;
  bool rings = false;  // its sliding-window layers keep only their windows, outside the chunks

  std::unique_ptr<Model> drafter;           // it keeps its keys and values in the same chunks
  std::optional<FeatureTaps> feature_taps;  // in a drafter, unless it is an ordinary model

  bool in_ring(const AttentionMixer& attention) const { return rings && attention.shape.window > 0; }
  // Whether a sequence has more than its chunks, so that it can resume only where that was saved.
  bool stateful() const {
    return rings || std::ranges::any_of(layers, [](const Layer& layer) { return layer.attention() == nullptr; });
  }
  bool tied() const { return head.present() && head.source.parts.front().data == embedding.source.parts.front().data; }
  int token_input_width() const { return token_inputs ? token_inputs->table.source.inputs() : 0; }
  // Null unless this is a drafter of that kind.
  const BlockFilling* block_filling() const {
    return feature_taps ? std::get_if<BlockFilling>(&feature_taps->method) : nullptr;
  }

  // Throws if a file of the model or of its drafter has changed since it was opened.
  void check_files_unchanged() const;
};

// Consecutive layers of a model. The first range brings the embedding with it, and the last the output matrix.
struct LayerRange {
  int first;
  int end;

  bool empty() const { return end == first; }
  bool contains(int layer) const { return layer >= first && layer < end; }
  bool begins_model() const { return first == 0 && !empty(); }
  bool ends(const Model& model) const { return end == std::ssize(model.layers) && !empty(); }
};

inline LayerRange all_layers(const Model& model) { return {0, static_cast<int>(model.layers.size())}; }

struct KvFormat {
  KvType keys = KvType::q8_0;
  KvType values = KvType::q8_0;
  std::optional<int> index_bits;  // per dimension; by default enough for a code of 128 bits
};

void apply_format(const KvFormat& format, Model& model);

// Checks every setting and shape, and touches none of the large tensors.
Model read_model(const Checkpoint& checkpoint, const KvFormat& format);

}  // namespace tidepool
