#include "service/flags/config_flags.h"
#include "service/flags/flags.h"

namespace tidepool::service {
namespace {

constexpr const char* kDeviceHeading = "Device and memory";

bool store_device(std::string_view text, Settings& settings) {
  settings.device = DeviceName::parse(text);
  return settings.device || text == "auto";
}

void add_split_flags(Flags& flags, SplitSettings& split) {
  flags.parsed("--target-devices", split.devices, "NAME[,NAME...]", "Cut the layers among these, in place of --device",
               "devices such as cuda:0,cuda:1 or cuda:0,cpu",
               [](std::string_view text) { return parse_list<DeviceName>(text, DeviceName::parse); });
  flags.parsed("--target-layer-split", split.shares, "X[,X...]",
               "Their shares (default: GPUs by memory, the CPU what is left)", "positive numbers such as 3,1",
               [](std::string_view text) {
                 return parse_list<float>(text, [](std::string_view item) { return parse_number(item, 1e-6F, 1e9F); });
               });
  flags.parsed("--draft-device", split.drafter, "NAME", "For a small model that drafts (default: the first device)",
               "cpu or cuda:N", DeviceName::parse);
}

}  // namespace

void add_device_flags(FlagTable& table, Settings& settings) {
  Flags flags(table, kDeviceHeading);
  flags.custom("--device", "NAME", "auto, cpu or cuda:N; auto takes the GPU when there is one", "auto, cpu or cuda:N",
               [&settings](const std::string& text) { return store_device(text, settings); });
  flags.number("--threads", settings.threads, Range{1, 1024}, "CPU threads (default: one per core)");
}

void add_settings_flags(FlagTable& table, Settings& settings) {
  add_device_flags(table, settings);
  Flags memory(table, kDeviceHeading);
  add_split_flags(memory, settings.split);
  memory.size("--gpu-memory", settings.gpu_memory, "Cap on GPU memory, such as 24G");
  memory.size("--host-memory", settings.host_memory,
              "Cap on keys and values in host RAM (default: half of what is free)");
  memory.size("--pinned-memory", settings.pinned_memory,
              "Cap on pinned host RAM; keys and values beyond it are slower");
  memory.parsed("--gpu-precision", settings.precision, "int8|f16",
                "What a GPU rounds to in prefill; f16 is closer, and slower (default: int8 for files of about 4 bits "
                "or fewer)",
                "int8 or f16", [](std::string_view text) { return parse_choice<Precision>(text, kPrecisionNames); });
  memory.number("--keep-first-k", settings.keep_first, Range{0, 4096},
                "Keep so many first layers on the GPU, and stream those after them (default: the plan streams only "
                "what it must)");
  memory.number("--keep-last-k", settings.keep_last, Range{0, 4096},
                "The same for the last layers; 4 if only the other is given");
  memory.number("--cpu-blocks", settings.cpu_blocks, Range{0, 4096},
                "Streamed layers whose feed-forward block the CPU computes while decoding (default: by the measured "
                "rates)");
  memory.tokens("--max-ctx", settings.context, 2,
                "The context length (default: the model's own, or the largest that fits)");
  memory.number("--step-tokens", settings.step_tokens, Range{1, 16384},
                "Prompt tokens prefilled in one step (default: up to 4096 on a GPU, 256 on the CPU)");

  memory.number("--parallel", settings.parallel, Range{1, 256},
                "Requests that run at once (default: 4 for serve, launch and inspect, else 1)");
  memory.tokens("--live-tokens", settings.live_tokens, 2,
                "Tokens of all running requests together (default: a whole context for each, or what fits)");
  add_kv_flags(table, settings);
  add_prefill_flags(table, settings);
  add_draft_flags(table, settings.draft);

  CacheSettings& cache = settings.cache;
  Flags reuse(table, "Reuse of text");
  reuse.text("--kv-cache-dir", cache.folder, "Keep what has been prefilled in this folder, for later processes too");
  reuse.parsed("--kv-cache-budget", cache.folder_bytes, "SIZE", "Cap on that folder (default 16G)",
               "a size such as 24G or 512M", [](const std::string& text) {
                 // Lucebox counts megabytes, and nobody means so few bytes.
                 return parse_memory_size(parse_number(text, 0, 1 << 20) ? text + "M" : text);
               });
  reuse.toggle("--reuse-replies", cache.reuse.reuse_replies,
               "Keep replies decoded under partial attention; approximate");
  reuse.choice("--recompute-strategy", cache.reuse.recompute, kRecomputeNames,
               "What to compute again of text that moved");
  reuse.number("--recompute-ratio", cache.reuse.recompute_ratio, kShareRange,
               "The share under cacheblend (default 0.15)");
  reuse.number("--recompute-overlap", cache.reuse.seam_tokens, Range{0, 4096}, "The tokens of each seam (default 16)");
}

}  // namespace tidepool::service
