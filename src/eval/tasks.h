#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "eval/question.h"

// Generated long-context tasks, in the manner of RULER. Each haystack carries many questions, so one prefill serves
// them all.
namespace tidepool::eval {

enum class Task : uint8_t {
  needle,      // a fact unlike any other in the text
  keys,        // one of many facts of the same form, some under nearly the same name
  values,      // three facts under one name
  variables,   // a value that one variable takes from another
  code,        // what a function in a source file returns
  rule,        // an instruction in the system prompt
  follow_up,   // a needle, asked after the model has answered about another
  frequent,    // the commonest words: aggregation, not retrieval
  paraphrase,  // a needle, asked in none of its own words
  quote,       // a passage of code, letter for letter, as an edit tool needs it
  records,     // twenty facts, written as JSON in one reply
  reasoning,   // a calculation that fills half of the context, and looks up its own earlier results
};

inline constexpr std::array<std::string_view, 12> kTaskNames = {"needle",     "keys",  "values",    "variables",
                                                                "code",       "rule",  "follow_up", "frequent",
                                                                "paraphrase", "quote", "records",   "reasoning"};

constexpr std::string_view name_of(Task task) { return kTaskNames[static_cast<size_t>(task)]; }
constexpr bool is_retrieval(Task task) { return task <= Task::paraphrase && task != Task::frequent; }

struct Haystack {
  std::optional<std::string> system;
  std::string document;
  std::vector<Question> questions;
  int reserved_tokens = 0;  // for a question and reply that are longer than a sentence or two
};

// What fills a haystack around the facts.
struct Filler {
  std::vector<std::string> sentences;   // over and over, if there are too few
  std::vector<std::string> code_lines;  // once at most; generated functions follow them
};

using TokenCounter = std::function<int(std::string_view)>;

// The sentences of a text, with its white space evened out.
std::vector<std::string> split_sentences(std::string_view text);

// Each with its line end.
std::vector<std::string> split_lines(std::string_view text);

// No two haystacks of a run have the same.
uint64_t haystack_seed(uint64_t run_seed, Task task, int length, int index);

// The system prompt, the document and the reserved tokens come to about `tokens`, and no more unless the planted facts
// alone do. A seed gives the same haystack everywhere.
Haystack make_haystack(Task task, int tokens, const Filler& filler, const TokenCounter& count, uint64_t seed);

}  // namespace tidepool::eval
