#include "service/status_report.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/json.h"
#include "base/json_members.h"

namespace tidepool::service {
namespace {

using Json = nlohmann::ordered_json;

constexpr size_t kMapCells = 256;

// Percentages, for stretches of whole chunks.
std::vector<int> map_of(const std::vector<float>& residency) {
  std::vector<int> cells(std::min(kMapCells, residency.size()));
  for (size_t cell = 0; cell < cells.size(); ++cell) {
    const size_t begin = residency.size() * cell / cells.size();
    const size_t end = residency.size() * (cell + 1) / cells.size();
    float sum = 0;
    for (size_t chunk = begin; chunk < end; ++chunk) sum += residency[chunk];
    cells[cell] = static_cast<int>(std::lround(100 * sum / static_cast<float>(end - begin)));
  }
  return cells;
}

struct Figure {
  const char* group;  // totals only ever rise
  const char* name;
  Json value;
  const char* meaning;
};

std::vector<Figure> figures_of(const EngineStatus& status) {
  const auto& [requests, cache, totals] = status;
  const auto waiting = std::ranges::count_if(
      requests, [](const auto& each) { return !each.background && each.phase == Phase::waiting; });
  const auto running = std::ranges::count(requests, false, &RequestStatus::background) - waiting;
  const auto passes = static_cast<double>(totals.generated_tokens - totals.accepted_tokens);
  return {
      {"now", "requests_running", running, "Requests that have a sequence"},
      {"now", "requests_waiting", waiting, "Requests in the queue"},
      {"now", "live_tokens", cache.live_tokens, "Room for the tokens of requests and of cached text"},
      {"now", "used_tokens", cache.used_tokens, "Of that, what requests hold"},
      {"now", "cache_tokens", cache.cached_tokens, "Tokens in the prefix cache"},
      {"now", "cache_states", cache.checkpoints, "Saved recurrent states"},
      {"now", "host_bytes", cache.host_bytes, "Chunks and states in host memory"},
      {"now", "disk_bytes", cache.disk_bytes, "Size of the disk cache"},
      {"now", "tokens_per_step", passes > 0 ? static_cast<double>(totals.generated_tokens) / passes : 1,
       "The acceptance length since the start"},
      {"totals", "requests", totals.requests, "Requests that have ended"},
      {"totals", "requests_cancelled", totals.cancelled, "Of those, the ones ended by their client or a stop string"},
      {"totals", "prompt_tokens", totals.prompt_tokens, "Tokens in their prompts"},
      {"totals", "cached_tokens", totals.cached_tokens, "Of those, the ones that were not computed"},
      {"totals", "read_tokens", totals.prefill_tokens, "Tokens prefilled, in the background too"},
      {"totals", "written_tokens", totals.generated_tokens, "Tokens generated"},
      {"totals", "drafted_tokens", totals.drafted_tokens, "Candidates that the drafter proposed"},
      {"totals", "accepted_tokens", totals.accepted_tokens, "Of those, the ones that were accepted"},
      {"totals", "steps", totals.steps, "Steps of the model"},
      {"totals", "read_seconds", totals.prefill_seconds, "Time in steps with prefill"},
      {"totals", "write_seconds", totals.decode_seconds, "Time in the other steps"},
      {"totals", "cache_hits", cache.hits, "Requests that found cached text"},
      {"totals", "cache_approximate_hits", cache.approximate_hits,
       "Of those, the ones that took moved text or a reused reply"},
      {"totals", "cache_misses", cache.misses, "Requests that found none"},
      {"totals", "cache_evictions", cache.evictions, "Chunks dropped from memory"},
      {"totals", "pages_chosen", totals.paging.pages_chosen, "Pages that generated tokens attended to"},
      {"totals", "pages_in", totals.paging.pages_in, "Of those, the ones read from the host"},
      {"totals", "pages_out", totals.paging.pages_out, "Pages written to the host"}};
}

}  // namespace

Json memory_json(const MemoryUse& memory) {
  return {{"weights_bytes", memory.weights_bytes}, {"pool_bytes", memory.pool_bytes},
          {"index_bytes", memory.index_bytes},     {"state_bytes", memory.state_bytes},
          {"scratch_bytes", memory.scratch_bytes}, {"host_bytes", memory.host_bytes}};
}

Json props_json(Service& service) {
  const Plan& plan = service.engine().plan();
  const KvConfig& kv = plan.limits.kv;
  const Options& options = service.options();
  const Sampling& sampling = options.sampling;
  Json tiers = Json::object();
  for (size_t i = 0; i < kEffortNames.size(); ++i) tiers[std::string(kEffortNames[i])] = *options.effort_tokens[i];
  return {
      {"model", service.model_name()},
      {"family", service.engine().model().family},
      {"device", service.engine().device_name()},
      {"window_tokens", kv.context},
      {"parallel", kv.sequences},
      {"live_tokens", plan.live_tokens()},
      {"running_tokens", plan.running_tokens()},
      {"max_queue", options.max_queue},
      {"memory", memory_json(plan.memory)},
      {"kv",
       {{"policy", name_of(plan.policy)},
        {"pool_tokens", plan.pool_tokens()},
        {"budget_tokens", kv.partial() ? kv.budget() : kv.context},
        {"dense_tokens", kv.recall.dense},
        {"key_type", name_of(plan.format.keys)},
        {"value_type", name_of(plan.format.values)}}},
      {"prefill",
       {{"attention", name_of(kv.prefill.mode)},
        {"step_tokens", kv.step_rows},
        {"compression", name_of(plan.compression.mode)},
        {"may_compress", plan.compresses()},
        {"threshold_tokens", plan.compression.threshold},
        {"keep_ratio", plan.compression.keep_ratio}}},
      {"prefix_cache",
       {{"disk", plan.disk.has_value()},
        {"reuse_replies", plan.reuse.reuse_replies},
        {"recompute_strategy", name_of(plan.reuse.recompute)}}},
      {"draft", {{"max_tokens", plan.draft.width}, {"tree", plan.draft.trees}}},
      {"sampling",
       {{"temperature", sampling.temperature.value_or(1)},
        {"top_k", sampling.top_k.value_or(0)},
        {"top_p", sampling.top_p.value_or(1)},
        {"min_p", sampling.min_p.value_or(0)},
        {"repetition_penalty", sampling.repetition_penalty.value_or(1)},
        {"presence_penalty", sampling.presence_penalty}}},
      {"reasoning",
       {{"supported", service.can_think()}, {"reserve_tokens", *options.reserve_tokens}, {"effort_tokens", tiers}}}};
}

Json stats_json(const EngineStatus& status) {
  constexpr std::array kPhases = {"waiting", "loading", "prefill", "decode"};
  Json all = {{"requests", Json::array()}};
  for (const RequestStatus& request : status.requests) {
    all["requests"].push_back({{"number", request.number},
                               {"phase", kPhases[static_cast<size_t>(request.phase)]},
                               {"background", request.background},
                               {"prompt_tokens", request.prompt_tokens},
                               {"cached_tokens", request.cached_tokens},
                               {"held_tokens", request.computed_tokens},
                               {"reply_tokens", request.reply_tokens},
                               {"seconds", request.seconds},
                               {"decode_tok_s", request.decode_tokens_per_second},
                               {"tokens_per_step", request.tokens_per_step},
                               {"residency", map_of(request.residency)}});
  }
  for (const Figure& figure : figures_of(status)) object_member(all, figure.group)[figure.name] = figure.value;
  return all;
}

std::string metrics_text(Service& service) {
  std::string text;
  for (const Figure& figure : figures_of(service.engine().status())) {
    const bool rises = figure.group == std::string_view("totals");
    text += fmt::format("# HELP {0} {1}\n# TYPE {0} {2}\n{0} {3}\n",
                        fmt::format("tidepool_{}{}", figure.name, rises ? "_total" : ""), figure.meaning,
                        rises ? "counter" : "gauge", dump(figure.value));
  }
  text += "# HELP tidepool_planned_bytes The memory plan\n# TYPE tidepool_planned_bytes gauge\n";
  const Json memory = memory_json(service.engine().plan().memory);
  for (const auto& [part, bytes] : memory.items())
    text += fmt::format("tidepool_planned_bytes{{part=\"{}\"}} {}\n", part.substr(0, part.find('_')), dump(bytes));
  return text;
}

}  // namespace tidepool::service
