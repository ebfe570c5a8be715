#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "engine/job.h"
#include "engine/step/mask_maker.h"
#include "model/runner.h"

namespace tidepool {

// A token, and what its job wants to know of the distribution that it was drawn from.
struct Sampled {
  Token token = 0;
  std::vector<float> logits;  // [vocabulary]
  std::optional<Logprobs> logprobs;
};

// Draws the tokens of one step. An output is a row that yields logits; they are added in the order of the step's rows.
// The calls come in the order below. What goes wrong in a job's own work fails that job alone.
//
// Masks are made while the device runs the step. If that of a job's next token is not there in time, the job keeps the
// logits and sits steps out until draw_held(). If that of a candidate is not, verification stops short of it.
class StepSampler {
 public:
  StepSampler(Runner& runner, MaskMaker& masks) : runner_(runner), masks_(masks) {}

  // Of the job's next token. Returns the output's index.
  int add_output(Job& job);
  // Of the candidates of the job whose output was added last.
  void add_draft_outputs(const Draft& draft);
  // Of a row whose next token is known already, as after a preemption.
  void add_unused_output();

  // Enqueues the step and its sampling.
  void launch(std::span<const SequenceInput> inputs);
  // For a step of one decode row, which is drawn: enqueues the next on its token, and returns that token.
  Token launch_next();
  // What goes with an output's token.
  Sampled result(int output, Token token);
  // Enqueues the sampling of that next step, once the job has the token and has asked for the next mask.
  void draw_next();
  void wait();

  bool is_drawn(int output) const { return outputs_[output].drawn; }
  // The job must have the tokens before it.
  Sampled take(int output);
  // Once the job has taken its last token of the step.
  void ask_next_mask(int output);

  // In place of all before wait(): makes output 0 of the logits that a job holds, once its mask has come.
  void draw_held(Job& job);

 private:
  struct Output {
    Job* job = nullptr;    // null if it is unused
    int depth = 0;         // in the job's draft
    int index = 0;         // of its token in the reply
    FutureMask mask;       // if the job has a constraint
    bool drafted = false;  // its job has a draft in this step
    bool drawn = true;
    std::vector<float> logits;

    bool wants_logits() const { return job != nullptr && index < job->request.logit_rows; }
    bool wants_logprobs() const { return job != nullptr && job->request.on_logprobs; }
  };

  void draw();
  void await_masks() const;
  void settle_mask(int output);
  void apply_mask(int output);
  Token redraw(int output);

  Runner& runner_;
  MaskMaker& masks_;
  std::vector<Output> outputs_;
  std::vector<SampleRow> samples_;  // per output, like the next
  std::vector<Token> tokens_;
  std::vector<LogitEdit> edits_;
  std::vector<MaskMaker::DraftMasks> draft_masks_;  // keeps the work on them going
  DrawTime time_ = DrawTime::within_step;
  bool shared_ = false;  // the step has rows of several jobs
};

}  // namespace tidepool
