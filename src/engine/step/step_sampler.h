#pragma once

#include <span>
#include <vector>

#include "engine/job.h"
#include "model/runner.h"

namespace tidepool {

// A token, and the logits that it was drawn from if its job wants those.
struct Sampled {
  Token token = 0;
  std::vector<float> logits;  // [vocabulary]
};

// Draws the tokens of one step. An output is a row that yields logits; they are added in the order of the step's rows.
// The calls come in the order below.
class StepSampler {
 public:
  explicit StepSampler(Runner& runner) : runner_(runner) {}

  // Of the job's next token. Returns the output's index.
  int add_output(Job& job);
  // Of a row that lies so deep in the job's draft.
  void add_draft_output(const Job& job, int depth);
  // Of a row whose next token is known already, as after a preemption.
  void add_unused_output();

  // Enqueues the step and its sampling.
  void launch(std::span<const SequenceInput> inputs);
  // Whether the device samples within the step, as it does unless logits must be masked or read first.
  bool fused() const { return seen_by_host_.empty(); }
  // For a fused step of one decode row: enqueues the next on the token that this one draws, and returns that token.
  Token launch_next(const Job& job);
  void wait();

  Sampled take(int output);
  // For a draft's output, once the job has the tokens before it. Its penalties and mask were not known until then.
  Sampled redraw(Job& job, int output);

 private:
  struct JobOutput {
    Job* job;
    int output;
  };

  size_t mask_words() const;

  Runner& runner_;
  std::vector<SampleRow> samples_;  // per output, like the next two
  std::vector<Token> tokens_;
  std::vector<std::vector<float>> logits_;
  std::vector<LogitEdit> edits_;
  std::vector<JobOutput> seen_by_host_;  // those whose logits are masked or read before sampling
};

}  // namespace tidepool
