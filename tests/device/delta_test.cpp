#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <span>
#include <vector>

#include "device/testing/random_tensor.h"
#include "device/testing/uploaded_batch.h"
#include "device/transfer.h"
#include "support/devices.h"

namespace tidepool::testing {
namespace {

using enum SpanKind;

constexpr size_t kHead = DeltaShape::kHeadSize;
constexpr size_t kWidth = DeltaShape::kConvWidth;
constexpr int kSequences = 3;
constexpr int kMaxRows = 256;
constexpr float kEpsilon = 1e-6F;

struct Weights {
  // A row keeps about exp(-forgetting) of the state.
  Weights(DeltaShape layer, float forgetting) : shape(layer) {
    Noise noise(layer.value_heads);
    conv = noise.bells(shape.channels() * kWidth, 0.5F);
    decay = noise.bells(shape.value_heads, forgetting / 4, -forgetting);
    dt_bias = noise.bells(shape.value_heads, 0.5F);
    norm = noise.bells(kHead, 0.2F, 1);
  }

  DeltaShape shape;
  std::vector<float> conv;
  std::vector<float> decay;
  std::vector<float> dt_bias;
  std::vector<float> norm;
};

struct Output {
  double value;
  double size;  // what its rounding errors are relative to
};

double silu(double x) { return x / (1 + std::exp(-x)); }

// One sequence in doubles.
class Reference {
 public:
  explicit Reference(const Weights& weights)
      : weights_(&weights), window_(weights.conv.size()), state_(weights.shape.outputs() * kHead) {}

  void advance(const float* row, std::vector<Output>& out) {
    const DeltaShape& shape = weights_->shape;
    const std::vector<double> mixed = convolve(row);
    const float* z = row + shape.channels();
    const float* alpha = z + shape.outputs();
    const float* beta = alpha + shape.value_heads;
    for (int head = 0; head < shape.value_heads; ++head) {
      const double* q = &mixed[shape.key_head(head) * kHead];
      const double* k = q + shape.key_heads * kHead;
      const double* v = &mixed[(2 * shape.key_heads + head) * kHead];
      const double keep = std::pow(1 + std::exp(double{alpha[head]} + weights_->dt_bias[head]), weights_->decay[head]);
      const double rate = 1 / (1 + std::exp(-double{beta[head]}));
      std::array<double, kHead> read{};
      double squares = 0;
      double term_squares = 0;
      for (size_t j = 0; j < kHead; ++j) {
        double* column = &state_[(head * kHead + j) * kHead];
        double recalled = 0;
        for (size_t i = 0; i < kHead; ++i) recalled += (column[i] *= keep) * k[i];
        for (size_t i = 0; i < kHead; ++i) {
          const double term = (column[i] += k[i] * rate * (v[j] - recalled)) * q[i];
          read[j] += term;
          term_squares += term * term;
        }
        squares += read[j] * read[j];
      }
      // Where the terms of S'q cancel, the norm magnifies their errors.
      const double magnified = std::max(1.0, std::sqrt(term_squares / squares));
      for (size_t j = 0; j < kHead; ++j) {
        const double gain = weights_->norm[j] * silu(z[head * kHead + j]);
        const double unit = read[j] / std::sqrt(squares / kHead + kEpsilon);
        out.push_back({unit * gain, (1 + std::abs(unit)) * std::abs(gain) * magnified});
      }
    }
  }

 private:
  std::vector<double> convolve(const float* row) {
    const size_t key_heads = weights_->shape.key_heads;
    std::vector<double> mixed(weights_->shape.channels());
    for (size_t channel = 0; channel < mixed.size(); ++channel) {
      double* window = &window_[channel * kWidth];
      std::shift_left(window, window + kWidth, 1);
      window[kWidth - 1] = row[channel];
      double sum = 0;
      for (size_t tap = 0; tap < kWidth; ++tap) sum += window[tap] * weights_->conv[channel * kWidth + tap];
      mixed[channel] = silu(sum);
    }
    for (size_t head = 0; head < 2 * key_heads; ++head) {
      const auto values = std::span(mixed).subspan(head * kHead, kHead);
      double squares = kEpsilon;
      for (const double value : values) squares += value * value;
      for (double& value : values) value /= std::sqrt(head < key_heads ? squares * kHead : squares);
    }
    return mixed;
  }

  const Weights* weights_;
  std::vector<double> window_;  // [channel][tap]
  std::vector<double> state_;   // [value head][value][key]
};

struct Piece {
  SpanKind kind;
  int sequence;
  int rows;
  std::vector<int> parents = {};
  uint64_t accepted = 0;  // of a draft's rows
};

// One layer on a device, with the state of kSequences.
class Layer {
 public:
  Layer(Device& device, const Weights& weights)
      : device_(device),
        shape_(weights.shape),
        conv_(upload(device, weights.conv)),
        decay_(upload(device, weights.decay)),
        dt_bias_(upload(device, weights.dt_bias)),
        norm_(upload(device, weights.norm)),
        state_(upload(device, std::vector<float>(kSequences * shape_.state_floats()))),
        journal_(device.allocate(sizeof(float) * 2 * kMaxDraftRows * shape_.journal_floats())) {
    device.reserve({.rows = kMaxRows, .generated_rows = 2 * kMaxDraftRows, .delta = {shape_}});
  }

