#include <nlohmann/json.hpp>

#include "base/json.h"
#include "cli/report.h"
#include "plan/expected_speed.h"
#include "service/status_report.h"

namespace tidepool::cli {
namespace {

using Json = nlohmann::ordered_json;
using service::memory_json;

Json kv_json(const Plan& plan, const PagingStats& paging, bool exact) {
  return {{"policy", name_of(plan.policy)},
          {"window_tokens", plan.limits.kv.context},
          {"pool_tokens", plan.pool_tokens()},
          {"running_tokens", plan.running_tokens()},
          {"live_tokens", plan.live_tokens()},
          {"budget_tokens", plan.limits.kv.budget()},
          {"largest_budget_tokens", plan.limits.kv.budget_at(plan.limits.kv.context)},
          {"dense_tokens", plan.limits.kv.recall.dense},
          {"pages_in", paging.pages_in},
          {"pages_out", paging.pages_out},
          {"miss_share", paging.miss_share()},
          {"prefill", name_of(plan.limits.kv.prefill.mode)},
          {"block_density", paging.block_density()},
          {"exact", exact}};
}

Json kv_json(const Plan& plan, const Reply& reply) {
  Json all = kv_json(plan, reply.paging, reply.exact());
  if (const std::optional<double> share = reply.unread_share()) all["unread_share"] = *share;
  return all;
}

Json expected_json(const Model& model, const Plan& plan) {
  if (!plan.tuned) return {};
  const auto [least, most] = expected_step_seconds(model, plan);
  Json all = {{"decode_tok_s_range", {1 / most, 1 / least}}, {"measured", plan.rates.measured}};
  if (plan.gpu() != nullptr) all.update({{"gpu_bytes_s", plan.rates.gpu}, {"bus_bytes_s", plan.rates.bus}});
  if (plan.may_use_cpu()) all["cpu_bytes_s"] = plan.rates.cpu;
  return all;
}

Json compressed_json(const Compressed& compressed) {
  if (!compressed.any()) return {};
  return {{"original_tokens", compressed.original_tokens},
          {"kept_tokens", compressed.kept_tokens},
          {"seconds", compressed.seconds}};
}

Json depth_json(const Plan& plan, const BenchmarkResult& result, const DepthResult& at) {
  Json all = {{"depth", at.depth},
              {"fill_s", at.fill_seconds},
              {"rescore_s", at.rescore_seconds},
              {"prefill_tok_s", at.prefill.median},
              {"prefill_tok_s_range", {at.prefill.slowest, at.prefill.fastest}},
              {"decode_tok_s", at.decode.median},
              {"decode_tok_s_range", {at.decode.slowest, at.decode.fastest}},
              {"decode_share_of_limit", at.decode.median / result.decode_limit},
              {"kv", kv_json(plan, at.paging, at.exact)}};
  all["kv"]["block_density"] = at.block_density;
  all["expert_miss_share"] = at.paging.expert_miss_share();
  if (at.tokens_per_joule) all["decode_tok_j"] = *at.tokens_per_joule;
  if (at.rounds.median == 0) return all;
  all["tokens_per_step"] = at.tokens_per_step;
  all["round"] = {{"seconds", 1 / at.rounds.median},
                  {"drafting_s", at.drafting_seconds},
                  {"plain_steps", at.decode.median / at.rounds.median},
                  {"miss_share", at.round_paging.miss_share()}};
  return all;
}

Json tally_json(const eval::Tally& tally) {
  const std::optional<eval::Estimate> score = tally.score();
  return {{"cases", tally.cases},
          {"solved_by_full_attention", tally.solved_in_full},
          {"solved", tally.solved},
          {"gained", tally.gained},
          {"score", score ? Json(score->value) : Json()},
          {"score_interval", score ? Json{score->low, score->high} : Json()}};
}

// The cases that only one of the two solves.
Json differences_json(const eval::Result& result, const eval::Trial& trial) {
  Json all = Json::array();
  for (size_t i = 0; i < result.cases.size(); ++i) {
    const eval::Case& each = result.cases[i];
    if (trial.solved[i] == each.solved_in_full) continue;
    all.push_back({{"task", name_of(each.task)},
                   {"length", each.length},
                   {"depth", each.depth},
                   {"question", each.question},
                   {"solved", !each.solved_in_full},
                   {"replies", trial.replies[i]},
                   {"replies_of_full_attention", each.replies_in_full}});
  }
  return all;
}

Json trial_json(const eval::Result& result, const eval::Trial& trial) {
  Json tasks = Json::object();
  for (const eval::Task task : result.options.tasks)
    tasks[std::string(name_of(task))] = tally_json(result.tally(trial, task));
  return {{"budget_tokens", trial.budget},
          {"keep_ratio", trial.keep_ratio ? Json(*trial.keep_ratio) : Json()},
          {"kept_share", trial.kept_share()},
          {"block_density", trial.block_density},
          {"tasks", tasks},
          {"retrieval", tally_json(result.retrieval(trial))},
          {"differences", differences_json(result, trial)},
          {"kl", trial.kl.value},
          {"kl_interval", {trial.kl.low, trial.kl.high}},
          {"top1_agreement", trial.top1_agreement.value},
          {"top1_agreement_interval", {trial.top1_agreement.low, trial.top1_agreement.high}},
          {"miss_share", trial.paging.miss_share()},
          {"decode_tok_s", trial.decode_tokens_per_second()}};
}

// The plan's own budget stands at the top level as well.
Json trials_json(const eval::Result& result, const Plan& plan, const std::vector<eval::Trial>& trials) {
  Json all = trial_json(result, trials.front());
  all["memory"] = memory_json(plan.memory);
  for (const eval::Trial& trial : trials) all["budgets"].push_back(trial_json(result, trial));
  return all;
}

}  // namespace

std::string inspect_json(const Model& model, const Plan& plan) {
  Json types = Json::object();
  for (const TypeShare& share : tensor_type_shares(model))
    types[std::string(share.type)] = {{"tensors", share.tensors}, {"bytes", share.bytes}};
  Json parts = Json::array();
  for (const ModelPart& part : plan.parts) {
    parts.push_back({{"device", part.device.name.spelling()},
                     {"layers", part.layers.end - part.layers.first},
                     {"drafter", part.has_drafter},
                     {"memory", memory_json(part.memory)}});
  }
  return dump({{"family", model.family},
               {"layers", model.layers.size()},
               {"hidden_size", model.hidden},
               {"vocabulary", model.vocabulary},
               {"trained_context", model.trained_context},
               {"tensor_types", types},
               {"device", plan.device.name.backend},
               {"parts", parts},
               {"offload",
                {{"host_bytes", plan.memory.host_weights_bytes},
                 {"expert_slots", plan.limits.offload.expert_slots},
                 {"streamed_layers", plan.limits.offload.streamed_layers()},
                 {"cpu_block_layers", plan.limits.offload.cpu_block_layers(model)}}},
               {"host_ram_bytes", plan.host_ram_bytes()},
               {"expected", expected_json(model, plan)},
               {"step_tokens", plan.limits.kv.step_rows},
               {"memory", memory_json(plan.memory)},
               {"kv", kv_json(plan, {}, !plan.limits.kv.partial() && !plan.limits.kv.prefill.approximate())}});
}

std::string tokens_json(std::span<const Token> tokens) {
  return dump({{"tokens", std::vector(tokens.begin(), tokens.end())}});
}

std::string reply_json(const Plan& plan, const Reply& reply, std::string_view text, uint64_t seed) {
  constexpr std::array kFinishes = {"stop", "length", "window", "cancelled", "failed"};
  return dump({{"text", text},
               {"tokens", reply.tokens},
               {"finish", kFinishes[static_cast<size_t>(reply.finish)]},
               {"seed", seed},
               {"prompt_tokens", reply.prompt_tokens},
               {"cached_tokens", reply.cached_tokens},
               {"sparse_tokens", reply.sparse_tokens},
               {"compression", compressed_json(reply.compressed)},
               {"prefill_s", reply.first_token_seconds()},
               {"decode_tok_s", reply.decode_tokens_per_second()},
               {"tokens_per_step", reply.tokens_per_step()},
               {"drafted_tokens", reply.drafted_tokens},
               {"accepted_tokens", reply.accepted_tokens},
               {"memory", memory_json(plan.memory)},
               {"kv", kv_json(plan, reply)}});
}

// The greatest depth's figures stand at the top level as well.
std::string benchmark_json(const Plan& plan, const BenchmarkResult& result, std::string_view device) {
  Json all = depth_json(plan, result, result.depths.back());
  all["device"] = device;
  all["read_bytes_per_s"] = result.read_bytes_per_second;
  all["decode_limit_tok_s"] = result.decode_limit;
  all["memory"] = memory_json(plan.memory);
  for (const DepthResult& at : result.depths) all["depths"].push_back(depth_json(plan, result, at));
  return dump(all);
}

std::string reply_benchmark_json(const Plan& plan, const ReplyBenchmark& result, std::string_view device) {
  return dump({{"device", device},
               {"tokens", result.tokens},
               {"decode_tok_s", result.drafted.median},
               {"plain_decode_tok_s", result.plain.median},
               {"tokens_per_step", result.tokens_per_step},
               {"memory", memory_json(plan.memory)}});
}

std::string first_token_json(const Plan& plan, const FirstTokenBenchmark& result, std::string_view device) {
  return dump({{"device", device},
               {"prompt_tokens", result.exact_tokens},
               {"first_token_s", result.seconds},
               {"exact_first_token_s", result.exact_seconds},
               {"compression", compressed_json(result.reply.compressed)},
               {"memory", memory_json(plan.memory)},
               {"kv", kv_json(plan, result.reply)}});
}

std::string compression_json(const Request& request, std::string_view prompt) {
  return dump({{"text", prompt},
               {"prompt_tokens", request.prompt.size()},
               {"compression", compressed_json(request.compressed)}});
}

std::string evaluation_json(const eval::Result& result) {
  Json all = trials_json(result, result.plan, result.trials);
  all["device"] = result.device;
  all["lengths"] = result.options.lengths;
  all["text_tokens"] = result.text_tokens;
  all["seed"] = result.options.seed;
  if (result.noise) all["noise"] = trial_json(result, result.noise->trials.front());
  for (const eval::Comparison& comparison : result.comparisons) {
    Json other = trials_json(result, comparison.plan, comparison.trials);
    other["flags"] = comparison.name;
    all["comparisons"].push_back(other);
  }
  return dump(all);
}

}  // namespace tidepool::cli
