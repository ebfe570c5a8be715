#include <algorithm>
#include <cmath>
#include <future>
#include <map>
#include <numeric>
#include <vector>

#include "base/error.h"
#include "device/testing/random_tensor.h"
#include "device/transfer.h"
#include "support/devices.h"

// What only the CUDA device does, and sizes that only it runs quickly.
namespace tidepool::testing {
namespace {

using enum TensorType;

constexpr size_t kMaxPinnedBytes = size_t{3} << 20;

class CudaTest : public DeviceTest {
 protected:
  void check_product(const MatrixSource& source) {
    // Products have a deviation of 1. Rounding to f16 adds one of about 2^-11, and rounding to int8 one of 1.3 %.
    check_product(source, *open_device({.name = cuda_device(), .precision = Precision::f16}), 4e-3);
    if (!emulated()) check_product(source, device(), 0.08);
  }

 private:
  // Checks outputs spread over the whole matrix, in the last of 1, 20, 96 and 520 rows, which take every way to
  // multiply.
  void check_product(const MatrixSource& source, Device& gpu, double most_error) const {
    constexpr int kMostRows = 520;
    const size_t inputs = source.inputs();
    const size_t outputs = source.outputs();
    const auto matrix = gpu.load_matrix(source);
    gpu.reserve({.rows = kMostRows, .matrices = {source}});
    const std::vector<float> values = Noise(1).bells(kMostRows * inputs);
    const Buffer in = upload(gpu, values);
    const Buffer out = gpu.allocate(kMostRows * outputs * sizeof(float));
    for (const int rows : {1, 20, 96, kMostRows}) {
      if (emulated() && rows > 20) break;
      gpu.fill(out.data(), 0xff, out.bytes());
      gpu.matmul({.matrix = matrix.get(), .in = in.data<float>(), .rows = rows, .out = out.data<float>()});
      const std::vector<float> actual = download(gpu, out.data<float>() + (rows - 1) * outputs, outputs);
      EXPECT_TRUE(std::ranges::all_of(actual, [](float value) { return std::isfinite(value); }));
      const float* x = &values[(rows - 1) * inputs];
      for (int i = source.outputs() - 1; i >= 0; i -= 61) {
        double expected = row_product(source, i, x);
        double tolerance = most_error;
        if (source.gated) {
          const double up = row_product(source, source.outputs() + i, x);
          tolerance *= std::abs(expected) + std::abs(up) + tolerance;
          expected *= up / (1 + std::exp(-expected));
        }
        ASSERT_NEAR(actual[i], expected, tolerance) << "output " << i << " with " << rows << " rows";
      }
    }
  }

