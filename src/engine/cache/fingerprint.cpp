#include "engine/cache/fingerprint.h"

#include <xxhash.h>

#include <type_traits>
#include <vector>

#include "base/thread_pool.h"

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

  template <typename T>
  void add_weight(const Constants<T>& constants) {
    blocks_.push_back(std::as_bytes(std::span(constants.values)));
  }

  void add_weight(const Linear& linear) {
    for (const TensorView& part : linear.source.parts) {
      add(part.type, part.rows, part.columns);
      blocks_.emplace_back(part.data, part.bytes());
    }
    add_weight(linear.bias);
  }

  Digest digest(int threads) const {
    std::vector<XXH128_hash_t> hashes(blocks_.size());
    ThreadPool(threads).for_each(static_cast<int>(blocks_.size()), [&](int i, int /*thread*/) {
      hashes[i] = XXH3_128bits(blocks_[i].data(), blocks_[i].size());
    });
    return sha256({std::as_bytes(std::span(numbers_)), std::as_bytes(std::span(hashes))});
  }

 private:
  std::vector<double> numbers_;
  std::vector<std::span<const std::byte>> blocks_;
};

void describe_weights(const Model& model, bool indexed, Description& all) {
  all.add_weight(model.embedding);
  for (const Layer& layer : model.layers) {
    Layer::for_each_weight(layer, [&](const auto& weight) { all.add_weight(weight); });
    if (layer.mixture) all.add(layer.mixture->routing.used, layer.mixture->routing.normalized);
    if (const auto* attention = std::get_if<AttentionMixer>(&layer.mixer)) {
      const AttentionShape& shape = attention->shape;
      all.add(shape.heads, shape.kv_heads, shape.head_size, shape.window, shape.key_type, shape.value_type);
      all.add(indexed ? shape.index_bits : 0, attention->gated, attention->score_scale, attention->rope.adjacent,
              attention->rope.magnitude);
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

Digest fingerprint(const Model& model, const Plan& plan) {
  Description all;
  const KvConfig& kv = plan.limits.kv;
  // Each kind of device lays out recurrent state in its own way.
  all.add(kLayoutVersion, plan.device.kind, kv.indexed(), kv.summarized(), model.epsilon, model.embedding_scale);
  if (kv.prefill.mode == Prefill::sparse) all.add(kv.prefill.mode);  // for its section
  describe_weights(model, kv.indexed(), all);
  if (const Model* drafter = model.drafter.get()) {
    all.add(drafter->epsilon, drafter->embedding_scale);
    describe_weights(*drafter, false, all);
  }
  return all.digest(plan.device.threads);
}

}  // namespace tidepool
