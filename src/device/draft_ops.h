#pragma once

#include "device/attention_ops.h"
#include "device/dense_ops.h"

// Arguments of the ops that only speculation needs. Pointers are to device memory.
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
    float* state;  // [sequence][state_floats]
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

inline constexpr int kTopTokens = 8;

struct DraftCandidate {
  Token token;
  float logprob;
};

// Each row's likeliest tokens, in no order. They are distinct and within the vocabulary whatever the logits hold.
struct TopTokensArgs {
  const float* logits = nullptr;  // [rows][vocabulary], which is at least kTopTokens
  int rows = 0;
  int vocabulary = 0;
  DraftCandidate* out = nullptr;  // [rows][kTopTokens]
};

}  // namespace tidepool
