#include <algorithm>
#include <deque>
#include <vector>

#include "device/testing/random_tensor.h"
#include "device/testing/uploaded_batch.h"
#include "device/transfer.h"
#include "support/devices.h"

// A replayed step of one row may run as a persistent kernel. It must give the bits of the same ops launched one by one.
namespace tidepool::testing {
namespace {

using enum TensorType;

constexpr int kHidden = 768;
constexpr int kInner = 2304;
constexpr int kVocabulary = 9001;
constexpr DeltaShape kDelta{2, 4, true};
constexpr float kEpsilon = 1e-6F;

// Recurrent layers, with more ops in all than one launch takes.
class Layers {
 public:
  Layers(Device& device, const std::vector<TensorType>& types) : device_(device) {
    for (const TensorType type : types) {
      add({{type, kDelta.channels()}, {q8_0, kDelta.outputs()}, {bf16, 2 * kDelta.value_heads}}, kHidden);
      add({{type, kHidden}}, kDelta.outputs());
      add({{type, kInner}, {type, kInner}}, kHidden, true);
      add({{type, kHidden}}, kInner);
    }
    add({{q6_k, kVocabulary}}, kHidden);
    device.reserve({.rows = 1, .generated_rows = 1, .matrices = sources_, .delta = {kDelta}});
  }

  // The logits of a few steps, one after another.
  std::vector<float> decode(bool replayed) {
    const size_t layers = matrices_.size() / 4;
    const Buffer states = upload(device_, std::vector<float>(layers * kDelta.state_floats()));
    BatchBuilder builder;
    builder.add(SpanKind::reply, 0, 0, std::vector<Token>{0});
    const UploadedBatch batch(device_, builder);
    const auto enqueue = [&] {
      for (size_t layer = 0; layer < layers; ++layer)
        enqueue_layer(layer, batch.batch(), states.data<float>() + layer * kDelta.state_floats());
      device_.matmul(input_of(matrices_.size() - 1));
    };
    std::vector<float> all;
    for (int step = 0; step < 3; ++step) {
      device_.copy(residual_.data(), Noise(step).bells(kHidden).data(), residual_.bytes());
      replayed ? device_.replay(1, enqueue) : enqueue();
      const std::vector<float> logits = download(device_, projected_.data<float>(), kVocabulary);
      all.insert(all.end(), logits.begin(), logits.end());
    }
    return all;
  }

 private:
  void add(const std::vector<std::pair<TensorType, int>>& parts, int columns, bool gated = false) {
    MatrixSource& source = sources_.emplace_back(MatrixSource{.gated = gated});
    for (const auto& [type, rows] : parts)
      source.parts.push_back(tensors_.emplace_back(type, rows, columns, tensors_.size()).view());
    matrices_.push_back(device_.load_matrix(source));
  }

  MatmulArgs input_of(size_t matrix) const {
    return {matrices_[matrix].get(),
            residual_.data<float>(),
            1,
            gains_.data<float>(),
            kEpsilon,
            small_.data<float>(),
            false,
            projected_.data<float>()};
  }
  MatmulArgs output_of(size_t matrix, const Buffer& in) const {
    return {.matrix = matrices_[matrix].get(),
            .in = in.data<float>(),
            .rows = 1,
            .accumulate = true,
            .out = residual_.data<float>()};
  }

  void enqueue_layer(size_t layer, const Batch& batch, float* state) {
    device_.matmul(input_of(4 * layer));
    device_.gated_delta({kDelta, batch, projected_.data<float>(), small_.data<float>(), decay_.data<float>(),
                         small_.data<float>(), gains_.data<float>(), kEpsilon, state, mixed_.data<float>()});
    device_.matmul(output_of(4 * layer + 1, mixed_));
    device_.feed_forward(input_of(4 * layer + 2), output_of(4 * layer + 3, projected_));
  }

  Device& device_;
  std::deque<RandomTensor> tensors_;
  std::vector<MatrixSource> sources_;
  std::vector<std::unique_ptr<Matrix>> matrices_;
  Buffer gains_ = upload(device_, Noise(1).bells(kHidden, 0.1F, 1));
  Buffer small_ = upload(device_, Noise(2).bells(kVocabulary, 0.4F));
  Buffer decay_ = upload(device_, std::vector<float>(kDelta.value_heads, -0.1F));
  Buffer residual_ = device_.allocate(kHidden * sizeof(float));
  Buffer projected_ = device_.allocate(kVocabulary * sizeof(float));
  Buffer mixed_ = device_.allocate(kDelta.outputs() * sizeof(float));
};

class PersistentKernelTest : public DeviceTest {
 protected:
  void check(const std::vector<TensorType>& types) {
    DeviceOptions options = GetParam().options;
    if (emulated()) options.sm_count = std::min(options.sm_count, 16);  // which is still more than it has
    const auto opened = open_device(options);
    Layers layers(*opened, types);
    const std::vector<float> one_by_one = layers.decode(false);
    EXPECT_NE(one_by_one[0], one_by_one[kVocabulary]);
    EXPECT_TRUE(layers.decode(true) == one_by_one);
  }
};

TEST_P(PersistentKernelTest, GivesTheBitsOfSeparateLaunches) {
  check({bf16, f16, q8_0, q6_k, q5_k, q4_k, q5_0, q5_1, q4_0, q4_1});
}

TEST_P(PersistentKernelTest, GoesOnAfterTypesThatItDoesNotTake) { check({q4_k, iq2_xs, bf16, f32}); }

// No card runs so many of its blocks at once.
INSTANTIATE_TEST_SUITE_P(, PersistentKernelTest,
                         ::testing::Values(TestDevice{"cuda", {.name = cuda_device(), .persistent_kernel = true}},
                                           TestDevice{
                                               "too_few_sms_cuda",
                                               {.name = cuda_device(), .sm_count = 300, .persistent_kernel = true}}),
                         ::testing::PrintToStringParamName());

}  // namespace
}  // namespace tidepool::testing
