#pragma once

#include <span>
#include <vector>

#include "model/footprint.h"
#include "model/logits.h"

namespace tidepool {

// The tokens that an output row may be sampled from: bit t % 32 of word t / 32 stands for token t.
struct RowMask {
  int row;
  std::span<const uint32_t> allowed;
};

// Chooses tokens from logits, on the device.
class Sampler {
 public:
  Sampler(Device& device, const Logits& logits, const StepLimits& limits)
      : device_(device), logits_(logits), arrays_(device, logits.vocabulary(), limits) {}

  static void plan(const Model& model, const StepLimits& limits, Footprint& footprint);

  // Both count rows from `first_row` of the logits, which they change.
  void mask(std::span<const RowMask> masks, int first_row);
  void sample(const Step& step, int first_row = 0);
  // Waits for the device.
  std::vector<Token> read(int rows) const;

  // Turns the last step, of one reply row, into the next, whose token is the one just sampled.
  void feed_back(const Step& step);
  // That token. This waits only for the step that sampled it.
  Token read_fed_back();

 private:
  struct Arrays {
    Arrays(Arena& arena, int vocabulary, const StepLimits& limits)
        : tokens(arena.take<Token>(limits.output_rows)), allowed(arena.take<uint32_t>(ceil_div(vocabulary, 32))) {}

    Token* tokens;      // [output_rows]
    uint32_t* allowed;  // one row's mask
  };

  Device& device_;
  const Logits& logits_;
  DeviceArrays<Arrays> arrays_;
  Buffer fed_back_;  // on the host
};

}  // namespace tidepool
