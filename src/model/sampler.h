#pragma once

#include <memory>
#include <span>
#include <vector>

#include "model/footprint.h"
#include "model/logits.h"

namespace tidepool {

// Chooses tokens from logits, on the device. Rows are those of the logits. Calls only enqueue, unless they say more.
class Sampler {
 public:
  Sampler(Device& device, const Logits& logits, const StepLimits& limits);

  static void plan(const Model& model, const StepLimits& limits, Footprint& footprint);

  // Draws those tokens that are to be drawn within the step.
  void sample(const Step& step);

  // Notes the others, which are for the rows from `first_row`, for draw().
  void defer(const Step& step, int first_row = 0);
  // Finds the likeliest tokens. It must come before mask() and draw(), which change the logits.
  void rank(int first_row, int rows);
  // Bit t % 32 of word t / 32 says whether token t may be drawn.
  void mask(int row, std::span<const uint32_t> allowed);
  enum class Yield : uint8_t { tokens, logprobs };
  void draw(Yield yield);

  // Waits for the device.
  std::vector<Token> read(int rows, int first_row = 0) const;
  // Of a row that was ranked and drawn with Yield::logprobs, once its token has been read.
  struct Ranking {
    float drawn_logprob;
    std::span<const DraftCandidate> top;  // in no order
  };
  Ranking ranking(int row) const;

  // A copy of a row in host memory, which later steps leave alone. It must not outlive this.
  std::shared_ptr<const Buffer> hold(int row);
  void restore(const Buffer& held, int row);
  bool device_is_busy() { return device_.busy(); }

  // Turns the last step, of one reply row, into the next, whose token is the one just sampled.
  void feed_back(const Step& step);
  // That token. This waits only for the step that sampled it.
  Token read_fed_back();

 private:
  // Kernels write these straight into pinned memory, since a copy between two steps would cost as much as waiting for
  // the host. If there is no such memory, they are copied.
  struct Report {
    Report(Arena& arena, size_t rows)
        : fed_back(arena.take<Token>(1)),
          top(arena.take<DraftCandidate>(rows * kMaxTopTokens)),
          log_totals(arena.take<float>(rows)),
          drawn_logits(arena.take<float>(rows)) {}

    Token* fed_back;
    DraftCandidate* top;  // [output_rows][kMaxTopTokens]
    float* log_totals;    // [output_rows], like the next
    float* drawn_logits;
  };

  struct Arrays {
    Arrays(Arena& arena, int vocabulary, const StepLimits& limits)
        : tokens(arena.take<Token>(limits.output_rows)),
          allowed(arena.take<uint32_t>(ceil_div(vocabulary, 32))),
          report(arena, limits.output_rows) {}

    Token* tokens;      // [output_rows]
    uint32_t* allowed;  // one row's mask
    Report report;
  };

  SampleArgs args_for(const Step& step, size_t rows, int first_row) const;
  bool reports_directly() const { return host_memory_.location() == Location::pinned; }
  const Report& written_report() const { return reports_directly() ? host_report_ : arrays_->report; }

  Device& device_;
  const Logits& logits_;
  DeviceArrays<Arrays> arrays_;
  Buffer host_memory_;
  Arena host_arena_;
  Report host_report_;
  SampleArgs deferred_;
  std::vector<std::shared_ptr<Buffer>> held_;  // for use again, since pinning is slow
};

}  // namespace tidepool
