#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <vector>

#include "device/attention_reference.h"
#include "support/devices.h"

namespace tidepool::testing {
namespace {

using enum KvType;
using enum SpanKind;

constexpr int kStart = 1003;  // not at a chunk's border
constexpr int kRows = 150;    // a whole query block and a part of one
constexpr int kRecent = 2;

const std::array<AttentionShape, 4> kShapes = {
    {{3, 1, 64, 0, f16, q4_0}, {4, 2, 128, 0, q8_0, q8_0}, {2, 1, 256, 0, q5_1, f16}, {2, 1, 512}}};

RigOptions sparse_layer(const AttentionShape& shape, float alpha, float density) {
  return {.shape = shape, .sequences = 3, .context = 1280, .rows = 256, .sparsity = Sparsity{kRecent, alpha, density}};
}

void load_sparse_prompt(AttentionRig& rig) {
  rig.write_history(0, kStart);
  rig.set_span(prompt, 0, kStart, kRows, true);
  rig.draw_projections(7);
}

// For each chunk before the block that begins at this row: the sum of its shares in the softmaxes over mean keys.
Vector chunk_masses(const AttentionRig& rig, int first_row, int kv_head) {
  const AttentionShape& shape = rig.options.shape;
  const int chunks = (kStart + first_row) / kChunkTokens;
  const StoredHead stored(rig, 0, kv_head, chunks * kChunkTokens);
  std::vector<Vector> means(chunks, Vector(shape.head_size));
  for (int token = 0; token < chunks * kChunkTokens; ++token) {
    const Vector key = stored.key(token);
    for (size_t i = 0; i < key.size(); ++i) means[token / kChunkTokens][i] += key[i] / kChunkTokens;
  }
  const std::vector<float> queries = download(rig.device(), rig.queries, kRows * rig.output_size());
  Vector masses(chunks);
  for (int row = first_row; row < std::min(kRows, first_row + kQueryBlockRows); ++row) {
    for (int head = kv_head * shape.group(); head < (kv_head + 1) * shape.group(); ++head) {
      const float* query = &queries[row * rig.output_size() + static_cast<size_t>(head) * shape.head_size];
      Vector weights;
      for (const Vector& mean : means)
        weights.push_back(std::exp(std::inner_product(mean.begin(), mean.end(), query, 0.0)));
      const double sum = std::accumulate(weights.begin(), weights.end(), 0.0);
      for (int chunk = 0; chunk < chunks; ++chunk) masses[chunk] += weights[chunk] / sum;
    }
  }
  return masses;
}

class Sparse : public DeviceTest {};

// Random keys give nearly even masses, so only a high alpha divides them.
TEST_P(Sparse, KeepsTheChunksWithTheMostMass) {
  constexpr double kRounding = 2e-4;  // of f16 means and queries, after the sum over rows
  for (const AttentionShape& shape : kShapes) {
    for (const auto& [alpha, density] : {std::pair{0.985F, 1.0F}, {0.0F, 0.4F}}) {
      SCOPED_TRACE(fmt::format("head size {}, alpha {}", shape.head_size, alpha));
      AttentionRig rig(device(), sparse_layer(shape, alpha, density));
      load_sparse_prompt(rig);
      rig.append();
      rig.choose_blocks();
      BlockCounters counted{};
      std::array<int, 2> verdicts{};
      for (const int row : {0, kQueryBlockRows}) {
        for (int kv_head = 0; kv_head < shape.kv_heads; ++kv_head) {
          const Vector masses = chunk_masses(rig, row, kv_head);
          const std::vector<uint8_t> kept = kept_chunks(rig, row, kv_head);
          const int end = (kStart + std::min(kRows, row + kQueryBlockRows) - 1) / kChunkTokens + 1;
          Vector best(masses.begin() + 1, masses.end() - kRecent);
          std::ranges::sort(best, std::greater());
          const auto most = static_cast<size_t>(density * static_cast<float>(best.size()));
          const double bar = density < 1 ? (best[most - 1] + best[most]) / 2 : alpha * std::ranges::max(masses);
          for (size_t chunk = 0; chunk < kept.size(); ++chunk) {
            if (chunk == 0 || chunk > best.size()) {
              EXPECT_EQ(kept[chunk], std::cmp_less(chunk, end)) << chunk;
            } else if (std::abs(masses[chunk] / bar - 1) > kRounding) {
              EXPECT_EQ(kept[chunk], masses[chunk] > bar) << chunk;
              ++verdicts[kept[chunk] & 1];
            }
          }
          counted = {counted.visible + end, counted.kept + std::ranges::count(kept, 1)};
        }
      }
      EXPECT_GT(std::ranges::min(verdicts), 0);
      const BlockCounters counters = download(device(), rig.block_counters, 1)[0];
      EXPECT_EQ(counters.visible, counted.visible);
      EXPECT_EQ(counters.kept, counted.kept);
    }
  }
}

TEST_P(Sparse, EqualsDenseAttentionUnderTheSameMask) {
  for (const AttentionShape& shape : kShapes) {
    SCOPED_TRACE(shape.head_size);
    AttentionRig rig(device(), sparse_layer(shape, 0, 0.3F));
    rig.write_history(0, kStart);
    rig.write_history(1, 300);
    rig.write_history(2, 700);
    BatchBuilder builder;
    builder.add(prompt, 2, 700, std::vector<Token>(20));
    builder.make_last_span_sparse();
    builder.pin_last_span(150);
    builder.add(prompt, 1, 300, std::vector<Token>(9));
    builder.add(prompt, 0, kStart, std::vector<Token>(kRows));
    builder.make_last_span_sparse();
    rig.set_batch(builder);
    rig.draw_projections(7);
    rig.step();
    const std::vector<uint8_t> pinned = kept_chunks(rig, 0, 0);
    EXPECT_EQ(std::count(pinned.begin(), pinned.begin() + 3, 1), 3);
    EXPECT_GT(std::ranges::count(pinned, 0), 0);
    EXPECT_LT(attention_error(rig, 21), attention_tolerance(on_gpu()));

    const std::vector<float> from_the_device = output_of(rig);
    rig.move_to_host(0, kStart);
    rig.attend();
    EXPECT_EQ(output_of(rig), from_the_device);
  }
}

TEST_P(Sparse, TakesALongHistoryInGrowingWaves) {
  if (!on_gpu()) GTEST_SKIP() << "only a GPU has waves";
  constexpr int kHistory = 7000;  // heads this wide make a first wave of 2,048 tokens
  RigOptions options = sparse_layer({8, 8, 512}, 0, 0.3F);
  options.sequences = 1;
  options.context = kHistory + kRows;
  AttentionRig rig(device(), options);
  rig.write_history(0, kHistory);
  rig.move_to_host(0, kHistory);
  rig.set_span(prompt, 0, kHistory, kRows, true);
  rig.step();
  EXPECT_LT(attention_error(rig, kRows - 1), attention_tolerance(true));
}

TEST_P(Sparse, WithEveryChunkKeptItIsExact) {
  AttentionRig rig(device(), sparse_layer(kShapes[1], 0, 1));
  load_sparse_prompt(rig);
  rig.step();
  const std::vector<float> sparse = output_of(rig);
  rig.set_span(prompt, 0, kStart, kRows);
  rig.step();
  EXPECT_EQ(sparse, output_of(rig));
}

TEST_P(Sparse, WithoutMeansItIsAWindow) {
  AttentionRig rig(device(), sparse_layer(kShapes[0], 0, 1));
  rig.means = nullptr;
  load_sparse_prompt(rig);
  rig.step();
  EXPECT_EQ(kept_chunks(rig, 0, 0), (std::vector<uint8_t>{1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 0}));
  EXPECT_LT(attention_error(rig, 21), attention_tolerance(on_gpu()));
}

TIDEPOOL_ON_ALL_DEVICES(Sparse);

}  // namespace
}  // namespace tidepool::testing