  std::vector<float> step(const std::vector<Piece>& pieces, std::span<const float> rows) {
    BatchBuilder builder;
    for (const Piece& piece : pieces) {
      builder.add(piece.kind, piece.sequence, lengths_[piece.sequence], std::vector<Token>(piece.rows), piece.parents);
      if (piece.kind != draft) lengths_[piece.sequence] += piece.rows;
    }
    const UploadedBatch batch(device_, builder);
    const size_t outputs = builder.rows().size() * shape_.outputs();
    const Buffer in = upload(device_, rows);
    const Buffer out = upload(device_, std::vector<float>(outputs, std::numeric_limits<float>::quiet_NaN()));
    device_.gated_delta({shape_, batch.batch(), in.data<float>(), conv_.data<float>(), decay_.data<float>(),
                         dt_bias_.data<float>(), norm_.data<float>(), kEpsilon, state_.data<float>(), out.data<float>(),
                         journal_.data<float>()});
    for (size_t i = 0; i < pieces.size(); ++i) {
      if (pieces[i].accepted == 0) continue;
      const AcceptDeltaArgs::Layer layer{journal_.data<float>(), state_.data<float>()};
      device_.accept_delta({shape_, {builder.spans()[i], pieces[i].accepted}, {&layer, 1}});
      lengths_[pieces[i].sequence] += std::popcount(pieces[i].accepted);
    }
    return download(device_, out.data<float>(), outputs);
  }

  std::vector<float> state(int sequence) {
    return download(device_, state_.data<float>() + sequence * shape_.state_floats(), shape_.state_floats());
  }

