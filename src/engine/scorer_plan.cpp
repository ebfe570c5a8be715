#include "engine/scorer_plan.h"

#include <algorithm>
#include <cctype>

#include "base/error.h"
#include "base/printable.h"
#include "model/runner.h"

namespace tidepool {
namespace {

namespace fs = std::filesystem;

constexpr int kContext = 4 * ScorerPlan::kSegmentTokens;  // its tokenizer may cut text finer than the target's
constexpr int kStep = 512;
constexpr size_t kLayers = 4;

bool looks_like_scorer(const fs::path& file) {
  std::string name = file.filename();
  std::ranges::transform(name, name.begin(), [](unsigned char c) { return static_cast<char>(std::tolower(c)); });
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
      "the drafter policy needs a scorer model, and there is no Qwen3-0.6B*.gguf or scorer*.gguf in {}, its drafter/ "
      "or its draft/; name one with --prefill-drafter",
      printable_path(folder));
}

// The heads that look things up lie in the later half of a model.
std::vector<int> choose_layers(const Model& model) {
  std::vector<int> attention;
  for (int index = 0; index < std::ssize(model.layers); ++index) {
    if (std::holds_alternative<AttentionMixer>(model.layers[index].mixer)) attention.push_back(index);
  }
  std::vector<int> chosen;
  for (size_t i = 0; i < kLayers; ++i) chosen.push_back(attention[attention.size() * (kLayers + i) / (2 * kLayers)]);
  chosen.erase(std::unique(chosen.begin(), chosen.end()), chosen.end());
  return chosen;
}

}  // namespace

ScorerPlan plan_scorer(const fs::path& target, const Settings& settings, const DeviceOptions& device, int sequences,
                       int live_tokens) {
  ScorerPlan plan{.model = settings.scorer ? *settings.scorer : find_scorer(target)};
  const Model model = read_model(Checkpoint::open(plan.model), {});
  plan.limits = {{.context = kContext, .sequences = sequences, .step_rows = kStep, .recall = {.dense = kContext}}};
  plan.layers = choose_layers(model);
  plan.kept_segments = live_tokens / ScorerPlan::kSegmentTokens + 1;
  plan.memory = Runner::plan_memory(device, model, plan.limits);
  for (const int layer : plan.layers) {
    const AttentionShape& shape = std::get<AttentionMixer>(model.layers[layer].mixer).shape;
    plan.memory.host_bytes += plan.kept_segments * ScorerPlan::kSegmentTokens / ScorerPlan::kPooledTokens *
                              shape.kv_heads * shape.head_size * sizeof(float);
  }
  return plan;
}

}  // namespace tidepool
