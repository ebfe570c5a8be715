#include "engine/cache/fingerprint.h"

#include <xxhash.h>

#include <cmath>
#include <type_traits>
#include <vector>

#include "base/thread_pool.h"
#include "format/awq.h"

namespace tidepool {
namespace {

// Raise it whenever the same model and settings come to give other bytes, as with a new page format.
constexpr int kLayoutVersion = 1;

class Description {
 public:
  template <typename... Numbers>
  void add(Numbers... numbers) {
    (numbers_.push_back(static_cast<double>(numbers)), ...);
  }

  // Leaves the digest as it is if they are all zero.
  template <typename... Numbers>
  void add_if_any(Numbers... numbers) {
    if (((static_cast<double>(numbers) != 0) || ...)) add(numbers...);
  }

  template <typename T>
  void add_weight(const Constants<T>& constants) {
    blocks_.push_back(std::as_bytes(std::span(constants.values)));
  }

  void add_weight(const Linear& linear) { add_matrix(linear.source, linear.bias); }

  void add_weight(const ExpertWeights& experts) {
    for (const ExpertSource& expert : experts.source.each) {
      add_matrix(expert.gate_up, {});
      add_matrix(expert.down, {});
    }
  }

  Digest digest(int threads) const {
    std::vector<XXH128_hash_t> hashes(blocks_.size());
    ThreadPool(threads).for_each(static_cast<int>(blocks_.size()), [&](int i, int /*thread*/) {
      hashes[i] = XXH3_128bits(blocks_[i].data(), blocks_[i].size());
    });
    return sha256({std::as_bytes(std::span(numbers_)), std::as_bytes(std::span(hashes))});
  }

 private:
  void add_matrix(const MatrixSource& source, const Constants<float>& bias) {
    for (const TensorView& part : source.parts) {
      add(part.type, part.rows, part.columns);
      if (part.awq == nullptr) {
        add_bytes(part);
      } else {
        for (const TensorView& stored : {part.awq->codes, part.awq->zeros, part.awq->scales}) add_bytes(stored);
      }
    }
    add_if_any(source.activation);
    add_weight(bias);
  }

  void add_bytes(const TensorView& tensor) { blocks_.emplace_back(tensor.data, tensor.bytes()); }

  std::vector<double> numbers_;
  std::vector<std::span<const std::byte>> blocks_;
};

void describe_weights(const Model& model, bool indexed, Description& all) {
  all.add_weight(model.embedding);
  all.add_if_any(model.rings);
  if (const auto& inputs = model.token_inputs) {
    all.add_weight(inputs->table);
    all.add_weight(inputs->projection);
    all.add_weight(inputs->norm);
  }
  for (const Layer& layer : model.layers) {
    Layer::for_each_weight(layer, [&](const auto& weight) { all.add_weight(weight); });
    if (const auto& mixture = layer.mixture) {
      all.add(mixture->routing().used, mixture->routing().normalized);
      all.add_if_any(mixture->routing().sigmoid, mixture->logit_cap);
    }
    if (layer.output_norms) all.add(layer.output_norms->scale);
    if (const auto* attention = std::get_if<AttentionMixer>(&layer.mixer)) {
      const AttentionShape& shape = attention->shape;
      all.add(shape.heads, shape.kv_heads, shape.head_size, shape.window, shape.key_type, shape.value_type);
      all.add(indexed ? shape.index_bits : 0, attention->gated, attention->score_scale, attention->rope.adjacent,
              attention->rope.magnitude);
      all.add_if_any(shape.score_cap, attention->norms_values, attention->kv_layer.value_or(-1) + 1);
      all.add_if_any(std::log2(attention->key_scale), std::log2(attention->value_scale));
    } else {
      const DeltaShape& shape = std::get<DeltaMixer>(layer.mixer).shape;
      all.add(shape.key_heads, shape.value_heads, shape.tiled);
    }
  }
  if (!model.bridge) return;
  Bridge::for_each_weight(*model.bridge, [&](const auto& weight) { all.add_weight(weight); });
  for (const Bridge::Capture& capture : model.bridge->captures) all.add(capture.layer);
}

}  // namespace

Digest fingerprint(const Model& model, const Plan& plan, size_t state_bytes) {
  Description all;
  const KvConfig& kv = plan.limits.kv;
  // Each kind of device lays out recurrent state in its own way.
  all.add(kLayoutVersion, plan.device.kind, kv.indexed(), kv.summarized(), model.epsilon, model.embedding_scale);
  if (kv.prefill.mode == Prefill::sparse) all.add(kv.prefill.mode);  // for its section
  if (model.rings) all.add(state_bytes);                             // a short window shortens them
  for (const ModelPart& part : std::span(plan.parts).subspan(1)) all.add(part.device.kind, part.layers.first);
  describe_weights(model, kv.indexed(), all);
  if (const Model* drafter = model.drafter.get()) {
    all.add(drafter->epsilon, drafter->embedding_scale);
    describe_weights(*drafter, false, all);
  }
  const Digest digest = all.digest(plan.device.threads);
  model.check_files_unchanged();  // or these were not the weights that the devices have
  return digest;
}

}  // namespace tidepool
