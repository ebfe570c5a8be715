#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

// Generated long-context tasks, in the manner of RULER. Each haystack carries many questions, so one prefill serves
// them all.
namespace tidepool::eval {

enum class Task : uint8_t {
  needle,      // a fact unlike any other in the text
  keys,        // one of many facts of the same form, some under nearly the same name
  values,      // three facts under one name
  variables,   // a value passed along a chain of assignments
  code,        // what a function in a source file returns
  rule,        // an instruction in the system prompt
  follow_up,   // a needle, asked after the model has answered about another
  frequent,    // the commonest words: aggregation, not retrieval
  paraphrase,  // a needle, asked in none of its own words
};

inline constexpr std::array<std::string_view, 9> kTaskNames = {"needle", "keys",      "values",   "variables", "code",
                                                               "rule",   "follow_up", "frequent", "paraphrase"};

constexpr std::string_view name_of(Task task) { return kTaskNames[static_cast<size_t>(task)]; }
constexpr bool is_retrieval(Task task) { return task != Task::frequent; }

struct Question {
  std::string text;
  std::vector<std::string> answers;   // a right reply holds all of these as whole words
  double depth = 0;                   // of the oldest thing that it needs: 0 is the start and 1 the end
  std::optional<std::string> opener;  // asked and answered first

  bool answered_by(std::string_view reply) const;
};

struct Haystack {
  std::optional<std::string> system;
  std::string document;
  std::vector<Question> questions;
};

using TokenCounter = std::function<int(std::string_view)>;

// The sentences of a text, with its white space evened out.
std::vector<std::string> split_sentences(std::string_view text);

// The system prompt and the document come to about `tokens`, and no more unless the planted facts alone do. Prose is
// drawn from `sentences`, over and over if there are too few. A seed gives the same haystack everywhere.
Haystack make_haystack(Task task, int tokens, const std::vector<std::string>& sentences, const TokenCounter& count,
                       uint64_t seed);

}  // namespace tidepool::eval
