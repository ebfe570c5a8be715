#include <fmt/core.h>

#include <algorithm>
#include <map>

#include "base/memory_size.h"
#include "cli/report.h"

namespace tidepool::cli {
namespace {

std::string describe_mixer(const Layer& layer) {
  return std::visit([](const auto& mixer) { return mixer.summary(); }, layer.mixer);
}

std::string describe_mixture(const Layer& layer) {
  if (!layer.mixture) return "";
  const Routing& routing = layer.mixture->routing();
  return fmt::format("; {} of {} experts{}", routing.used, routing.experts,
                     routing.shared != SharedExpert::none ? " and a shared one" : "");
}

std::string describe_speed(const Speed& speed) {
  if (speed.median == 0) return "-";
  return fmt::format("{:.1f} ({:.1f} to {:.1f})", speed.median, speed.slowest, speed.fastest);
}

std::string describe_share(const std::optional<eval::Estimate>& share) {
  return share ? fmt::format("{:.1f} % ({:.1f} to {:.1f})", 100 * share->value, 100 * share->low, 100 * share->high)
               : "-";
}

std::string describe_sparsity(const Plan& plan, const Reply& reply) {
  const PagingStats& paging = reply.paging;
  return fmt::format(
      "{} tokens were prefilled with {} attention{}", reply.sparse_tokens, name_of(plan.limits.kv.prefill.mode),
      paging.blocks_visible > 0 ? fmt::format(", to {:.1f} % of the blocks", 100 * paging.block_density()) : "");
}

}  // namespace

std::vector<TypeShare> tensor_type_shares(const Model& model) {
  std::vector<TypeShare> shares;
  for (const TypeInfo& info : tensor_types()) {
    TypeShare share{info.name};
    for (const auto& [name, tensor] : model.checkpoint.tensors()) {
      if (tensor.type == info.type)
        share = {tensor.awq != nullptr ? "AWQ" : info.name, share.tensors + 1, share.bytes + tensor.bytes()};
    }
    if (share.tensors > 0) shares.push_back(share);
  }
  std::sort(shares.begin(), shares.end(), [](const TypeShare& a, const TypeShare& b) { return a.bytes > b.bytes; });
  return shares;
}

Lines describe_model(const Model& model) {
  Lines lines = {fmt::format("model    {}, hidden size {}, vocabulary {}, trained for {} tokens", model.family,
                             model.hidden, model.vocabulary, model.trained_context)};
  std::map<std::string, int> mixers;
  for (const Layer& layer : model.layers) ++mixers[describe_mixer(layer) + describe_mixture(layer)];
  for (const auto& [mixer, count] : mixers) lines.push_back(fmt::format("layers   {} of {}", count, mixer));
  for (const TypeShare& share : tensor_type_shares(model)) {
    lines.push_back(fmt::format("tensors  {} of {}, {}", share.tensors, share.type, format_memory_size(share.bytes)));
  }
  return lines;
}

Lines describe_reply(const Plan& plan, const Reply& reply) {
  constexpr std::array kEndings = {"", ", cut at --max-tokens", ", cut because the context is full", ", interrupted",
                                   ", failed"};
  Lines lines = {
      fmt::format("speed    prefilled {} tokens ({} more were cached) in {:.2f} s; decoded {} at {:.1f} tok/s{}",
                  reply.prefill_tokens, reply.cached_tokens, reply.first_token_seconds(), reply.tokens.size(),
                  reply.decode_tokens_per_second(), kEndings[static_cast<size_t>(reply.finish)])};
  if (reply.drafted_tokens > 0) {
    lines.push_back(fmt::format("drafts   {:.2f} tokens a step; {} of {} candidates were accepted",
                                reply.tokens_per_step(), reply.accepted_tokens, reply.drafted_tokens));
  }
  if (reply.compressed.any()) lines.push_back("prompt   approximate: " + describe_compression(reply.compressed));
  if (reply.sparse_tokens > 0) lines.push_back("prefill  approximate: " + describe_sparsity(plan, reply));
  if (reply.partial_steps > 0) {
    lines.push_back(fmt::format(
        "recall   approximate: {} tokens each attended to {} of the context, chosen by {}; {:.0f} % of their pages "
        "came from the host",
        reply.partial_steps, reply.budget, name_of(plan.policy), 100 * reply.paging.miss_share()));
    if (const std::optional<double> share = reply.unread_share())
      lines.back() += fmt::format(", and about {:.0f} % of their attention went unread", 100 * *share);
  }
  if (const int tokens = reply.prompt_tokens + static_cast<int>(reply.tokens.size()); tokens > plan.pool_tokens()) {
    const MemoryUse& memory = plan.memory;
    lines.push_back(
        fmt::format("pool     held {} of {} tokens; it and its index take {}, where the whole context would take {}",
                    plan.pool_tokens(), tokens, format_memory_size(memory.pool_bytes + memory.index_bytes),
                    format_memory_size(memory.pool_bytes / plan.pool_tokens() * plan.limits.kv.context)));
  }
  if (reply.moved_tokens + reply.reused_tokens > 0) {
    lines.push_back(
        fmt::format("reuse    approximate: {} cached tokens stand on moved text, and {} on an earlier reply",
                    reply.moved_tokens, reply.reused_tokens));
  }
  return lines;
}

Lines describe_benchmark(const BenchmarkResult& result) {
  constexpr std::string_view kRow = "{:>7}  {:>7}  {:<30}  {:<26}  {:>8}  {:>12}";
  Lines lines = {fmt::format(kRow, "depth", "fill s", "prefill tok/s", "decode tok/s", "of limit", "pages missed")};
  for (const DepthResult& at : result.depths) {
    lines.push_back(fmt::format(kRow, at.depth, fmt::format("{:.1f}", at.fill_seconds), describe_speed(at.prefill),
                                describe_speed(at.decode),
                                fmt::format("{:.0f} %", 100 * at.decode.median / result.decode_limit),
                                fmt::format("{:.1f} %", 100 * at.paging.miss_share())));
  }
  for (const DepthResult& at : result.depths) {
    if (at.block_density < 1)
      lines.push_back(
          fmt::format("Up to {}, prefill attended to {:.1f} % of the blocks.", at.depth, 100 * at.block_density));
    if (at.tokens_per_joule)
      lines.push_back(fmt::format("At {}, decoding gave {:.2f} tokens a joule, by the card's meter.", at.depth,
                                  *at.tokens_per_joule));
    if (at.paging.experts_chosen > 0)
      lines.push_back(fmt::format("At {}, decoding missed {:.1f} % of its experts.", at.depth,
                                  100 * at.paging.expert_miss_share()));
    if (at.rounds.median == 0) continue;
    lines.push_back(
        fmt::format("At {}, a round of speculation takes {:.2f} ms, or {:.2f} plain steps, {:.2f} ms of it drafting; "
                    "{:.1f} % of pages missed; {:.2f} tokens a step.",
                    at.depth, 1000 / at.rounds.median, at.decode.median / at.rounds.median, 1000 * at.drafting_seconds,
                    100 * at.round_paging.miss_share(), at.tokens_per_step));
  }
  lines.push_back(
      fmt::format("Medians, with the slowest and fastest run. Reading the weights at the measured {:.0f} GB/s limits "
                  "decode to {:.1f} tok/s.",
                  result.read_bytes_per_second / 1e9, result.decode_limit));
  return lines;
}

Lines describe_reply_benchmark(const ReplyBenchmark& result) {
  return {
      fmt::format("plain    {} tok/s over {} tokens", describe_speed(result.plain), result.tokens),
      fmt::format("drafted  {} tok/s: {:.2f} times as fast, at {:.2f} tokens a step", describe_speed(result.drafted),
                  result.drafted.median / result.plain.median, result.tokens_per_step)};
}

Lines describe_first_token(const Plan& plan, const FirstTokenBenchmark& result) {
  Lines lines = {
      fmt::format("exact    first token after {:.2f} s, for {} tokens", result.exact_seconds, result.exact_tokens),
      fmt::format("yours    after {:.2f} s: {:.2f} times sooner", result.seconds,
                  result.exact_seconds / result.seconds)};
  if (plan.compresses()) lines.push_back("prompt   " + describe_compression(result.reply.compressed));
  if (result.reply.sparse_tokens > 0) lines.push_back("prefill  " + describe_sparsity(plan, result.reply));
  return lines;
}

std::string describe_compression(const Compressed& compressed) {
  if (!compressed.any()) return "nothing was left out";
  return fmt::format("kept {} of {} tokens, as the scorer counts them, in {:.2f} s", compressed.kept_tokens,
                     compressed.original_tokens, compressed.seconds);
}

Lines describe_evaluation(const eval::Result& result) {
  constexpr std::string_view kTaskRow = "{:<14} {:>6} {:>15} {:>14} {:>14}  {}";
  Lines lines = {fmt::format(kTaskRow, "task", "cases", "full attention", "after rounding", "your settings", "share")};
  const auto add = [&](std::string_view name, const auto& tally_of) {
    const eval::Tally own = tally_of(result.trials.front());
    const std::string rounded = result.noise ? std::to_string(tally_of(result.noise->trials.front()).solved) : "-";
    lines.push_back(
        fmt::format(kTaskRow, name, own.cases, own.solved_in_full, rounded, own.solved, describe_share(own.score())));
  };
  for (const eval::Task task : result.options.tasks)
    add(name_of(task), [&](const eval::Trial& trial) { return result.tally(trial, task); });
  add("all retrieval", [&](const eval::Trial& trial) { return result.retrieval(trial); });

  constexpr std::string_view kBudgetRow = "{:>6}  {:<25} {:<27} {:<23} {:>12} {:>14} {:>6}  {}";
  lines.insert(lines.end(), {"", fmt::format(kBudgetRow, "budget", "retrieval", "KL divergence", "top-1 agreement",
                                             "pages missed", "pool and index", "tok/s", "")});
  const auto add_trial = [&](const Plan& plan, const eval::Trial& trial, std::string flags) {
    std::string others;
    for (const eval::Task task : result.options.tasks) {
      const eval::Tally tally = result.tally(trial, task);
      if (!eval::is_retrieval(task) && tally.solved_in_full > 0)
        others += fmt::format("{} {}/{}  ", name_of(task), tally.solved, tally.solved_in_full);
    }
    flags = others + flags;
    if (trial.kept_share() < 1) flags = fmt::format("kept {:.1f} %  {}", 100 * trial.kept_share(), flags);
    if (trial.block_density < 1) flags = fmt::format("density {:.1f} %  {}", 100 * trial.block_density, flags);
    if (result.options.ask_all) flags = fmt::format("{} gained  {}", result.retrieval(trial).gained, flags);
    lines.push_back(fmt::format(kBudgetRow, plan.limits.kv.partial() ? std::to_string(trial.budget) : "all",
                                describe_share(result.retrieval(trial).score()),
                                fmt::format("{:.4f} ({:.4f} to {:.4f})", trial.kl.value, trial.kl.low, trial.kl.high),
                                describe_share(trial.top1_agreement),
                                fmt::format("{:.1f} %", 100 * trial.paging.miss_share()),
                                format_memory_size(plan.memory.pool_bytes + plan.memory.index_bytes),
                                fmt::format("{:.0f}", trial.decode_tokens_per_second()), flags));
  };
  if (result.noise) add_trial(result.noise->plan, result.noise->trials.front(), "(full attention after rounding)");
  for (const eval::Trial& trial : result.trials) add_trial(result.plan, trial, "");
  for (const eval::Comparison& other : result.comparisons) {
    for (const eval::Trial& trial : other.trials) add_trial(other.plan, trial, other.name);
  }
  lines.insert(lines.end(),
               {"", "Shares are of the cases that full attention solves. Brackets are 95 % intervals.",
                fmt::format("Divergence, agreement and misses cover the final {} of {} tokens of real text.",
                            result.options.scored_tokens, result.text_tokens)});
  return lines;
}

}  // namespace tidepool::cli
