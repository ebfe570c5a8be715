#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "kv/kv_config.h"

namespace tidepool {

inline constexpr int kMinBudget = 256;

// Which pages a generated token attends to, once it is past the dense length.
enum class Policy : uint8_t {
  head,     // the best for its own query, per layer and KV head
  lru,      // the newest
  exact,    // all
  qk,       // the chunks whose pooled keys best match a recent token's queries
  drafter,  // the chunks that a small scorer model attends to
};

// In tokens, of one sequence.
struct RecallRequest {
  int context;
  int pool;
  std::optional<int> budget;  // unset, like the next, leaves it to the policy
  std::optional<int> dense;
  bool may_grow = false;  // a default budget
};

struct RecallPolicy {
  Ranking ranking;
  Recall (*divide_budget)(const RecallRequest&);

  static const RecallPolicy& of(Policy policy);

  // Sets `recall` and `ranking`. Nothing is kept for ranking if no row would ever need it.
  void configure(const RecallRequest& request, KvConfig& config) const;
};

}  // namespace tidepool
