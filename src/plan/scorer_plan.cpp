#include "plan/scorer_plan.h"

#include <algorithm>

#include "base/ascii.h"
#include "base/error.h"
#include "base/printable.h"
#include "model/runner.h"
#include "plan/recall_plan.h"

namespace tidepool {
namespace {

namespace fs = std::filesystem;

constexpr int kStep = 512;
constexpr int kLongestStepForParts = 2048;
// Longer parts would cost more memory and time in attention, and small models look things up less well in them.
constexpr int kLongestPart = 8192;
constexpr int kShortestPart = 512;
constexpr int kExactTokens = 2048;  // of a part
constexpr size_t kLayers = 4;
constexpr size_t kShallowModel = 8;  // attention layers

bool looks_like_scorer(const fs::path& file) {
  const std::string name = ascii_lower(file.filename().native());
  return name.ends_with(".gguf") && (name.starts_with("qwen3-0.6b") || name.starts_with("scorer"));
}

std::string find_scorer(const fs::path& target) {
  const fs::path folder = fs::is_directory(target) ? target : fs::absolute(target).parent_path();
  for (const fs::path& place : {folder, folder / "drafter", folder / "draft"}) {
    std::vector<fs::path> found;
    std::error_code absent;
    for (const fs::path& file : fs::directory_iterator(place, absent)) {
      if (looks_like_scorer(file)) found.push_back(file);
    }
    if (!found.empty()) return std::ranges::min(found);
  }
  fail(
      "this needs a scorer model, and there is no Qwen3-0.6B*.gguf or scorer*.gguf in {}, its drafter/ "
      "or its draft/; name one with --prefill-drafter",
      printable_path(folder));
}

// Those with chunks of their own.
std::vector<int> attention_layers(const Model& model) {
  std::vector<int> layers;
  for (int index = 0; index < std::ssize(model.layers); ++index) {
    const AttentionMixer* attention = model.layers[index].attention();
    if (attention != nullptr && !model.in_ring(*attention) && !attention->kv_layer) layers.push_back(index);
  }
  return layers;
}

// The heads that look things up lie in the later half of a model.
void plan_policy(const Model& model, int running_tokens, ScorerPlan& plan) {
  const std::vector<int> attention = attention_layers(model);
  for (size_t i = 0; i < kLayers; ++i)
    plan.layers.push_back(attention[attention.size() * (kLayers + i) / (2 * kLayers)]);
  plan.layers.erase(std::unique(plan.layers.begin(), plan.layers.end()), plan.layers.end());
  plan.depth = plan.layers.back() + 1;
  plan.kept_segments = running_tokens / ScorerPlan::kSegmentTokens + 1;
  plan.limits.kv.context = ScorerPlan::kSegmentRoom;
  plan.limits.kv.live_tokens = plan.policy_sequences * ScorerPlan::kSegmentRoom;
  for (const int layer : plan.layers) {
    const AttentionShape& shape = std::get<AttentionMixer>(model.layers[layer].mixer).shape;
    plan.memory.host_bytes += plan.kept_segments * ScorerPlan::kSegmentTokens / ScorerPlan::kPooledTokens *
                              shape.kv_heads * shape.head_size * sizeof(float);
  }
}

// Middle layers match a question to its passage best; later ones attend to what they would copy next.
void plan_compression(const Model& model, const DeviceTraits& device, ScorerPlan& plan) {
  const int context = std::clamp(model.trained_context, kShortestPart, kLongestPart);
  const std::vector<int> attention = attention_layers(model);
  plan.part_tokens = context - ScorerPlan::kQuestionRoom;
  const size_t weighed_end = std::max(5 * attention.size() / 8, std::min(attention.size(), kShallowModel));
  plan.weighed_layers = {attention[attention.size() / 4], attention[weighed_end - 1] + 1};
  plan.depth = std::max(plan.depth, plan.weighed_layers.end);
  plan.limits.weighs_tokens = true;
  KvConfig& kv = plan.limits.kv;
  ++kv.sequences;
  kv.context = std::max(kv.context, context);
  kv.live_tokens += context;
  constexpr float kAlpha = 0.02F;  // coarser than a target's, since the scorer only ranks passages
  kv.prefill = plan_prefill({.dense = kExactTokens, .prefill = {.mode = Prefill::sparse, .alpha = kAlpha}}, {});
  kv.step_rows = std::clamp(device.prefill_rows, kStep, kLongestStepForParts);
}

}  // namespace

ScorerPlan plan_scorer(const fs::path& target, const Settings& settings, const DeviceOptions& device,
                       int policy_sequences, int running_tokens) {
  ScorerPlan plan{.model = settings.scorer ? *settings.scorer : find_scorer(target),
                  .policy_sequences = policy_sequences};
  Model model = read_model(Checkpoint::open(plan.model), {});
  KvConfig& kv = plan.limits.kv = {.sequences = policy_sequences, .step_rows = kStep};
  if (policy_sequences > 0) plan_policy(model, running_tokens, plan);
  if (settings.may_compress()) plan_compression(model, device.backend().traits(), plan);
  kv.recall.dense = kv.context;
  model.layers.resize(plan.depth);
  plan.memory += Runner::plan_memory(device, model, all_layers(model), false, plan.limits);
  return plan;
}

ScorerPlan plan_lone_scorer(const fs::path& target, Settings settings, const DeviceOptions& device) {
  settings.compression.mode = Compression::always;
  return plan_scorer(target, settings, device, 0, 0);
}

}  // namespace tidepool
