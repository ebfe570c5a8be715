#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "base/progress.h"
#include "base/token.h"
#include "plan/settings.h"
#include "text/reply/syntax.h"

// A request in text, the same whatever protocol or language it came in.
namespace tidepool::service {

enum class Role : uint8_t { system, user, assistant, tool };

struct ToolCall {
  std::string id;
  std::string name;
  std::string arguments;  // the text of a JSON object, if the client sent a valid one
};

struct Message {
  Role role = Role::user;
  std::string content;
  std::string reasoning;        // of an assistant
  std::vector<ToolCall> calls;  // of an assistant
  std::string call_id;          // of a tool: the call that it answers
};

enum class ToolChoice : uint8_t { automatic, none, required, named };
enum class Effort : uint8_t { low, medium, high, x_high, max };

inline constexpr std::array<std::string_view, 5> kEffortNames = {"low", "medium", "high", "x-high", "max"};

struct Thinking {
  std::optional<bool> enabled;  // unset: on if there is an effort or a budget, else the model's own default
  std::optional<Effort> effort;
  std::optional<int> budget_tokens;
  std::optional<int> reserve_tokens;  // kept for the answer
};

// Messages are as the client sent them. The service merges leading system messages, renders later ones as the user's,
// drops billing lines, and continues a last message that is the assistant's.
struct Chat {
  std::vector<Message> messages;
  std::vector<Tool> tools;
  std::set<std::string> deferred_tools;                // of those: left to the message that loads them to define
  std::optional<std::set<std::string>> allowed_tools;  // set: only these may be called, though all are shown
  ToolChoice tool_choice = ToolChoice::automatic;      // if named, one call of the one allowed tool
  std::optional<std::string> answer_schema;            // that of the Query, to be shown beside tools
  bool parallel_calls = true;
  Thinking thinking;
  std::string template_variables;  // empty, or the text of a JSON object
};

// Tokenized without a template, so it may spell special tokens.
struct RawText {
  std::string text;
  bool plain = false;  // unless this is set
};

using Prompt = std::variant<Chat, RawText, std::vector<Token>>;

// Whatever is unset comes from the service's options.
struct SamplingParams {
  std::optional<float> temperature;
  std::optional<int> top_k;  // 0 keeps all
  std::optional<float> top_p;
  std::optional<float> min_p;
  std::optional<float> repetition_penalty;
  std::optional<float> presence_penalty;
  std::optional<float> frequency_penalty;
  std::optional<int> penalty_window;
  std::map<Token, float> logit_bias;
};

// Where the parts of the newest text lie, for a caller that joined it from files and a question.
struct TextLayout {
  std::vector<size_t> file_ends;  // in bytes, ascending
  size_t question_bytes = 0;      // at its end. Compression keeps them, and ranks the rest by them.
};

struct Query {
  Prompt prompt;
  TextLayout layout;
  std::optional<int> max_tokens;  // lowered to what the context length leaves. 0 only warms the cache.
  SamplingParams sampling;
  std::optional<uint64_t> seed;  // unset: random
  std::vector<std::string> stops;
  std::optional<std::string> schema;   // the text of a JSON schema that the answer must follow
  std::optional<std::string> grammar;  // or GBNF
  bool ignore_eos = false;             // the model may not end the reply
  std::optional<int> top_logprobs;     // set: the answer's tokens come with their probabilities
  std::map<int, Token> forced_tokens;  // by their index in the reply: these replace the sampled ones
  int choices = 1;
  bool streamed = true;       // if not, a call is held to its end, so that a broken one can still go back as text
  bool unparsed = false;      // whether there are UnparsedText events too
  bool first_logits = false;  // whether Finished carries them

  std::string cache_salt;  // queries with different salts share nothing
  bool read_cache = true;
  bool write_cache = true;
  bool exact_only = false;        // takes neither moved text nor a reused reply from the cache
  bool prefill_next_turn = true;  // in idle time, once it is answered; see IdlePrefill
  bool speculate = true;          // if there is a drafter

  bool exact_prefill = false;              // full attention over the prompt, whatever the settings allow
  std::optional<Compression> compression;  // unset: as the settings say, like the next
  std::optional<float> keep_ratio;
  std::string model;    // that the client named, which only a proxy passes on
  std::string session;  // whose keep ratio adapts

  // Any of these may be empty, and any may be called on another thread.
  std::function<void()> while_starting;  // now and then while starting takes long. It may throw, to give up.
  Progress progress;                     // of scoring and prefill
  std::function<bool()> cancelled;       // asked before each step. The reply then finishes with what it has.
};

// Only prefills the prompt. It is not compressed, since the question that would guide compression is yet to come.
inline Query warming(Prompt prompt) {
  return {.prompt = std::move(prompt), .max_tokens = 0, .exact_only = true, .compression = Compression::off};
}

}  // namespace tidepool::service
