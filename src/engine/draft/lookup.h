#pragma once

#include <span>
#include <vector>

#include "engine/job.h"

namespace tidepool {

// A chain of candidates, and for each the chance that it and all before it are right.
struct Guess {
  std::vector<Token> tokens;
  std::vector<float> chances;
};

// Predicts that a job's text goes on as it did after the longest earlier match of its end. It learns how often that
// holds from the tokens that come, whether or not its guesses were verified.
class Lookup {
 public:
  explicit Lookup(int sequences) : texts_(sequences) {}

  Guess guess(const Job& job, int most_tokens);

 private:
  // Positions are those just after a run of kGram tokens.
  struct Text {
    void index(std::span<const Token> tokens);
    void judge_match(std::span<const Token> tokens);
    void find_match(std::span<const Token> tokens);
    float chance_after(int length) const;

    uint64_t job = UINT64_MAX;
    std::vector<int> latest;   // by the hash of a run
    std::vector<int> earlier;  // by position: the one before it with the same hash, or 0

    int match_end = 0;  // the text's length when the match was found
    int match_length = 0;
    int offset = 0;  // from its source to there

    float misses = 1;  // of late. Short matches must first show that they are more than chance.
    float usual_misses = 0;
  };

  std::vector<Text> texts_;  // per sequence
};

}  // namespace tidepool
