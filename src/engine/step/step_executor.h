#pragma once

#include <memory>
#include <span>
#include <vector>

#include "engine/cache/prefix_cache.h"
#include "engine/draft/speculator.h"
#include "engine/schedule/batcher.h"
#include "engine/scorer/chunk_scorer.h"

namespace tidepool {

// Runs one step for some jobs: the model, sampling, and the requests' callbacks.
class StepExecutor {
 public:
  StepExecutor(Runner& runner, const Plan& plan, const Tokenizer& tokenizer, PrefixCache& cache, Scorer* scorer);

  struct Done {
    int steps;  // more than one if a lone reply ran ahead
    int prompt_rows;
  };

  // The chunks that the turns need must be free. Sets the finish of each job that ends.
  Done run(std::span<const ScheduledRows> turns);

  // Computes the job's next token as a reply's, without sampling.
  std::vector<float> force(Job& job);

 private:
  // A row that yields logits.
  struct Output {
    Job* job;       // null if it was preempted, and knows its next token already
    int depth = 0;  // in its draft
  };

  struct Sampled {
    std::vector<Token> tokens;               // per output
    std::vector<std::vector<float>> logits;  // for those at depth 0 whose jobs want them
    int steps = 1;                           // the last of which gave these
  };

  SequenceInput reply_rows(Job& job, const Draft& draft);
  bool is_partial(const Job& job, int position) const;
  void count_reply_row(Job& job, int position) const;
  bool may_move(const Job& job) const;
  void add_prompt_rows(const ScheduledRows& turn, std::vector<SequenceInput>& inputs);
  void rescore(Job& job);
  Sampled forward_and_sample(std::span<const SequenceInput> inputs, std::span<const Output> outputs);
  int steps_ahead(const Job& job) const;
  int run_ahead(Job& job, SampleRow sample, std::span<const LogitEdit> edits);
  uint64_t walk(Job& job, const Draft& draft, int first_output, const Sampled& sampled);
  Token sample_again(Job& job, int output, Token unedited);
  void advance(Job& job, int rows);
  void accept(Job& job, Token token, std::span<const float> logits) const;

  Runner& runner_;
  const Plan& plan_;
  const Tokenizer& tokenizer_;
  PrefixCache& cache_;
  Speculator speculator_;
  std::unique_ptr<ChunkScorer> scorer_;
};

}  // namespace tidepool
