#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "device/dense_ops.h"
#include "device/draft_ops.h"
#include "format/checkpoint.h"

namespace tidepool {

inline constexpr int kMaxLogitBiases = 1024;

// Whatever is unset has no effect. with_defaults() fills it from the model's own recommendation.
struct Sampling {
  std::optional<float> temperature;
  std::optional<int> top_k;
  std::optional<float> top_p;
  std::optional<float> min_p;
  std::optional<float> repetition_penalty;  // on the prompt's tokens too
  float presence_penalty = 0;               // on the reply's alone, like the next
  float frequency_penalty = 0;
  int penalty_window = 256;  // the newest tokens, to which the penalties apply
  uint64_t seed = 0;
  std::map<Token, float> logit_bias;  // at most kMaxLogitBiases, beside those of suppress()

  bool penalizes() const {
    return repetition_penalty.value_or(1) != 1 || presence_penalty != 0 || frequency_penalty != 0;
  }
};

// The model's own probability, before penalties, temperature and constraints.
struct Logprob {
  Token token = 0;
  float value = 0;
};

struct Logprobs {
  Logprob chosen;
  std::vector<Logprob> top;  // likeliest first
};

double log_sum_exp(std::span<const float> logits);
// With the `top` likeliest of `candidates`, which are in no order.
Logprobs logprobs_of(Logprob chosen, std::span<const DraftCandidate> candidates, int top);

// Keeps those of the tokens that lie within `vocabulary` from being drawn, unless a grammar leaves no others.
void suppress(std::span<const Token> tokens, int vocabulary, Sampling& sampling);

// From generation_config.json or the GGUF metadata, with the tokens that they suppress. A model that recommends nothing
// gets moderate settings.
Sampling recommended_sampling(const Checkpoint& checkpoint);

// The biases of `defaults` always hold.
Sampling with_defaults(Sampling sampling, const Sampling& defaults);

// The settings of the token that follows `history`, of which the first `prompt_tokens` are the prompt. Its penalties
// are appended to `edits`. The noise depends on the seed and the position alone.
SampleRow sample_row(const Sampling& sampling, std::span<const Token> history, size_t prompt_tokens,
                     std::vector<LogitEdit>& edits);
// The same without penalties and biases, for the token at `position`.
SampleRow unedited_sample_row(const Sampling& sampling, size_t position);

}  // namespace tidepool
