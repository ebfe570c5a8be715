#include "service/compat/foreign_flags.h"

#include <algorithm>
#include <filesystem>
#include <map>
#include <set>

#include "base/error.h"
#include "base/log.h"
#include "base/printable.h"
#include "device/batch.h"
#include "service/flags/config_flags.h"
#include "service/flags/values.h"

namespace tidepool::compat {
namespace {

using service::GivenFlag;
using service::kMaxTokens;
using service::parse_number;

using Ours = std::vector<GivenFlag>;
using Rewrite = std::function<Ours(const std::string& value)>;

// What follows a flag.
enum class Takes : uint8_t {
  nothing,
  value,
  on_off,  // perhaps on, off or auto
  number,  // perhaps one
  points,  // one or more of N:X
};

struct Foreign {
  std::string_view names;  // with spaces between. A final * matches any rest.
  Takes takes;
  Rewrite rewrite;          // into our own flags; or, without one,
  std::string_view reason;  // why it has no effect
};

Rewrite as(const char* flag) {
  return [flag](const std::string& value) { return Ours{{flag, value}}; };
}

// Zero or less leaves the choice to the program.
Rewrite as_count(const char* flag, int most = kMaxTokens, int less = 0) {
  return [=](const std::string& value) {
    const std::optional<int> count = parse_number(value, INT32_MIN, INT32_MAX);
    if (!count) return Ours{{flag, value}};
    return *count > 0 ? Ours{{flag, std::to_string(std::clamp(*count - less, 1, most))}} : Ours{};
  };
}

// Other values stand for `otherwise` with that value, or for nothing.
Rewrite one_of(std::map<std::string, Ours> known, const char* otherwise = nullptr) {
  return [table = std::move(known), otherwise](const std::string& value) {
    return table.contains(value) ? table.at(value) : otherwise != nullptr ? Ours{{otherwise, value}} : Ours{};
  };
}

Ours both_caches(const char* type) { return {{"--cache-type-k", type}, {"--cache-type-v", type}}; }

Rewrite unless_zero(Ours flags) {
  return [all = std::move(flags)](const std::string& value) { return value == "0" ? Ours{} : all; };
}

Rewrite as_device(const char* flag) {
  return [flag](const std::string& value) {
    if (value.find("hip") != std::string::npos || value.starts_with("mps"))
      fail("'{}' is not supported: Tidepool runs on NVIDIA GPUs and on CPUs; name cuda:N or cpu", printable(value));
    if (value == "auto:0") return std::string_view(flag) == "--device" ? Ours{{flag, "auto"}} : Ours{};
    std::string ours = value;
    for (size_t at = 0; (at = ours.find("auto:", at)) != std::string::npos;) ours.replace(at, 4, "cuda");
    return Ours{{flag, ours}};
  };
}

Ours in_bytes(const std::string& value) {
  const std::optional<double> bytes = parse_number(value, 0.0, 1e15);
  return {{"--host-memory", bytes ? fmt::format("{:.0f}", *bytes) : value}};
}

Ours in_gibibytes(const std::string& value) {
  const std::optional<double> size = parse_number(value, 0.0, 1e6);
  return size == 0 ? Ours{} : Ours{{"--gpu-memory", size ? value + "G" : value}};
}

// These two stand for the MODEL argument.
constexpr const char* kModelWord = "MODEL";
constexpr const char* kFileWord = "FILE";

const std::vector<Foreign>& foreign_flags() {
  using enum Takes;
  constexpr std::string_view kPlanned = "memory is planned at start, and tidepool inspect shows how";
  constexpr std::string_view kOneCache = "the prefix cache keeps all that fits, in chunks of 64 tokens";
  constexpr std::string_view kAlways = "that is always so";
  constexpr std::string_view kKernels = "the kernels are chosen for the device and the model";
  constexpr std::string_view kOneProcess = "all devices work in one process";
  constexpr std::string_view kOffload = "weights stay in host memory whenever the GPU, or --gpu-memory, is too small";
  constexpr std::string_view kSlots =
      "experts take what the GPU has left, and their counts are kept in the cache folder";
  constexpr std::string_view kBatching = "requests join the running batch at once";
  constexpr std::string_view kDrafting = "drafts adapt by themselves and never change a reply";
  constexpr std::string_view kCalls = "the syntax of calls and reasoning is found from the chat template";
  static const std::vector<Foreign> kFlags = {
      // llama-server
      {"-m --model -hf -hfr --hf-repo", value, as(kModelWord)},
      {"-hff --hf-file --gguf-file", value, as(kFileWord)},
      {"-c --ctx-size", value, as_count("--max-ctx")},
      {"-ngl --n-gpu-layers --gpu-layers", value, one_of({{"0", {{"--device", "cpu"}}}}), kPlanned},
      {"-ctk", value, as("--cache-type-k")},
      {"-ctv", value, as("--cache-type-v")},
      {"-np --max-batch-size", value, as_count("--parallel", 256)},
      {"-t", value, as_count("--threads")},
      {"-a --alias", value, as("--model-name")},
      {"-n --predict --n-predict", value, as_count("--default-max-tokens")},
      {"-md --model-draft --speculative-draft-model", value, as("--draft")},
      {"-fa --flash-attn", on_off, {}, kKernels},
      {"-b --batch-size -ub --ubatch-size", value, {}, "the planner sizes the steps, or --step-tokens does"},
      {"--jinja --metrics -cb --cont-batching", nothing, {}, kAlways},
      {"--no-mmap --mlock", nothing, {}, "weights are copied into the device's own layout"},
      {"--reasoning-format --tool-call-parser", value, {}, kCalls},

      // dflash_server
      {"--device --target-device", value, as_device("--device")},
      {"--target-devices", value, as_device("--target-devices")},
      {"--draft-device", value, as_device("--draft-device")},
      {"--chunk --prefill-chunk-size", value, as_count("--step-tokens", 16384)},
      {"--lazy-draft", nothing, unless_zero({{"--draft-residency", "request-scoped"}})},
      {"--verify-width", value, as_count("--draft-max", kMaxDraftDepth - 1, 1)},
      {"--prefill-curve", points, as("--prefill-curve")},
      {"--seed", value, one_of({{"-1", {}}}, "--seed")},
      {"--kvflash DFLASH_KVFLASH", value, one_of({{"0", {{"--kvflash", "off"}}}}, "--kvflash")},
      {"DFLASH_KVFLASH_POLICY", value, as("--kvflash-policy")},
      {"DFLASH_KVFLASH_TAU", value, as("--kvflash-tau")},
      {"DFLASH_KVFLASH_MAX_POOL", value, as("--kvflash-max-pool")},
      {"DFLASH_KVFLASH_DRAFTER", value, as("--prefill-drafter")},
      {"DFLASH27B_KV_F16", value, unless_zero(both_caches("f16"))},
      {"DFLASH27B_KV_Q4", value, unless_zero(both_caches("q4_0"))},
      {"DFLASH27B_KV_TQ3", value, unless_zero(both_caches("tq3_0"))},
      {"DFLASH27B_KV_K", value, as("--cache-type-k")},
      {"DFLASH27B_KV_V", value, as("--cache-type-v")},
      {"DFLASH27B_FA_WINDOW", value, as("--fa-window")},
      {"DFLASH27B_DRAFT_SWA", value, as("--draft-swa")},
      {"DFLASH_FP_*", value, {}, "the scorer's sparse attention has no settings"},
      {"--no-cors", nothing, {}, "other origins are refused unless --allow-origin names them"},
      {"--fast-rollback --no-fast-rollback", nothing, {}, kDrafting},
      {"--prefill-skip-park", nothing, {}, "the model stays loaded whenever the scorer fits beside it"},
      {"--prefix-cache-slots --prefill-cache-slots --disk-prefix-cache --kv-cache-min-tokens --kv-cache-interval "
       "--kv-cache-cold-max",
       value,
       {},
       kOneCache},
      {"--disk-prefix-cache-compress", nothing, {}, "a compressed turn keeps its form, so it is cached like any other"},
      {"--peer-access", nothing, {}, "only a step's residual stream crosses between devices, through the host"},
      {"--draft-ipc-* --target-shard-ipc-*", value, {}, kOneProcess},
      {"--spark", nothing, {}, kOffload},
      {"--spark-vram", value, in_gibibytes},
      {"--freq", nothing, {}, kSlots},
      {"--spark-slots --collect-routing", value, {}, kSlots},
      {"--adaptive-experts", number, {}, "every row takes all of its experts"},
      {"--ds4-fused-decode", nothing, {}, "DeepSeek V4 is not supported"},
      {"--ds4-*", value, {}, "DeepSeek V4 is not supported"},

      // kvboost-server
      {"--max-cache-bytes", value, in_bytes},
      {"--kv-cache-bits", value,
       one_of({{"16", both_caches("f16")}, {"8", both_caches("q8_0")}, {"4", both_caches("q4_0")}}),
       "it is not 16, 8 or 4"},
      {"--recompute-strategy", value,
       one_of({{"none", {{"--recompute-strategy", "selective"}, {"--recompute-overlap", "0"}}}},
              "--recompute-strategy")},
      {"--backend", value, one_of({{"cpu-paged", {{"--device", "cpu"}}}}), kKernels},
      {"--log-level", value, one_of({{"warning", {{"--quiet"}}}, {"error", {{"--quiet"}}}}),
       "--quiet is the only other level"},
      {"--speculative-gamma", value, as_count("--draft-max", kMaxDraftDepth - 1)},
      {"--speculative-tree", nothing, {}, "--ddtree grows trees, from a DFlash drafter"},
      {"--speculative-*", value, {}, kDrafting},
      {"--dtype --quantization", value, {}, "weights keep the file's types"},
      {"--chunk-size --block-size --num-blocks", value, {}, kOneCache},
      {"--sink-tokens --overlap-k", value, {}, "text is always prefilled in its whole context"},
      {"--workers --batch-window-ms", value, {}, kBatching},
      {"--use-slow-tokenizer", nothing, {}, "there is one tokenizer"},
      {"--max-memory --planner-safety-margin", value, {}, "memory is planned at start, within --gpu-memory"},
      {"--oom-planning --no-oom-planning --release-cache-after-request", nothing, {}, kPlanned},
      {"--auto-truncate", nothing, {}, "input is never dropped unasked; see --prefill-compression"},
      {"--awq-streaming", nothing, {}, kOffload},
      {"--streaming-*", value, {}, kOffload},
      {"--enable-auto-tool-choice", nothing, {}, kAlways},
      {"--always-warm", value, as("--warm")},
  };
  return kFlags;
}

// Flags of `serve` that belong to its socket.
const std::vector<Foreign>& server_flags() {
  constexpr std::string_view kNoPort = "a library opens no port";
  static const std::vector<Foreign> kFlags = {
      {"--host --port --api-key --allow-origin --allow-host --max-body --client-timeout --heartbeat",
       Takes::value,
       {},
       kNoPort},
      {"--json", Takes::nothing, {}, kNoPort},
      {"--prefill-upstream-base", Takes::value,
       [](const std::string&) -> Ours {
         fail("only tidepool serve can be a proxy; leave out --prefill-upstream-base");
       }},
      {"--prefill-upstream-*", Takes::value, {}, kNoPort}};
  return kFlags;
}

bool has_name(const Foreign& flag, std::string_view name) {
  for (std::string_view rest = flag.names; !rest.empty();) {
    const std::string_view own = rest.substr(0, rest.find(' '));
    if (own.ends_with('*') ? name.starts_with(own.substr(0, own.size() - 1)) : name == own) return true;
    rest.remove_prefix(std::min(own.size() + 1, rest.size()));
  }
  return false;
}

const Foreign* find_flag(std::span<const Foreign> known, std::string_view name) {
  const auto found = std::ranges::find_if(known, [&](const Foreign& each) { return has_name(each, name); });
  return name.starts_with('-') && found != known.end() ? &*found : nullptr;
}

// Takes a flag's value from the front of `rest`.
std::string take_value(const std::string& flag, Takes takes, std::span<const std::string>& rest) {
  const auto belongs = [takes](const std::string& word) {
    if (takes == Takes::on_off) return word == "on" || word == "off" || word == "auto";
    if (takes == Takes::number) return parse_number(word, 0.0, 1.0).has_value();
    return word.find(':') != std::string::npos && word.find_first_not_of("0123456789Kk.:, ") == std::string::npos;
  };
  const bool needed = takes == Takes::value || takes == Takes::points;
  if (needed && rest.empty()) fail("{} needs a value; see tidepool serve --help", printable(flag));
  size_t count = needed || (takes != Takes::nothing && !rest.empty() && belongs(rest.front())) ? 1 : 0;
  while (takes == Takes::points && count < rest.size() && belongs(rest[count])) ++count;
  std::string value;
  for (size_t i = 0; i < count; ++i) value += (i > 0 ? "," : "") + rest[i];
  rest = rest.subspan(count);
  return value;
}

// Pairs each flag with its value, so that a value is never taken for a flag.
std::vector<GivenFlag> pair_words(std::span<const std::string> words, std::span<const Foreign> known,
                                  const service::FlagTable& own) {
  std::vector<GivenFlag> flags;
  while (!words.empty()) {
    const std::string& word = words.front();
    words = words.subspan(1);
    const service::Flag* ours = own.find(word);
    if (const size_t equals = word.find('='); word.starts_with('-') && equals != std::string::npos) {
      flags.push_back({word.substr(0, equals), word.substr(equals + 1)});
    } else if (const Foreign* foreign = find_flag(known, word)) {
      flags.push_back({word, take_value(word, foreign->takes, words)});
    } else if (ours != nullptr && ours->kind != service::Flag::Kind::toggle) {
      flags.push_back({word, take_value(word, Takes::value, words)});
    } else {
      flags.push_back({word});
    }
  }
  return flags;
}

// Whatever comes later wins: among variables in the order of the table, and flags over them all.
class Translator {
 public:
  explicit Translator(std::span<const Foreign> known) : known_(known) {}

