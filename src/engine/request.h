#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/progress.h"
#include "device/attention_ops.h"
#include "engine/sampling.h"
#include "kv/paging_stats.h"

// What the engine is asked and what it answers, in tokens.
namespace tidepool {

// Limits what a reply may say. It serves one request, and runs on threads other than the engine's. Only its const
// methods may be called at the same time as one another.
class Constraint {
 public:
  virtual ~Constraint() = default;

  // Returns false if any token may come next. Otherwise sets bit t % 32 of word t / 32 for each token t that may, at
  // least one, and clears the others. The words cover the model's logits.
  virtual bool restrict(std::span<uint32_t> allowed) = 0;
  // Every token that another follows.
  virtual void accept(Token token) = 0;
  // A copy that goes on by itself, to try a draft with. The reply may go on with the copy in place of this.
  virtual std::unique_ptr<Constraint> fork() const = 0;
  // The reply's next token was drawn under what this last allowed. It is called on the engine's thread, before
  // on_token.
  virtual void on_draw() const {}
};

enum class Finish : uint8_t { stop, length, context_length, cancelled, failed };

// What compression made of the texts that it shortened, in the scorer's tokens.
struct Compressed {
  int original_tokens = 0;
  int kept_tokens = 0;
  double seconds = 0;  // that it took, before the request was made

  bool any() const { return kept_tokens < original_tokens; }
};

struct Reply {
  std::vector<Token> tokens;  // without the one that ended it
  Finish finish = Finish::stop;
  std::string failure;  // why, if it failed
  int prompt_tokens = 0;
  int cached_tokens = 0;
  int prefill_tokens = 0;      // the rest of the prompt, unless it was cancelled
  double queue_seconds = 0;    // until it was admitted
  double prefill_seconds = 0;  // from then up to the first token
  int decode_steps = 0;        // one for each token after the first, however many were verified together
  int drafted_tokens = 0;
  int accepted_tokens = 0;  // of those; each saved a pass of the model
  double decode_seconds = 0;
  double drafting_seconds = 0;  // of those, like the next
  double rescore_seconds = 0;   // under a policy that ranks whole chunks now and then
  int rescores = 0;
  PagingStats paging;  // of the whole engine while it ran

  int partial_steps = 0;  // those that attended to the budget and not to everything
  int budget = 0;         // at the last of those
  UnreadTotals unread{};  // in a sample of those
  int moved_tokens = 0;   // of the cached ones, those whose keys were computed after other text
  int reused_tokens = 0;  // of the cached ones, those that an earlier reply decoded under partial attention
  int sparse_tokens = 0;  // of the prompt, those that were prefilled without full attention, or may have been if cached
  Compressed compressed;

  bool exact() const { return partial_steps + moved_tokens + reused_tokens + sparse_tokens == 0 && !compressed.any(); }
  // The estimated share of attention that its partial steps left unread. Only the policy `head` can tell.
  std::optional<double> unread_share() const {
    if (unread.heads == 0) return partial_steps == 0 ? std::optional(0.0) : std::nullopt;
    return static_cast<double>(unread.units) / UnreadTotals::kUnits / static_cast<double>(unread.heads);
  }
  double first_token_seconds() const { return compressed.seconds + prefill_seconds; }
  double decode_tokens_per_second() const { return decode_steps > 0 ? decode_steps / decode_seconds : 0; }
  // The acceptance length.
  double tokens_per_step() const {
    return decode_steps > 0 ? 1.0 * decode_steps / (decode_steps - accepted_tokens) : 1;
  }
};

struct Request {
  std::vector<Token> prompt;
  // How much of the prompt the next one is expected to repeat. A stateful model always saves its state there.
  int stable_tokens = 0;
  int system_tokens = 0;  // at its start; Settings::pin keeps them attended
  // Where messages and files begin or end, ascending. A stateful model saves its state at some of them.
  std::vector<int> borders;
  Compressed compressed;  // for the reply to state

  std::optional<int> max_tokens;  // unset: up to the context length. 0 only prefills the prompt into the cache.
  Sampling sampling;
  std::shared_ptr<Constraint> constraint;
  // Teacher forcing: by their index in the reply, tokens that replace the sampled ones. They count towards max_tokens,
  // but a stop token among them ends nothing, and they may fill the context and still yield the logits that follow.
  std::map<int, Token> forced_tokens;
  // In place of the plan's, and at most its dense length. Requests with different budgets do not run together.
  std::optional<int> budget;
  bool speculate = true;    // if there is a drafter
  bool background = false;  // runs only while no other request does

  std::string cache_salt;      // requests with different salts share nothing
  bool read_cache = true;      // false computes the whole prompt afresh
  bool write_cache = true;     // false leaves none of its tokens or states in the cache
  bool exact_only = false;     // takes neither moved text nor a reused reply, whatever the settings allow
  bool exact_prefill = false;  // neither sparse nor in a window, whatever the settings allow

  int logit_rows = 0;    // how many of the reply's first tokens come with on_logits, which must then be set
  int top_logprobs = 0;  // for on_logprobs; at most kMaxTopTokens

  // Any of these may be empty.
  std::function<bool()> cancelled;                        // asked before each step
  std::function<void(int cached_tokens)> on_start;        // once, before its first step
  Progress progress;                                      // of the prefill
  std::function<void(std::span<const float>)> on_logits;  // [vocabulary], before a token is taken from them
  std::function<void(const Logprobs&)> on_logprobs;       // just before each on_token
  std::function<void(Token)> on_token;
  std::function<void(const Reply&)> on_finish;  // once and last, however it ends
};

}  // namespace tidepool
