#include <limits>

#include "cli/arguments.h"
#include "cli/flags.h"

namespace tidepool::cli {
namespace {

std::optional<DeviceName> parse_device(std::string_view text) {
  if (text == "cpu") return DeviceName{};
  const std::optional<int> ordinal = text == "cuda"              ? 0
                                     : text.starts_with("cuda:") ? parse_number(text.substr(5), 0, 255)
                                                                 : std::nullopt;
  return ordinal ? std::optional(DeviceName{DeviceKind::cuda, *ordinal}) : std::nullopt;
}

bool store_device(std::string_view text, Settings& settings) {
  const std::optional<DeviceName> name = parse_device(text);
  settings.device = name ? std::optional(name->kind) : std::nullopt;
  settings.gpu_ordinal = name ? name->ordinal : 0;
  return name || text == "auto";
}

void add_split_flags(Flags& flags, SplitSettings& split) {
  flags.parsed("--target-devices", split.devices, "NAME[,NAME...]", "Cut the layers among these, in place of --device",
               "devices such as cuda:0,cuda:1 or cuda:0,cpu",
               [](std::string_view text) { return parse_list<DeviceName>(text, parse_device); });
  flags.parsed("--target-layer-split", split.shares, "X[,X...]",
               "Their shares (default: GPUs by memory, the CPU what is left)", "positive numbers such as 3,1",
               [](std::string_view text) {
                 return parse_list<float>(text, [](std::string_view item) { return parse_number(item, 1e-6F, 1e9F); });
               });
  flags.parsed("--draft-device", split.drafter, "NAME", "For a small model that drafts (default: the first device)",
               "cpu or cuda:N", parse_device);
}

}  // namespace

void add_settings(CLI::App& command, Settings& settings) {
  Flags memory(command, "Device and memory");
  memory.custom("--device", "NAME", "auto, cpu or cuda:N; auto takes the GPU when there is one", "auto, cpu or cuda:N",
                [&settings](const std::string& text) { return store_device(text, settings); });
  add_split_flags(memory, settings.split);
  memory.number("--threads", settings.threads, 1, 1024, "CPU threads (default: one per core)");
  memory.size("--gpu-memory", settings.gpu_memory, "Cap on GPU memory, such as 24G");
  memory.size("--host-memory", settings.host_memory,
              "Cap on keys and values in host RAM (default: half of what is free)");
  memory.size("--pinned-memory", settings.pinned_memory,
              "Cap on pinned host RAM; keys and values beyond it are slower");
  memory.number("--keep-first-k", settings.keep_first, 0, 4096,
                "Keep so many first layers on the GPU, and stream those after them (default: the plan streams only "
                "what it must)");
  memory.number("--keep-last-k", settings.keep_last, 0, 4096,
                "The same for the last layers; 4 if only the other is given");
  memory.tokens("--max-ctx", settings.context, 2,
                "The context length (default: the model's own, or the largest that fits)");
  memory.number("--step-tokens", settings.step_tokens, 1, 16384,
                "Prompt tokens prefilled in one step (default: up to 4096 on a GPU, 256 on the CPU)");

  memory.number("--parallel", settings.parallel, 1, 256,
                "Requests that run at once; if given, they share the pool evenly (serve: 4, each with all of it)");
  memory.tokens("--live-tokens", settings.live_tokens, 2,
                "Tokens of all running requests together (default: a whole context for each, or what fits)");
  add_kv_flags(command, settings);
  add_prefill_flags(command, settings);
  add_draft_flags(command, settings.draft);

  CacheSettings& cache = settings.cache;
  Flags reuse(command, "Reuse of text");
  reuse.text("--kv-cache-dir", cache.folder, "Keep what has been prefilled in this folder, for later processes too");
  reuse.parsed("--kv-cache-budget", cache.folder_bytes, "SIZE", "Cap on that folder (default 16G)",
               "a size such as 24G or 512M", [](const std::string& text) {
                 // Lucebox counts megabytes, and nobody means so few bytes.
                 return parse_memory_size(parse_number(text, 0, 1 << 20) ? text + "M" : text);
               });
  reuse.toggle("--reuse-replies", cache.reuse_replies, "Keep replies decoded under partial attention; approximate");
  reuse.choice("--recompute-strategy", cache.recompute, kRecomputeNames, "What to compute again of text that moved");
  reuse.number("--recompute-ratio", cache.recompute_ratio, 0.0F, 1.0F, "The share under cacheblend (default 0.15)");
  reuse.number("--recompute-overlap", cache.seam_tokens, 0, 4096, "The tokens of each seam (default 16)");
}

void add_sampling(CLI::App& command, service::Options& options) {
  Sampling& sampling = options.sampling;
  Flags flags(command, "Sampling (defaults come from the model)");
  flags.number("--temperature,--temp", sampling.temperature, 0.0F, 100.0F, "0 always takes the likeliest token");
  flags.number("--top-k", sampling.top_k, 0, kMaxTokens, "Keep this many of the likeliest tokens; 0 for all");
  flags.number("--top-p", sampling.top_p, 0.0F, 1.0F, "Keep the likeliest tokens up to this total probability");
  flags.number("--min-p", sampling.min_p, 0.0F, 1.0F, "Keep tokens with this share of the best one's probability");
  flags.number("--repetition-penalty,--repeat-penalty", sampling.repetition_penalty, 0.01F, 100.0F,
               "Divides the logits of recent tokens");
  flags.number("--presence-penalty", sampling.presence_penalty, -100.0F, 100.0F,
               "Subtracted from tokens that the reply has used");
  flags.number("--frequency-penalty", sampling.frequency_penalty, -100.0F, 100.0F, "The same, once for each use");
  flags.number("--penalty-window", sampling.penalty_window, 0, kMaxEditsPerRow,
               "Recent tokens that the penalties see (default 256)");
  flags.number("--seed", options.seed, uint64_t{0}, std::numeric_limits<uint64_t>::max(),
               "The same seed gives the same reply (default: random)");
}

}  // namespace tidepool::cli