  Translation translate(std::span<const GivenFlag> flags, std::span<const std::string> environment) && {
    for (const Foreign& foreign : known_) {
      for (const std::string& entry : environment) {
        const std::string name = entry.substr(0, entry.find('='));
        if (entry.size() > name.size() + 1 && has_name(foreign, name))
          add(foreign, name, entry.substr(name.size() + 1));
      }
    }
    for (const GivenFlag& flag : flags) {
      if (const Foreign* foreign = find_flag(known_, flag.name)) {
        add(*foreign, flag.name, flag.value.value_or(""));
      } else {
        result_.flags.push_back(flag);
      }
    }
    if (!file_.empty() && model_.empty()) fail("a GGUF file of a repository is named, and no repository; add --model");
    if (!file_.empty()) model_ += (std::filesystem::is_directory(model_) ? "/" : ":") + file_;
    if (!model_.empty()) result_.flags.push_back({model_});
    return std::move(result_);
  }

 private:
  void add(const Foreign& foreign, const std::string& name, const std::string& value) {
    const Ours ours = foreign.rewrite ? foreign.rewrite(value) : Ours();
    if (ours.empty()) {
      if (!foreign.reason.empty() && noted_.insert(name).second)
        result_.notes.push_back(fmt::format("{} has no effect: {}", printable(name), foreign.reason));
    } else if (ours.front().name == kModelWord || ours.front().name == kFileWord) {
      (ours.front().name == kModelWord ? model_ : file_) = value;
    } else {
      result_.flags.insert(result_.flags.end(), ours.begin(), ours.end());
    }
  }

  std::span<const Foreign> known_;
  Translation result_;
  std::set<std::string> noted_;
  std::string model_;
  std::string file_;
};

std::vector<Foreign> foreign_to_a_library() {
  std::vector<Foreign> known = foreign_flags();
  std::ranges::copy(server_flags(), std::back_inserter(known));
  return known;
}

}  // namespace

Translation for_command(std::span<const std::string> words, std::span<const std::string> environment,
                        const service::FlagTable& own) {
  return Translator(foreign_flags()).translate(pair_words(words, foreign_flags(), own), environment);
}

service::Config library_config(std::string model, std::span<const GivenFlag> flags) {
  const std::vector<Foreign> known = foreign_to_a_library();
  const Translation translation = Translator(known).translate(flags, /*environment=*/{});
  service::Config config = service::configure_library(std::move(model), translation.flags);
  for (const std::string& note : translation.notes) log_warning("{}", note);
  return config;
}

service::Config library_config(std::string model, std::span<const std::string> words) {
  service::Config unused;
  service::FlagTable own;
  service::add_library_flags(own, unused);
  return library_config(std::move(model), pair_words(words, foreign_to_a_library(), own));
}

}  // namespace tidepool::compat
