#include "engine/cache/fingerprint.h"

#include <xxhash.h>

#include <vector>

#include "base/thread_pool.h"
#include "format/awq.h"
#include "model/draft/draft_model.h"
#include "model/precision.h"

namespace tidepool {
namespace {

// Raise it whenever the same model and settings come to give other bytes, as with a new page format.
constexpr int kLayoutVersion = 1;

// Gathers what the parts of a model describe. The names in disk caches rest on the order of both lists.
class Description {
 public:
  void weights(const auto&... each) { (add_weight(each), ...); }
  void optional_weights(const auto&... each) { ((each.present() ? add_weight(each) : void()), ...); }
  void settings(auto... each) { (settings_.push_back(static_cast<double>(each)), ...); }
  void optional_settings(auto... each) {
    if (((static_cast<double>(each) != 0) || ...)) settings(each...);
  }
  void index_settings(auto... each) { settings((indexed_ ? each : 0)...); }
  void implied(const auto&... /*each*/) {}

  // The final norm and the output matrix change nothing that is stored. The caller adds the two scalars and the
  // drafter.
  void add_model(const Model& model, const KvConfig& kv) {
    const auto& [checkpoint, family, hidden, vocabulary, trained_context, epsilon, embedding, layers, output_norm, head,
                 embedding_scale, logit_cap, output_norm_bias, token_inputs, rings, drafter, feature_taps] = model;
    indexed_ = kv.ranking == Ranking::index;
    end_part();
    weights(embedding);
    optional_settings(rings);
    end_part();
    if (token_inputs) add_part(*token_inputs);
    for (const Layer& layer : layers) add_part(layer);
    if (feature_taps) add_part(*feature_taps);
  }

  Digest digest(int threads) const {
    std::vector<XXH128_hash_t> hashes(blocks_.size());
    ThreadPool(threads).for_each(static_cast<int>(blocks_.size()), [&](int i, int /*thread*/) {
      hashes[i] = XXH3_128bits(blocks_[i].data(), blocks_[i].size());
    });
    return sha256({std::as_bytes(std::span(numbers_)), std::as_bytes(std::span(hashes))});
  }

 private:
  void add_part(const auto& part) {
    describe(part, *this);
    end_part();
  }

  // A part's settings follow the shapes of all its matrices.
  void end_part() {
    numbers_.insert(numbers_.end(), settings_.begin(), settings_.end());
    settings_.clear();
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

  void add_matrix(const MatrixSource& source, const Constants<float>& bias) {
    for (const TensorView& part : source.parts) {
      add_numbers(part.type, part.rows, part.columns);
      if (part.awq == nullptr) {
        add_bytes(part);
      } else {
        for (const TensorView& stored : {part.awq->codes, part.awq->zeros, part.awq->scales}) add_bytes(stored);
      }
    }
    if (source.activation != Activation::silu) add_numbers(source.activation);
    add_weight(bias);
  }

  void add_numbers(auto... each) { (numbers_.push_back(static_cast<double>(each)), ...); }
  void add_bytes(const TensorView& tensor) { blocks_.emplace_back(tensor.data, tensor.bytes()); }

  bool indexed_ = false;
  std::vector<double> settings_;  // of the open part
  std::vector<double> numbers_;
  std::vector<std::span<const std::byte>> blocks_;
};

}  // namespace

Digest fingerprint(const Model& model, const Plan& plan, size_t state_bytes) {
  Description all;
  const KvConfig& kv = plan.limits.kv;
  all.settings(kLayoutVersion, plan.device.backend().traits().id, kv.ranking == Ranking::index,
               kv.ranking == Ranking::summaries, model.epsilon, model.embedding_scale);
  if (kv.prefill.mode == Prefill::sparse) all.settings(kv.prefill.mode);  // for its section
  if (model.rings) all.settings(state_bytes);                             // a short context length shortens them
  if (plan.gpu() != nullptr && plan.gpu()->precision != usual_precision(model)) all.settings(plan.gpu()->precision);
  for (const ModelPart& part : std::span(plan.parts).subspan(1))
    all.settings(part.device.backend().traits().id, part.layers.first);
  all.add_model(model, kv);
  if (const Model* drafter = model.drafter.get()) {
    all.settings(drafter->epsilon, drafter->embedding_scale);
    all.add_model(*drafter, DraftModel::cache_beside(kv));
  }
  const Digest digest = all.digest(plan.device.threads);
  model.check_files_unchanged();  // or these were not the weights that the devices have
  return digest;
}

}  // namespace tidepool