  static double row_product(const MatrixSource& source, int row, const float* x) {
    const TensorView* part = source.parts.data();
    for (; row >= part->rows; ++part) row -= part->rows;
    std::vector<float> weights(part->columns);
    dequantize(part->type, part->row(row), weights);
    return std::inner_product(weights.begin(), weights.end(), x, 0.0);
  }
};

TEST(CudaAbsenceTest, OpeningACardThatIsNotThereIsAnError) {
  EXPECT_THROW(open_device({.name = cuda_device(cuda_device_count())}), Error);
}

TEST_P(CudaTest, PartsThatCrossUploadsAndSlabs) {
  if (emulated()) GTEST_SKIP() << "a slab is too large to emulate";
  const RandomTensor first(q6_k, 10243, 5120, 1);
  const RandomTensor second(q4_k, 11001, 5120, 2);
  const RandomTensor third(bf16, 48, 5120, 3);
  check_product({{first.view(), second.view(), third.view()}});
  const RandomTensor up(q4_k, 11001, 5120, 4);
  check_product({{second.view(), up.view()}, true});
}

TEST_P(CudaTest, LongRows) {
  // The second does not fit in any card's shared memory.
  for (const int columns : {17408, 102400}) check_product({{RandomTensor(q5_k, 130, columns, 1).view()}});
}

TEST_P(CudaTest, MoreTilesThanOneWaveOfBlocksTakes) {
  check_product({{RandomTensor(q8_0, emulated() ? 21003 : 400003, 160, 1).view()}});
}

TEST_P(CudaTest, PackedWeightsTakeWhatTheFileDoesButForSomeScales) {
  for (const TypeInfo& info : tensor_types()) {
    const TensorView shape{info.type, 1024, 5120};
    const std::map<TensorType, size_t> widened = {{q3_k, 114}, {iq4_xs, 138}, {mxfp4, 18}, {iq3_s, 114}, {iq1_m, 58}};
    const size_t block_bytes = widened.contains(info.type) ? widened.at(info.type) : info.block_bytes;
    EXPECT_EQ(Backend::named("cuda").matrix_bytes({.parts = {shape}, .makes_logits = true}),
              shape.bytes() / info.block_bytes * block_bytes)
        << info.name;
  }
  const MatrixSource rotated{{TensorView{q4_k, 1024, 5120}}};
  EXPECT_EQ(Backend::named("cuda").matrix_bytes(rotated), rotated.bytes() + (1024 + 5120) * sizeof(float));
}

TEST_P(CudaTest, RunningOutOfMemoryIsAnErrorThatLeavesTheDeviceUsable) {
  EXPECT_THROW(device().allocate(size_t{1} << 42), Error);
  const std::vector<int> values = {1, 2, 3};
  EXPECT_EQ(download(device(), upload(device(), values).data<int>(), values.size()), values);
}

TEST_P(CudaTest, HostMemoryIsPinnedUpToTheLimit) {
  Buffer first = device().allocate_host(kMaxPinnedBytes - 100);
  EXPECT_EQ(first.location(), Location::pinned);
  EXPECT_EQ(device().allocate_host(101).location(), Location::pageable);
  first = {};
  EXPECT_EQ(device().allocate_host(kMaxPinnedBytes).location(), Location::pinned);
}

TEST_P(CudaTest, KernelsReadMemoryThatAnotherThreadPinsDuringACapture) {
  const Buffer indices = upload(device(), std::vector<int32_t>{1});
  const Buffer out = device().allocate(sizeof(float));
  Buffer host;
  device().replay(1, [&] {
    host = std::async(std::launch::async, [&] { return device().allocate_host(2 * sizeof(float)); }).get();
    host.data<float>()[1] = 5;
    device().gather({host.data<float>(), indices.data<int32_t>(), 1, 1, out.data<float>()});
  });
  EXPECT_EQ(download(device(), out.data<float>(), 1)[0], 5);
}

TEST_P(CudaTest, ACaptureThatThrowsLeavesNothingBehind) {
  const Buffer out = upload(device(), std::vector<uint8_t>{0});
  EXPECT_THROW(device().replay(1, [] { fail("stopped"); }), Error);
  device().replay(1, [&] { device().fill(out.data(), 9, 1); });
  EXPECT_EQ(download(device(), out.data<uint8_t>(), 1)[0], 9);
}

TEST_P(CudaTest, AFullCacheOfGraphsSeldomReplacesTheLeastRecentlyUsed) {
  const Buffer out = device().allocate(1);
  const auto is_replayed = [&](uint64_t key) {
    bool replayed = true;
    device().replay(key, [&] {
      replayed = false;
      device().fill(out.data(), key, 1);
    });
    EXPECT_EQ(download(device(), out.data<uint8_t>(), 1)[0], key);
    return replayed;
  };
  for (uint64_t key = 0; key < 96; ++key) EXPECT_FALSE(is_replayed(key));
  EXPECT_TRUE(is_replayed(0));
  for (int miss = 0; miss < 32; ++miss) EXPECT_FALSE(is_replayed(200));
  EXPECT_TRUE(is_replayed(200));
  for (uint64_t key = 0; key < 96; ++key) EXPECT_EQ(is_replayed(key), key != 1) << key;
  EXPECT_FALSE(device().busy());
}

INSTANTIATE_TEST_SUITE_P(, CudaTest,
                         ::testing::Values(TestDevice{"cuda",
                                                      {.name = cuda_device(), .max_pinned_bytes = kMaxPinnedBytes}}),
                         ::testing::PrintToStringParamName());

}  // namespace
}  // namespace tidepool::testing
