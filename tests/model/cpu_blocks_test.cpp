#include <array>

#include "model/runner.h"
#include "support/devices.h"
#include "support/forwarding_device.h"
#include "support/tiny_model.h"

namespace tidepool::testing {
namespace {

class BusMeter : public ForwardingDevice {
 public:
  using ForwardingDevice::ForwardingDevice;

  void prefetch(int lane, void* to, const void* from, size_t count) override {
    bytes += count;
    ForwardingDevice::prefetch(lane, to, from, count);
  }

  size_t bytes = 0;
};

struct Outcome {
  std::vector<float> logits;  // of all steps
  size_t bytes_of_last_step = 0;
};

// Long steps need whole layers, and find in the slots only the mixers that the short ones before them asked for.
Outcome take_steps(const DeviceOptions& options, int cpu_blocks) {
  constexpr int kLongStep = 24;
  BusMeter device(open_device(options));
  TinyModel tiny;
  Runner runner(tiny.make(), std::array{Runner::Placement{&device, 4}},
                {.kv = {.context = 256, .sequences = 1, .step_rows = kLongStep, .generated_rows = 2},
                 .output_rows = 2,
                 .offload = {.streamed = 4, .end = 4, .cpu_blocks = cpu_blocks, .cpu_threads = 2}});
  Outcome outcome;
  for (const int rows : {kLongStep, 1, 2, kLongStep, 1, 1}) {
    const std::vector<Token> tokens = TinyModel::tokens(rows, runner.length(0));
    device.bytes = 0;
    runner.forward(std::array{
        SequenceInput{.kind = rows == kLongStep ? SpanKind::prompt : SpanKind::reply, .tokens = tokens, .outputs = 1}});
    std::ranges::copy(runner.read_logits(), std::back_inserter(outcome.logits));
    outcome.bytes_of_last_step = device.bytes;
  }
  return outcome;
}

double relative_error(std::span<const float> got, std::span<const float> wanted) {
  double errors = 0;
  double squares = 0;
  for (size_t i = 0; i < wanted.size(); ++i) {
    errors += std::pow(got[i] - wanted[i], 2);
    squares += std::pow(wanted[i], 2);
  }
  return std::sqrt(errors / squares);
}

class CpuBlocksTest : public DeviceTest {};

TEST_P(CpuBlocksTest, GiveTheSameLogitsWithoutCrossingTheBus) {
  constexpr double kOfEightBitInputs = 0.03;
  constexpr double kOfAnotherInstructionSet = 1e-6;
  const Outcome streamed = take_steps(GetParam().options, 0);
  size_t bytes = streamed.bytes_of_last_step;
  for (const int blocks : {2, 4}) {
    const Outcome shared = take_steps(GetParam().options, blocks);
    EXPECT_LE(relative_error(shared.logits, streamed.logits), on_gpu() ? kOfEightBitInputs : kOfAnotherInstructionSet);
    EXPECT_LT(shared.bytes_of_last_step, std::exchange(bytes, shared.bytes_of_last_step));
  }
}

TIDEPOOL_ON_ALL_DEVICES(CpuBlocksTest);

}  // namespace
}  // namespace tidepool::testing
