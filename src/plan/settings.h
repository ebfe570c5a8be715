#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "device/backend.h"
#include "kv/recall/policy.h"
#include "model/draft/readers.h"

namespace tidepool {

inline constexpr int kMaxLiveTokens = 1 << 24;
inline constexpr int kMaxAutomaticPool = 16384;

// In the order of the enumerators.
inline constexpr std::array<std::string_view, 5> kPolicyNames = {"head", "lru", "exact", "qk", "drafter"};
inline constexpr std::array<std::string_view, kKvTypes> kKvTypeNames = {"f16",  "bf16", "q8_0", "q5_1",
                                                                        "q5_0", "q4_1", "q4_0", "tq3_0"};

constexpr std::string_view name_of(Policy policy) { return kPolicyNames[static_cast<size_t>(policy)]; }
constexpr std::string_view name_of(KvType type) { return kKvTypeNames[static_cast<size_t>(type)]; }

inline constexpr std::array<std::string_view, 2> kPrecisionNames = {"int8", "f16"};
constexpr std::string_view name_of(Precision precision) { return kPrecisionNames[static_cast<size_t>(precision)]; }

inline constexpr std::array<std::string_view, 3> kPrefillNames = {"exact", "sparse", "window"};
constexpr std::string_view name_of(Prefill prefill) { return kPrefillNames[static_cast<size_t>(prefill)]; }

struct PrefillSettings {
  Prefill mode = Prefill::exact;
  float alpha = 0.004F;  // a chunk is kept if it draws this share of what the best one does
  float density = 1;     // the largest share of the chunks that is kept
};

// When a small model chooses the passages of a prompt that the target reads.
enum class Compression : uint8_t { off, automatic, always };

inline constexpr std::array<std::string_view, 3> kCompressionNames = {"off", "auto", "always"};
constexpr std::string_view name_of(Compression mode) { return kCompressionNames[static_cast<size_t>(mode)]; }

struct CompressionSettings {
  static constexpr float kLeastKeepRatio = 0.001F;

  Compression mode = Compression::off;
  int threshold = 32000;  // under `automatic`: tokens of one turn
  float keep_ratio = 0.05F;
  std::vector<std::pair<int, float>> curve;  // tokens, ascending, and the ratio there; it replaces keep_ratio
};

struct PoolRequest {
  enum class Kind : uint8_t {
    largest,    // as much of the context as fits
    automatic,  // half of the free memory, at most `tokens` or else 16,384
    off,        // the whole context, never paged
    tokens,
  };

  Kind kind = Kind::largest;
  int tokens = 0;
};

// What is computed again of known text that appears after other text than before.
enum class Recompute : uint8_t {
  all,         // so only exact prefixes are reused
  selective,   // the seams
  cacheblend,  // those, and the tokens that the question attends to most
};

inline constexpr std::array<std::string_view, 3> kRecomputeNames = {"all", "selective", "cacheblend"};
constexpr std::string_view name_of(Recompute recompute) { return kRecomputeNames[static_cast<size_t>(recompute)]; }

// What may be taken from the cache besides exact prefixes.
struct ReuseRules {
  bool reuse_replies = false;  // even those decoded under partial attention
  Recompute recompute = Recompute::all;
  float recompute_ratio = 0.15F;
  int seam_tokens = 16;
};

struct CacheSettings {
  ReuseRules reuse;
  std::optional<std::string> folder;  // of the disk tier
  std::optional<size_t> folder_bytes;
};

enum class Residency : uint8_t { automatic, persistent, request_scoped };

inline constexpr std::array<std::string_view, 3> kResidencyNames = {"auto", "persistent", "request-scoped"};
constexpr std::string_view name_of(Residency residency) { return kResidencyNames[static_cast<size_t>(residency)]; }

struct DraftSettings {
  // Sources that are no files.
  static constexpr std::string_view kAutomatic = "auto";
  static constexpr std::string_view kOff = "off";
  static constexpr std::string_view kLookup = "lookup";
  static constexpr std::string_view kPredictionHead = "mtp";
  static constexpr std::string_view kSelf = "head";

  std::string source{kAutomatic};
  std::optional<int> chain_tokens;
  bool tree = false;
  std::optional<int> tree_tokens;  // which implies a tree
  bool fixed_width = false;
  Residency residency = Residency::automatic;
  DrafterRepairs repairs;

  bool is_named() const { return source != kAutomatic && source != kOff; }
  bool makes_trees() const { return tree || tree_tokens; }
};

// A model's layers over several devices.
struct SplitSettings {
  std::vector<DeviceName> devices;  // in the order of the layers; they replace Settings::device
  std::vector<float> shares;        // one for each, or none
  std::optional<DeviceName> drafter;
};

// What the user asks for. The planner fills in whatever is unset.
struct Settings {
  std::optional<DeviceName> device;  // unset takes the GPU when there is one
  SplitSettings split;
  int threads = 0;
  std::optional<size_t> gpu_memory;
  std::optional<size_t> host_memory;  // for keys and values
  std::optional<size_t> pinned_memory;
  std::optional<Precision> precision;
  // Layers that stay on a GPU while all others are streamed.
  std::optional<int> keep_first;
  std::optional<int> keep_last;
  std::optional<int> cpu_blocks;  // see Offload

  std::optional<int> context;
  std::optional<int> step_tokens;
  int output_rows = 1;  // the most rows of a step whose logits the caller wants

  PoolRequest pool;
  Policy policy = Policy::head;
  std::optional<int> budget;
  std::optional<int> dense;
  bool pin = false;  // always attend to the system prompt, outside the budget
  KvFormat format;
  int rescore_tokens = 64;            // under qk and drafter, the shortest time between two choices
  std::optional<std::string> scorer;  // of the drafter policy and of compression; unset looks beside the target
  PrefillSettings prefill;
  CompressionSettings compression;

  std::optional<int> parallel;  // requests that run at once
  int default_parallel = 1;
  std::optional<int> live_tokens;  // of all running requests together
  CacheSettings cache;
  DraftSettings draft;
  std::optional<size_t> index_memory;  // on the device

  bool policy_needs_scorer() const { return RecallPolicy::of(policy).ranking == Ranking::caller; }
  // With a scorer that is named and has no other use, requests may ask for compression though it is off.
  bool may_compress() const { return compression.mode != Compression::off || (scorer && !policy_needs_scorer()); }
  bool keeps_layers() const { return keep_first || keep_last; }
  int sequences() const { return parallel.value_or(default_parallel); }
};

}  // namespace tidepool
