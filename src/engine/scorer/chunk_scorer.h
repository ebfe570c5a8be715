#pragma once

#include <map>
#include <span>
#include <vector>

#include "base/digest.h"
#include "base/thread_pool.h"
#include "engine/scorer/scorer.h"

namespace tidepool {

// Ranks the target's chunks by how much a small model's newest tokens attend to their text. It prefills that text once,
// in segments that each start at position 0, and compares queries and keys as they are before RoPE. So its memory on
// the device is fixed, and its own context length does not matter.
class ChunkScorer {
 public:
  ChunkScorer(Scorer& scorer, Tokenizer target_tokenizer, int threads);

  // A score for each full chunk. `owner` keeps apart those who may not share what has been prefilled.
  std::vector<float> score(int sequence, const Digest& owner, std::span<const Token> tokens);

 private:
  struct LayerRows {
    std::vector<float> keys;     // [group of tokens][kv_heads][head_size]: sums
    std::vector<float> queries;  // [the newest few tokens][heads][head_size]
  };

  struct Segment {
    std::vector<Token> tokens;  // the scorer's own
    std::vector<int> chunks;    // for each of them, the target's chunk within the segment that holds its middle byte
    std::vector<LayerRows> layers;
    uint64_t used_at = 0;
  };

  // The segment that a sequence of the runner holds, and can go on with.
  struct Open {
    Digest owner{};
    Segment segment;
  };

  Segment translate(std::span<const Token> target_tokens) const;
  void prefill(Runner& runner, int sequence, const Digest& owner, std::span<const Token> target_tokens);
  void keep_rows(int layer, std::span<const float> projections, int first_token, Segment& segment) const;
  std::vector<float> attention_to_groups(std::span<const Segment* const> segments);
  const AttentionMixer& mixer(size_t tapped) const;

  Scorer& scorer_;
  const ScorerPlan& plan_;
  Tokenizer target_tokenizer_;
  Tokenizer tokenizer_;
  ThreadPool threads_;
  std::vector<Open> open_;          // per sequence
  std::map<Digest, Segment> done_;  // by owner and target tokens
  uint64_t clock_ = 0;
};

}  // namespace tidepool
