#include "service/plan_report.h"

#include <fmt/format.h>

#include "base/memory_size.h"
#include "base/printable.h"
#include "plan/expected_speed.h"

namespace tidepool::service {
namespace {

std::string describe_part(const ModelPart& part) {
  const auto [first, end] = part.layers;
  const std::string layers = end > first ? fmt::format("layers {} to {}", first, end - 1) : "";
  return fmt::format("{:8} {}{}{}, in {}", part.device.name.spelling(), layers,
                     part.has_drafter && end > first ? " and " : "", part.has_drafter ? "the drafter" : "",
                     format_memory_size(part.memory.device_bytes()));
}

std::string describe_recall(const Plan& plan) {
  const KvConfig& kv = plan.limits.kv;
  if (!kv.partial()) return "full attention throughout";
  const int first = kv.budget_at(kv.first_partial_position());
  const int last = kv.budget_at(kv.context);
  return fmt::format("{}: full attention up to position {}, then a budget of {} tokens{}", name_of(plan.policy),
                     kv.first_partial_position(), first, last > first ? fmt::format(", growing to {}", last) : "");
}

std::string describe_offload(const Model& model, const Plan& plan) {
  const Offload& offload = plan.limits.offload;
  std::string line = fmt::format("host     {} of weights", format_memory_size(plan.memory.host_weights_bytes));
  if (offload.embedding) line += "; the embedding";
  if (offload.expert_slots > 0)
    line += fmt::format("; the experts, of which the GPU holds {} a layer", offload.expert_slots);
  if (offload.streamed > 0) line += fmt::format("; {} layers, which cross the bus in every step", offload.streamed);
  if (const size_t blocks = offload.cpu_block_layers(model).size(); blocks > 0)
    line += fmt::format(", but for {} feed-forward blocks that the CPU computes while decoding", blocks);
  return line;
}

std::string describe_rates(const Plan& plan) {
  const Rates& rates = plan.rates;
  std::vector<std::string> each;
  if (plan.gpu() != nullptr) each.push_back(fmt::format("GPU {:.0f}, bus {:.1f}", rates.gpu / 1e9, rates.bus / 1e9));
  if (plan.may_use_cpu()) each.push_back(fmt::format("CPU {:.1f}", rates.cpu / 1e9));
  return fmt::format("{} rates in GB/s: {}", rates.measured ? "measured" : "assumed", fmt::join(each, ", "));
}

std::string describe_expected_speed(const Model& model, const Plan& plan) {
  const auto speed = [](double seconds) { return fmt::format("{:.{}f}", 1 / seconds, seconds > 0.1 ? 1 : 0); };
  const auto [least, most] = expected_step_seconds(model, plan);
  return fmt::format("expect   {} tok/s of plain decode in a short context, by {}",
                     most > least ? speed(most) + " to " + speed(least) : "about " + speed(least),
                     describe_rates(plan));
}

}  // namespace

std::vector<std::string> describe_plan(const Model& model, const Plan& plan) {
  const KvConfig& kv = plan.limits.kv;
  const MemoryUse& memory = plan.memory;
  std::vector<std::string> lines = {
      fmt::format("context  length {} tokens, {}, keys {}, values {}, prefill in steps of {}", kv.context,
                  kv.paged() ? fmt::format("pool {}", kv.pool_tokens) : "all in the pool", name_of(plan.format.keys),
                  name_of(plan.format.values), kv.step_rows),
      "recall   " + describe_recall(plan),
      fmt::format("memory   weights {}, pool {}, index {}, state {}, scratch {}; {} in all on the {}, and up to {} "
                  "paged to the host",
                  format_memory_size(memory.weights_bytes), format_memory_size(memory.pool_bytes),
                  format_memory_size(memory.index_bytes), format_memory_size(memory.state_bytes),
                  format_memory_size(memory.scratch_bytes), format_memory_size(memory.device_bytes()),
                  plan.parts.size() > 1 ? "devices" : plan.parts.front().traits().noun,
                  format_memory_size(memory.host_bytes)),
  };
  for (const ModelPart& part : std::span(plan.parts).first(plan.parts.size() > 1 ? plan.parts.size() : 0))
    lines.push_back(describe_part(part));
  if (plan.limits.offload.any()) lines.push_back(describe_offload(model, plan));
  if (kv.pages_index()) {
    lines.push_back(
        fmt::format("requests {} at once, in the {} tokens that the index holds; the host holds {} with cached text",
                    kv.sequences, plan.running_tokens(), kv.live_tokens));
  } else if (kv.sequences > 1 || kv.live_tokens > kv.context) {
    lines.push_back(
        fmt::format("requests {} at once, in {} tokens that also hold cached text", kv.sequences, kv.live_tokens));
  }
  if (const DraftPlan& draft = plan.draft; draft.width > 0)
    lines.push_back(fmt::format("drafts   {} of up to {} tokens, by {}", draft.trees ? "trees" : "chains", draft.width,
                                printable_path(draft.name)));
  if (kv.prefill.approximate()) {
    lines.push_back(
        fmt::format("prefill  {}: a prompt gets full attention up to position {}, and in its last {} tokens",
                    name_of(kv.prefill.mode), kv.prefill.exact_tokens, PrefillConfig::kExactTail));
  }
  if (plan.scorer) {
    lines.push_back(
        fmt::format("scorer   {}{}{}", printable_path(plan.scorer->model),
                    plan.compresses() ? fmt::format(", compression {}", name_of(plan.compression.mode)) : "",
                    plan.scorer->parks_target ? "; for lack of memory the model is unloaded while it works" : ""));
  }
  lines.push_back(fmt::format("RAM      up to {} of the host's, in all", format_memory_size(plan.host_ram_bytes())));
  if (plan.tuned) lines.push_back(describe_expected_speed(model, plan));
  return lines;
}

}  // namespace tidepool::service
