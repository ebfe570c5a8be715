#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "engine/scorer/scorer.h"

namespace tidepool {

struct Passage {
  std::vector<Token> tokens;  // the scorer's
  float relevance = 0;        // not negative
  bool kept = false;
};

// Sets each passage's relevance: how much more the scorer attends to it after this question than after an empty one.
// That difference cancels what a model attends to whatever is asked, such as punctuation and the newest tokens. It
// prefills the passages in parts that fit its context, each followed by the question.
void find_relevance(Scorer& scorer, const Tokenizer& tokenizer, const Digest& owner, std::string_view question,
                    std::span<Passage> passages, const Progress& progress);

// Keeps further passages, the most relevant first, until at least `tokens` are kept. Returns the share of all relevance
// that is then kept.
float keep_most_relevant(std::span<Passage> passages, int tokens);

}  // namespace tidepool