 private:
  Device& device_;
  DeltaShape shape_;
  Buffer conv_, decay_, dt_bias_, norm_, state_, journal_;
  std::array<int, kSequences> lengths_{};
};

void follow(const Piece& piece, const float* rows, size_t row_size, Reference& sequence, std::vector<Output>& out) {
  std::vector<Reference> branches;
  for (int i = 0; i < piece.rows; ++i) {
    const int parent = piece.parents.empty() ? i - 1 : piece.parents[i];
    if (piece.kind == draft) branches.push_back(parent < 0 ? sequence : branches[parent]);
    (piece.kind == draft ? branches.back() : sequence).advance(rows + i * row_size, out);
  }
  if (piece.accepted != 0) sequence = branches[std::bit_width(piece.accepted) - 1];
}

class DeltaTest : public DeviceTest {
 protected:
  void check(const Weights& weights, const std::vector<std::vector<Piece>>& steps, float input_size = 1) {
    // Six deviations after some ten roundings of f16 operands on the GPU, and a few thousand of f32 on the CPU.
    const double tolerance = on_gpu() ? 6e-3 : 2e-5;
    const size_t row_size = weights.shape.row_size();
    Layer layer(device(), weights);
    std::vector<Reference> sequences(kSequences, Reference(weights));
    Noise noise(steps.size());
    for (size_t step = 0; step < steps.size(); ++step) {
      std::vector<float> in;
      std::vector<Output> expected;
      for (const Piece& piece : steps[step]) {
        const std::vector<float> rows = noise.bells(piece.rows * row_size, input_size);
        follow(piece, rows.data(), row_size, sequences[piece.sequence], expected);
        in.insert(in.end(), rows.begin(), rows.end());
      }
      const std::vector<float> actual = layer.step(steps[step], in);
      const int outputs = weights.shape.outputs();
      for (size_t i = 0; i < actual.size(); ++i) {
        ASSERT_NEAR(actual[i], expected[i].value, tolerance * expected[i].size + 1e-7)
            << "step " << step << ", row " << i / outputs << ", output " << i % outputs << " of " << outputs;
      }
    }
  }
};

TEST_P(DeltaTest, EveryHeadRatioInBothOrders) {
  for (const int ratio : {1, 2, 3}) {
    for (const bool tiled : {false, true})
      check({{2, 2 * ratio, tiled}, 0.1F}, {{{prompt, 0, 67}}, {{reply, 0, 1}}, {{reply, 0, 1}}});
  }
}

TEST_P(DeltaTest, LongPromptsUnderWeakAndStrongDecay) {
  for (const float forgetting : {1e-4F, 0.05F, 20.0F}) {
    SCOPED_TRACE(forgetting);
    check({{1, 2}, forgetting},
          {{{prompt, 1, 200}}, {{prompt, 1, 64}}, {{reply, 1, 1}}, {{prompt, 1, 65}}, {{reply, 1, 3}}});
  }
}

TEST_P(DeltaTest, LargeInputs) { check({{1, 2}, 0.1F}, {{{prompt, 0, 70}}, {{reply, 0, 2}}}, 40); }

TEST_P(DeltaTest, ValuesAndStatesBeyondTheRangeOfF16) {
  Weights weights({1, 2}, 0.05F);
  for (size_t i = 2 * kHead * kWidth; i < weights.conv.size(); ++i) weights.conv[i] *= 1e7F;
  check(weights, {{{prompt, 0, 150}}, {{draft, 0, 5, {-1, 0, 0, 2, 3}, 0b11101}}, {{draft, 0, 33}}, {{reply, 0, 2}}});
}

TEST_P(DeltaTest, SpansShorterThanTheConvolution) {
  check({{1, 2}, 0.1F}, {{{prompt, 0, 1}}, {{prompt, 0, 2}}, {{reply, 0, 2}}, {{prompt, 0, 3}}, {{reply, 0, 1}}});
}

TEST_P(DeltaTest, SequencesShareBatches) {
  check({{2, 4, true}, 0.05F}, {{{prompt, 2, 70}, {prompt, 0, 5}},
                                {{reply, 0, 1}, {prompt, 1, 63}, {prompt, 2, 9}},
                                {{reply, 2, 1}, {draft, 1, 3, {-1, 0, 0}}, {reply, 0, 5}},
                                {{reply, 1, 1}, {reply, 0, 1}, {reply, 2, 1}}});
}

TEST_P(DeltaTest, DraftRowsContinueFromTheirParents) {
  std::vector<int> bushy(kMaxDraftRows);
  for (int i = 0; i < kMaxDraftRows; ++i) bushy[i] = i == 0 ? -1 : (i - 1) / 2;
  check({{1, 2}, 0.05F}, {{{draft, 0, 2}},
                          {{prompt, 0, 20}, {prompt, 1, 2}},
                          {{draft, 0, 9, {-1, 0, 0, 1, -1, 3, 2, 5, 7}}, {draft, 1, 6}},
                          {{draft, 0, kMaxDraftRows, bushy}},
                          {{reply, 0, 1}, {reply, 1, 1}}});
}

TEST_P(DeltaTest, AcceptingABranchTakesTheStateAlongIt) {
  const std::vector<int> tree = {-1, 0, 0, 1, 2, 4, 3, 5, 7};
  check({{2, 4, true}, 0.05F}, {{{prompt, 0, 20}, {prompt, 1, 2}},
                                {{reply, 2, 1}, {draft, 0, 9, tree, 0b110110101}, {draft, 1, 9, tree, 0b1}},
                                {{draft, 1, 33, {}, 0x1ffffffff}, {draft, 0, 9, tree, 0b11}},
                                {{reply, 0, 1}, {reply, 1, 4}}});
}

TEST_P(DeltaTest, DraftsAndOtherSequencesLeaveStateAlone) {
  const Weights weights({1, 2}, 0.1F);
  const std::vector<float> rows = Noise(1).bells(size_t{6} * weights.shape.row_size());
  Layer layer(device(), weights);
  layer.step({{prompt, 1, 6}}, rows);
  const std::vector<float> before = layer.state(1);
  layer.step({{draft, 1, 4, {-1, 0, 0, 2}}, {prompt, 2, 2}}, rows);
  EXPECT_EQ(layer.state(1), before);
  EXPECT_EQ(layer.state(0), std::vector<float>(before.size()));
}

TEST_P(DeltaTest, CpuBitsDependOnNeitherSplitNorThreads) {
  if (on_gpu()) GTEST_SKIP() << "only the CPU promises equal bits";
  const Weights weights({2, 4}, 0.05F);
  const size_t row_size = weights.shape.row_size();
  const int total = 90;
  const std::vector<float> rows = Noise(1).bells(total * row_size);
  Layer whole(device(), weights);
  const std::vector<float> expected = whole.step({{prompt, 0, total}}, rows);
  for (const int threads : {1, 3}) {
    const auto other = open_device({.threads = threads, .max_isa = GetParam().options.max_isa});
    Layer split(*other, weights);
    size_t done = 0;
    for (const Piece& piece : std::vector<Piece>{
             {prompt, 0, 2}, {prompt, 0, 71}, {reply, 0, 1}, {draft, 0, 7, {}, 0b11}, {reply, 0, 3}, {prompt, 0, 11}}) {
      const std::vector<float> actual =
          split.step({piece}, std::span(rows).subspan(done * row_size, piece.rows * row_size));
      EXPECT_TRUE(std::equal(actual.begin(), actual.end(), &expected[done * weights.shape.outputs()])) << done;
      done += piece.kind != draft ? piece.rows : std::popcount(piece.accepted);
    }
    EXPECT_EQ(split.state(0), whole.state(0));
  }
}

TIDEPOOL_ON_ALL_DEVICES(DeltaTest);

}  // namespace
}  // namespace tidepool::testing
