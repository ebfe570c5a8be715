#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <span>
#include <vector>

#include "device/attention_reference.h"
#include "support/devices.h"

namespace tidepool::testing {
namespace {

using enum KvType;
using enum SpanKind;

// Between them: each head size, and groups that fill and do not fill tiles.
const std::array<RigOptions, 10> kLayers = {{
    {.shape = {12, 2, 256, 0, q8_0, q8_0}, .gated = true, .norms = true, .rope = {.dimensions = 64}},
    {.shape = {9, 3, 64, 0, f16, q4_0, 4}, .rope = {.dimensions = 64, .adjacent = true}},
    {.shape = {16, 1, 128, 0, q4_0, f16, 2}, .norms = true, .rope = {.dimensions = 128, .magnitude = 1.2F}},
    {.shape = {2, 2, 256, 0, f16, f16}, .rope = {.dimensions = 20}},
    {.shape = {8, 1, 128, 0, q8_0, q4_0}, .gated = true, .rope = {.dimensions = 36, .adjacent = true}},
    {.shape = {6, 2, 64, 100, q4_0, q8_0}, .rope = {}},
    {.shape = {11, 1, 256, 3, q8_0, f16}},
    {.shape = {3, 1, 128, 0, q5_1, tq3_0}, .gated = true},
    {.shape = {10, 2, 512, 0, q8_0, f16}, .norms = true, .rope = {.dimensions = 512}},
    {.shape = {4, 2, 256, 0, q8_0, q8_0, 1, 1.5F}},
}};

// Deep enough to leave a window of three, and wide enough to cross a page.
const std::vector<int> kTree = {-1, 0, 0, -1, 1, 4, 2, 3, 5, 8, 6, 0, 9, 12, 7, 13, 10, 15, 4, 17, 19};

class Attention : public DeviceTest {
 protected:
  static double tolerance() { return attention_tolerance(on_gpu()); }
};

constexpr std::array kHeadSizes = {64, 128, 256};

struct TypeFacts {
  KvType type;
  int bytes;     // of a head of 256
  double steps;  // in a block's largest magnitude, or in its range if it has a minimum
  double error;  // a few percent above the relative error expected of normally distributed values
};

constexpr std::array<TypeFacts, kKvTypes> kTypes = {{
    {f16, 512, INFINITY, 0.00022},
    {bf16, 512, 128, 0.00175},
    {q8_0, 272, 127, 0.0056},
    {q5_1, 192, 31, 0.039},
    {q5_0, 176, 16, 0.044},
    {q4_1, 160, 15, 0.081},
    {q4_0, 144, 8, 0.089},
    {tq3_0, 100, 0, 0.19},
}};

// The most that storing the block around `i` in even steps may move that value.
double storage_error(KvType type, const Vector& values, size_t i) {
  const auto [low, high] = std::ranges::minmax(std::span(values).subspan(i / kKvBlock * kKvBlock, kKvBlock));
  const double largest = std::max(-low, high);
  const double steps = kTypes[static_cast<size_t>(type)].steps;
  if (type == q5_1 || type == q4_1) return (high - low) / steps / 2 + (high - low + largest) * 0x1p-11 + 1e-5;
  const double step = largest / steps;
  const bool beyond_codes = (type == q5_0 || type == q4_0) && std::abs(values[i]) > largest - step / 2;
  return (beyond_codes ? step : step / 2) + largest * 0x1p-11 + 1e-5;
}

// What tq3_0 makes of a head. The nudge decides for values that lie halfway between two levels.
Vector nearest_levels(Vector head, double nudge) {
  const size_t size = std::min<size_t>(head.size(), 128);
  for (size_t first = 0; first < head.size(); first += size) {
    const std::span run(&head[first], size);
    const auto rms = [&] {
      return std::sqrt(std::inner_product(run.begin(), run.end(), run.begin(), 0.0) / static_cast<double>(size));
    };
    const double wanted = rms();
    for (double& x : run) {
      x = std::ranges::min(kTq3Levels, {},
                           [&](int level) { return std::abs(x / wanted * kTq3Deviation + nudge - level); });
    }
    const double scale = wanted / rms();
    for (double& x : run) x *= scale;
  }
  return head;
}

// The largest error as a share of what the type allows.
double storage_excess(KvType type, const Vector& stored, const Vector& wanted) {
  const auto excess_over = [&](KvType rounding, const Vector& exact) {
    double worst = 0;
    for (size_t i = 0; i < exact.size(); ++i) {
      const double excess = std::abs(stored[i] - exact[i]) / storage_error(rounding, exact, i);
      worst = std::isnan(excess) ? INFINITY : std::max(worst, excess);
    }
    return worst;
  };
  if (type != tq3_0) return excess_over(type, wanted);
  return std::min(excess_over(f16, nearest_levels(wanted, -2e-4)), excess_over(f16, nearest_levels(wanted, 2e-4)));
}

void expect_row_appended(const AttentionRig& rig, int row) {
  const AttentionShape& shape = rig.options.shape;
  const size_t size = shape.head_size;
  const int position = rig.host_batch().rows()[row].position;
  const Span& span = rig.host_batch().spans()[rig.host_batch().rows()[row].span];
  const int token = span.start + row - span.first_row;
  const auto in = download(rig.device(), rig.projections.data + row * rig.row_size(), rig.row_size());
  const auto queries = download(rig.device(), rig.queries + row * rig.output_size(), rig.output_size());
  for (size_t head = 0; head < static_cast<size_t>(shape.heads); ++head) {
    const Vector query = prepare_head(rig, &in[head * rig.projections.query_stride(shape)], rig.query_norm, position);
    for (size_t i = 0; i < size; ++i) ASSERT_NEAR(queries[head * size + i] / rig.score_scale, query[i], 1e-5);
  }
  for (int head = 0; head < shape.kv_heads; ++head) {
    const StoredHead stored(rig, span.sequence, head, token + 1, token);
    const Vector key = prepare_head(rig, &in[rig.projections.keys_offset(shape) + head * size], rig.key_norm, position);
    const float* projected = &in[rig.projections.values_offset(shape) + head * size];
    const Vector value(projected, projected + size);
    ASSERT_LE(storage_excess(shape.key_type, stored.key(token), key), 1);
    ASSERT_LE(storage_excess(shape.value_type, stored.value(token), shape.value_type == tq3_0 ? rotated(value) : value),
              1);
  }
}

// A reply, a draft, a first prompt and a later one, in sequences of different lengths.
void load_mixed_batch(AttentionRig& rig) {
  rig.write_history(0, 333);
  rig.write_history(2, 190);
  rig.write_history(3, 571);
  BatchBuilder builder;
  builder.add(reply, 2, 190, std::vector<Token>(3));
  builder.add(draft, 3, 571, std::vector<Token>(kTree.size()), kTree);
  builder.add(reply, 4, 0, std::vector<Token>(1));
  builder.add(prompt, 1, 0, std::vector<Token>(37));
  builder.add(prompt, 0, 333, std::vector<Token>(70));
  rig.set_batch(builder);
  rig.draw_projections(7);
}

TEST_P(Attention, AppendStoresKeysValuesAndSigns) {
  for (RigOptions options : kLayers) {
    SCOPED_TRACE(options.shape.heads);
    options.sequences = 5;
    AttentionRig rig(device(), options);
    load_mixed_batch(rig);
    rig.append();
    for (int row = 0; row < rig.batch().row_count; row += 5) ASSERT_NO_FATAL_FAILURE(expect_row_appended(rig, row));
  }
}

// Each type also meets each head size, as keys and as values.
TEST_P(Attention, TakesEveryPairOfTypes) {
  for (int pair = 0; pair < kKvTypes * kKvTypes; ++pair) {
    SCOPED_TRACE(pair);
    const int size = pair / kKvTypes == pair % kKvTypes ? 512 : kHeadSizes[pair % 3];
    const AttentionShape shape{3, 1, size, 0, kTypes[pair / kKvTypes].type, kTypes[pair % kKvTypes].type};
    AttentionRig rig(device(), {.shape = shape, .context = 128, .rows = 32, .gated = pair % 5 < 3});
    rig.write_history(0, 75);
    for (const SpanKind kind : {reply, prompt}) {
      rig.set_span(kind, 0, 75, kind == reply ? 1 : 7);
      rig.draw_projections(pair);
      rig.step();
      ASSERT_NO_FATAL_FAILURE(expect_row_appended(rig, 0));
      EXPECT_LT(attention_error(rig, 6), tolerance());
    }
  }
}

TEST_P(Attention, EachTypeHasItsSizeAndItsError) {
  constexpr int kTokens = 128;
  for (const TypeFacts& facts : kTypes) {
    SCOPED_TRACE(static_cast<int>(facts.type));
    AttentionRig rig(device(), {.shape = {1, 1, 256, 0, facts.type, facts.type}});
    EXPECT_EQ(rig.options.shape.page_bytes(), 2 * kPageTokens * facts.bytes);
    rig.write_history(0, kTokens);
    const auto in = download(device(), rig.projections.data, kTokens * rig.row_size());
    const StoredHead stored(rig, 0, 0, kTokens);
    double errors = 0;
    double squares = 0;
    for (int token = 0; token < kTokens; ++token) {
      const Vector wanted = prepare_head(rig, &in[token * rig.row_size() + 256], {}, token);
      const Vector got = stored.key(token);
      for (size_t i = 0; i < got.size(); ++i) {
        errors += (got[i] - wanted[i]) * (got[i] - wanted[i]);
        squares += wanted[i] * wanted[i];
      }
    }
    EXPECT_LT(std::sqrt(errors / squares), facts.error);
  }
}

// A scale of zero, or one beyond f16, must not turn into NaNs.
TEST_P(Attention, EachTypeSurvivesZerosAndHugeValues) {
  for (const TypeFacts& facts : kTypes) {
    AttentionRig rig(device(), {.shape = {1, 1, 64, 0, facts.type, facts.type}});
    std::vector<float> in(2 * rig.row_size());
    in[in.size() - 1] = 1e7F;
    in[in.size() - 2] = -1e7F;
    const Buffer projections = upload(device(), in);
    rig.set_span(reply, 0, 0, 2);
    rig.projections.data = projections.data<float>();
    rig.step();
    const std::vector<float> out = output_of(rig);
    for (size_t i = 0; i < out.size(); ++i)
      ASSERT_TRUE(i < 64 ? out[i] == 0 : std::isfinite(out[i])) << static_cast<int>(facts.type);
  }
}

TEST_P(Attention, KeepsItsPrecisionAtTheEndOfALongContext) {
  AttentionRig rig(device(), {.shape = {2, 1, 64, 20, q8_0, q4_0}, .context = 262144, .rope = {.dimensions = 64}});
  rig.set_span(prompt, 0, 262144 - 128, 64);
  rig.draw_projections(1);
  rig.append();
  for (const SpanKind kind : {prompt, reply}) {
    rig.set_span(kind, 0, 262144 - 64, 64);
    rig.draw_projections(2);
    rig.step();
    expect_row_appended(rig, 63);
    EXPECT_LT(attention_error(rig), tolerance());
  }
}

TEST_P(Attention, MatchesTheReferenceOnAMixedBatch) {
  for (RigOptions options : kLayers) {
    SCOPED_TRACE(options.shape.heads);
    options.sequences = 5;
    AttentionRig rig(device(), options);
    load_mixed_batch(rig);
    rig.step();
    EXPECT_LT(attention_error(rig, 3), tolerance());
  }
}

TEST_P(Attention, GivesTheSameBitsWhereverTheBackingsAre) {
  DeviceOptions unpinned = GetParam().options;
  unpinned.max_pinned_bytes = 0;
  const auto pageable = open_device(unpinned);
  for (RigOptions options : {kLayers[0], kLayers[5], kLayers[7]}) {
    options.sequences = 5;
    const auto run = [&](Device& on, int capacity, int slots) {
      options.recall = {.dense = options.context, .recent_pages = 5};
      options.capacity = capacity;
      options.slots = slots;
      AttentionRig rig(on, options);
      load_mixed_batch(rig);
      if (capacity > 0) {
        for (int tokens = 64; tokens < 333; tokens += 64) rig.move_to_host(0, tokens);  // slabs may lie evenly too
        rig.move_to_host(3, 571);
      }
      rig.step();
      return output_of(rig);
    };
    const std::vector<float> resident = run(device(), 0, 0);
    for (const int slots : {0, 7, 64}) {
      EXPECT_TRUE(run(device(), 40, slots) == resident) << slots;
      EXPECT_TRUE(!on_gpu() || run(*pageable, 40, slots) == resident) << slots;
    }
  }
}

// With these wide heads the GPU stages 4,096 tokens at a time, and a few pageable lists at a time.
TEST_P(Attention, StreamsALongHistory) {
  const int history = emulated() ? 4200 : 8500;
  const int rows = on_gpu() && !emulated() ? 1200 : 8;  // enough for a GPU to leave a span's keys unsplit
  const RigOptions options{.shape = {8, 8, 256, 0, q8_0, q4_0},
                           .context = history + rows,
                           .rows = std::max(rows, 256),
                           .recall = {.dense = history + rows},
                           .capacity = 640};
  std::vector<std::vector<float>> outputs;
  const auto run = [&](AttentionRig& rig) {
    for (const auto& [kind, count] : {std::pair(prompt, rows), std::pair(prompt, 3), std::pair(reply, 2)}) {
      rig.set_span(kind, 0, history, count);
      rig.draw_projections(count);
      rig.step();
      if (outputs.size() < 3) {
        EXPECT_LT(attention_error(rig, on_gpu() ? std::max(count / 3, 1) : count), tolerance()) << count;
      }
      outputs.push_back(output_of(rig));
    }
  };
  for (const size_t pinned_bytes : {GetParam().options.max_pinned_bytes, size_t{0}}) {
    if (pinned_bytes == 0 && !on_gpu()) break;  // the CPU knows no difference
    DeviceOptions device_options = GetParam().options;
    device_options.max_pinned_bytes = pinned_bytes;
    const auto on = open_device(device_options);
    AttentionRig rig(*on, options);
    rig.write_history(0, history);
    if (outputs.empty()) run(rig);
    for (const int tokens : {64, 200, std::min(5000, history), history}) rig.move_to_host(0, tokens);
    run(rig);
  }
  for (size_t i = 3; i < outputs.size(); ++i) EXPECT_TRUE(outputs[i] == outputs[i % 3]) << i;
}

TEST_P(Attention, PromptReplyAndDraftRowsAgree) {
  constexpr int kStart = 1010;
  for (RigOptions options : {kLayers[0], kLayers[2], kLayers[5], kLayers[7]}) {
    options.context = 1100;
    AttentionRig rig(device(), options);
    rig.write_history(0, kStart);
    BatchBuilder builder;
    builder.add(draft, 0, kStart, std::vector<Token>(kTree.size()), kTree);
    rig.set_batch(builder);
    rig.draw_projections(3);
    rig.step();
    const std::vector<float> tree = output_of(rig);

    std::vector<int> path;
    for (int row = static_cast<int>(kTree.size()) - 1; row >= 0; row = kTree[row]) path.insert(path.begin(), row);
    const int length = static_cast<int>(path.size());
    const size_t row_bytes = rig.row_size() * sizeof(float);
    const Buffer chain = device().allocate(length * row_bytes);
    for (int i = 0; i < length; ++i) {
      device().copy(chain.data() + i * row_bytes, rig.projections.data + path[i] * rig.row_size(), row_bytes);
    }
    for (const auto& [kind, step] : {std::pair(prompt, length), std::pair(prompt, 4), std::pair(reply, 1)}) {
      for (int first = 0; first < length; first += step) {
        rig.set_span(kind, 0, kStart + first, std::min(step, length - first));
        rig.projections.data = chain.data<float>() + first * rig.row_size();
        rig.step();
        const std::vector<float> out = output_of(rig);
        for (size_t i = 0; i < out.size(); ++i) {
          const float wanted = tree[path[first + i / rig.output_size()] * rig.output_size() + i % rig.output_size()];
          ASSERT_NEAR(out[i], wanted, on_gpu() ? 1e-3 : 0);
        }
      }
    }
  }
}

// Every token has the same key before RoPE, and a query a thousand times as large: only its own position counts.
TEST_P(Attention, TellsNeighboursApartAtScoresInTheThousands) {
  constexpr int kRows = 100;
  constexpr size_t kSize = 128;
  for (const SpanKind kind : {prompt, reply}) {
    AttentionRig rig(device(), {.shape = {1, 1, kSize}});
    std::vector<float> in = Noise(1).bells(kRows * rig.row_size());
    for (size_t i = 0; i < kRows * kSize; ++i) {
      const float key = i % kSize < 32 ? 1 : 0.5F;
      in[i / kSize * rig.row_size() + i % kSize] = 1000 * key;
      in[i / kSize * rig.row_size() + kSize + i % kSize] = key;
    }
    in[2 * kSize] = 1e6F;  // a value beyond f16
    const Buffer projections = upload(device(), in);
    rig.set_span(kind, 0, 0, kRows);
    rig.projections.data = projections.data<float>();
    rig.step();
    EXPECT_LT(attention_error(rig), tolerance());
    EXPECT_NEAR(output_of(rig).back(), in.back(), 0.02);
  }
}

TEST_P(Attention, ReplaysAtNewPositions) {
  for (const int capacity : {0, 20}) {
    RigOptions options = kLayers[0];
    options.recall = {.dense = 300, .recent_pages = 5, .ranked_pages = 4};
    options.capacity = capacity;
    options.slots = 16;
    AttentionRig rig(device(), options);
    rig.write_history(0, 1000);
    for (const int position : {999, 700, 300, 299, 64, 15, 0}) {
      rig.set_span(reply, 0, position, 1);
      device().replay(capacity, [&] { rig.step(); });
      EXPECT_LT(attention_error(rig), tolerance()) << position;
    }
  }
}

TIDEPOOL_ON_ALL_DEVICES(Attention);

}  // namespace
}  // namespace tidepool::testing
