#include "plan/recall_plan.h"
#include "service/flags/config_flags.h"
#include "service/flags/flags.h"

namespace tidepool::service {
namespace {

std::optional<PoolRequest> parse_pool(std::string_view text) {
  if (text == "auto") return PoolRequest{PoolRequest::Kind::automatic};
  if (text == "off") return PoolRequest{PoolRequest::Kind::off};
  const std::optional<int> tokens = parse_tokens(text, 1);
  return tokens ? std::optional(PoolRequest{PoolRequest::Kind::tokens, *tokens}) : std::nullopt;
}

}  // namespace

void add_kv_flags(FlagTable& table, Settings& settings) {
  Flags kv(table, "Keys and values");
  kv.parsed("--kvflash", settings.pool, "N|auto|off", "Tokens in the pool (default: as much of the context as fits)",
            "a number of tokens, auto or off", parse_pool);
  // Flags are applied in the order in which they are declared.
  kv.custom("--kvflash-max-pool", "N", "The most that auto takes (default 16384)", "a number of tokens",
            [&settings](const std::string& text) {
              const std::optional<int> most = parse_tokens(text, 1);
              if (most && settings.pool.kind == PoolRequest::Kind::automatic) settings.pool.tokens = *most;
              return most.has_value();
            });
  kv.choice("--kvflash-policy", settings.policy, kPolicyNames, "Which pages a new token attends to");
  kv.tokens("--kvflash-budget", settings.budget, 1,
            "Tokens that it attends to (default: the pool; under head half of it, from 2048 to 8192, growing with the "
            "context)");
  kv.tokens("--kvflash-dense", settings.dense, 0,
            "Position up to which it attends to everything (default: the pool's size)");
  kv.parsed("--kvflash-index-bits", settings.format.index_bits, "1|2|4",
            "Index bits per key dimension, up to 512 per key (default 1, or 2 for heads of 64)", "1, 2 or 4",
            [](std::string_view text) { return text == "3" ? std::nullopt : parse_number(text, 1, 4); });
  kv.size("--kvflash-index-memory", settings.index_memory,
          "Cap on the index on the GPU; the rest is read from host RAM on every step");
  kv.tokens("--kvflash-tau", settings.rescore_tokens, 1, "Tokens between two choices of qk or drafter (default 64)");
  kv.toggle("--kvflash-pin", settings.pin, "Always attend to the system prompt, outside the budget");
  kv.choice("--cache-type-k", settings.format.keys, kKvTypeNames, "Type of keys");
  kv.choice("--cache-type-v", settings.format.values, kKvTypeNames, "Type of values");

  constexpr int kMinWindow = kMinBudget - kChunkTokens;
  kv.custom("--fa-window", "N",
            "Attend only to the first 64 tokens and the newest N: lru with that budget, from the start",
            fmt::format("0 for no window, or a number of tokens from {}", kMinWindow),
            [&table, &settings](const std::string& text) {
              const std::optional<int> window = parse_tokens(text, kMinWindow);
              if (!window) return text == "0";
              for (const char* flag : {"--kvflash-policy", "--kvflash-budget", "--kvflash-dense"}) {
                if (table.applied(flag))
                  fail("--fa-window (or DFLASH27B_FA_WINDOW) sets {} itself; leave one of them out", flag);
              }
              settings.policy = Policy::lru;
              settings.budget = kChunkTokens + *window;
              settings.dense = 0;
              return true;
            });
}

}  // namespace tidepool::service
