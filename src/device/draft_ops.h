#pragma once

#include "device/attention_ops.h"
#include "device/dense_ops.h"

// Arguments of the ops that speculation needs. Pointers are to device memory.
namespace tidepool {

// Moves the keys, values and index codes of a draft's accepted rows to where a chain would have stored them.
struct AcceptRowsArgs {
  KvLayer kv;
  AcceptedPath path;
};

// Takes a sequence's state along the accepted rows, from what gated_delta noted of them.
struct AcceptDeltaArgs {
  struct Layer {
    const float* journal;  // [generated_rows][journal_floats]
    float* state;          // [sequence][state_floats]
  };

  DeltaShape shape;
  AcceptedPath path;
  std::span<const Layer> layers;  // in host memory
};

// out[r] = the RMS norm of the row of `in` that is r's parent, or of its sequence's row of `carried` if it has none.
struct ParentRowsArgs {
  Batch batch;
  int width = 0;
  const float* in = nullptr;       // [row_count][width], like `out`
  const float* carried = nullptr;  // [sequence][width]
  const float* norm = nullptr;     // [width]
  float epsilon = 0;
  float* out = nullptr;
};

inline constexpr int kTopTokens = 8;  // that a drafter asks for
inline constexpr int kMaxTopTokens = 32;

struct DraftCandidate {
  Token token;
  float logprob;
};

// Among equals, the lower token counts as the likelier.
constexpr bool is_likelier(const DraftCandidate& a, const DraftCandidate& b) {
  return a.logprob != b.logprob ? a.logprob > b.logprob : a.token < b.token;
}

// Each row's likeliest tokens, in no order. They are distinct and within the vocabulary whatever the logits hold.
struct TopTokensArgs {
  const float* logits = nullptr;  // [rows][vocabulary]
  int rows = 0;
  int vocabulary = 0;
  DraftCandidate* out = nullptr;  // [rows][count]; a smaller vocabulary fills only the start of each row
  int count = kTopTokens;         // a power of two, at most kMaxTopTokens
  float* log_totals = nullptr;    // [rows], or null: the log-sum-exp, which a logit exceeds its log probability by
};

}  // namespace tidepool
