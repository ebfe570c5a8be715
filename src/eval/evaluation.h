#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "eval/statistics.h"
#include "eval/tasks.h"
#include "service/prepared_model.h"

// What some settings cost in quality, against full attention over f16 keys and values.
namespace tidepool::eval {

inline constexpr int kMinLength = 1024;

// Other settings, tried on the same cases.
struct Alternative {
  std::string name;
  Settings settings;
};

struct Options {
  std::vector<int> lengths;  // of contexts, ascending; empty for two that suit the settings
  std::vector<Task> tasks;   // empty for all but reasoning, which is slow
  int haystacks = 1;         // for each task and length
  int scored_tokens = 256;   // of real text, for the divergence
  bool sweep_budgets = false;
  bool ask_all = false;  // also the cases that full attention fails
  bool skip_noise = false;
  uint64_t seed = 0;
  std::vector<int> budgets;        // to try beside each plan's own; they replace those of a sweep
  std::vector<float> keep_ratios;  // to try beside the plan's own, at its budget
  std::vector<Alternative> alternatives;
};

// To the opener, if there is one, and to the question.
using Replies = std::vector<std::string>;

struct Case {
  Task task;
  int length;
  double depth;
  bool solved_in_full = false;
  std::string question;
  Replies replies_in_full;
};

// The user's settings at one budget, and perhaps at another keep ratio.
struct Trial {
  int budget = 0;
  std::vector<bool> solved;  // per case, like the next
  std::vector<Replies> replies;
  Estimate kl;
  Estimate top1_agreement;
  PagingStats paging;    // over the real text
  int decode_steps = 0;  // of the answers, like the next
  double decode_seconds = 0;
  std::optional<float> keep_ratio;
  int64_t original_tokens = 0;  // before compression, in the scorer's tokens, over all cases
  int64_t kept_tokens = 0;
  double block_density = 1;  // of all prompts

  double kept_share() const {
    return original_tokens > 0 ? static_cast<double>(kept_tokens) / static_cast<double>(original_tokens) : 1;
  }
  double decode_tokens_per_second() const { return decode_steps > 0 ? decode_steps / decode_seconds : 0; }
};

struct Comparison {
  std::string name;
  Plan plan;
  std::vector<Trial> trials;  // its own budget first
};

struct Tally {
  int cases = 0;
  int solved_in_full = 0;
  int solved = 0;  // of those
  int gained = 0;  // of the others, if they were asked

  // Of the cases that full attention solves, if there are any.
  std::optional<Estimate> score() const;
};

struct Result {
  Plan plan;
  Options options;
  std::string device;
  int text_tokens = 0;
  std::vector<Case> cases;
  std::vector<Trial> trials;            // the user's own budget first
  std::vector<Comparison> comparisons;  // one for each alternative
  // Full attention once more, with keys and values rounded to q8_0. What it loses were near ties.
  std::optional<Comparison> noise;

  Tally tally(const Trial& trial, const std::function<bool(const Case&)>& counts) const;
  Tally tally(const Trial& trial, Task task) const;
  Tally retrieval(const Trial& trial) const;
};

// Reuse of moved text needs room for a document in two orders.
Settings with_room_to_move(Settings settings, int context_length);

// Fills in the lengths and tasks, and checks them.
Options with_defaults(Options options, const service::PreparedModel& model);

struct Texts {
  std::string prose;  // real text: the haystacks' filler, and what the divergence is measured on
  std::string code;   // to quote from; it may be empty
};

// The model is loaded anew for each set of settings, so this takes the memory of one plan at a time. The questions on a
// haystack are asked together, as far as the plan runs requests at once.
Result evaluate(service::PreparedModel model, const Options& options, const Texts& texts, const Progress& progress);

}  // namespace tidepool::eval
