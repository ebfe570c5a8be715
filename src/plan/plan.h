#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "plan/placement.h"
#include "plan/rates.h"
#include "plan/scorer_plan.h"
#include "plan/settings.h"

// What the engine is built from. Every value is resolved: nothing here is a wish, or stands for a default.
namespace tidepool {

struct DraftPlan {
  enum class Source : uint8_t {
    none,
    lookup,
    model,  // Model::drafter
    self,   // the target, attending to fewer pages
  };

  // As shares of a plain step with no context.
  struct Costs {
    double any_rows = 0;  // of having several
    double each_row = 0;
    double each_token_read = 0;     // by a row's attention
    double each_token_fetched = 0;  // across the bus
  };

  Source source = Source::none;  // lookup serves beside the others too
  std::string name;              // as the user gave it
  int width = 0;                 // the most tokens drafted in a step, for all requests together
  bool trees = false;
  bool fixed_width = false;
  bool unloads_when_idle = false;
  Recall recall;  // of the target's own drafts
  Costs costs;
};

struct DiskPlan {
  std::string folder;
  size_t budget_bytes = 0;
};

struct Plan {
  DeviceOptions device;  // of the first part, and of the scorer
  std::vector<ModelPart> parts;
  StepLimits limits;
  MemoryUse memory;  // of all parts, with the scorer's

  KvFormat format;
  Policy policy = Policy::head;
  int rescore_tokens = 0;  // the shortest time between two choices of chunks; 0 if the policy makes none

  ReuseRules reuse;
  std::optional<DiskPlan> disk;
  DraftPlan draft;
  CompressionSettings compression;
  std::optional<ScorerPlan> scorer;
  int steps_ahead = 0;  // the most in a row that a lone reply launches before it has read the one before

  Rates rates;
  bool tuned = false;  // to those rates, which then say how quick the model should be

  bool compresses() const { return scorer && scorer->part_tokens > 0; }
  bool rescores() const { return rescore_tokens > 0; }
  int live_tokens() const { return limits.kv.live_tokens; }
  int running_tokens() const { return std::min(live_tokens(), limits.kv.index_slots() * kChunkTokens); }
  int pool_tokens() const { return limits.kv.paged() ? limits.kv.pool_tokens : live_tokens(); }

  // The first, or null.
  const DeviceOptions* gpu() const {
    const auto part = std::ranges::find_if(parts, &ModelPart::on_gpu);
    return part != parts.end() ? &part->device : nullptr;
  }
  bool may_use_cpu() const { return limits.offload.streamed > 0 || !std::ranges::all_of(parts, &ModelPart::on_gpu); }

  // At the most, once the context is full.
  size_t host_ram_bytes() const {
    size_t bytes = memory.host_bytes + memory.host_weights_bytes;
    for (const ModelPart& part : parts) bytes += part.on_gpu() ? 0 : part.memory.device_bytes();
    return bytes + (scorer && !device.backend().traits().own_memory ? scorer->memory.device_bytes() : 0);
  }

  // The same policy and dense length with another budget.
  Recall recall_with_budget(int budget) const {
    const KvConfig& kv = limits.kv;
    if (budget == kv.budget()) return kv.recall;
    return RecallPolicy::of(policy).divide_budget({.context = kv.context, .pool = kv.recall.dense, .budget = budget});
  }
};

}  // namespace tidepool
