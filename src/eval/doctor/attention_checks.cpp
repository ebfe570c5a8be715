#include <fmt/core.h>

#include "device/testing/attention_rig.h"
#include "eval/doctor/check.h"
#include "plan/settings.h"

namespace tidepool::doctor {
namespace {

using testing::AttentionRig;
using testing::RigOptions;

constexpr int kHistory = 700;
constexpr int kHistoryChunks = kHistory / kChunkTokens;
constexpr int kContextPages = RigOptions().context / kPageTokens;
constexpr AttentionShape kUsualShape{.heads = 4, .kv_heads = 2, .head_size = 128};

Values outputs(const AttentionRig& rig) {
  return download(rig.device(), rig.out, rig.batch().row_count * rig.output_size());
}

void step(AttentionRig& rig, SpanKind kind, int start, int rows) {
  rig.set_span(kind, 0, start, rows, rig.options.sparsity.has_value());
  rig.draw_projections(start);
  rig.step();
}

// With the history in host memory, and a pool that holds only some of it.
Values attend(Device& device, const AttentionShape& shape, SpanKind kind, int rows) {
  AttentionRig rig(device, {.shape = shape,
                            .gated = true,
                            .norms = true,
                            .recall = {.dense = RigOptions().context},
                            .capacity = kContextPages,
                            .slots = 16});
  rig.write_history(0, kHistory);
  rig.move_to_host(0, kHistory);
  step(rig, kind, kHistory, rows);
  return outputs(rig);
}

Values attend_after_draft(Device& device) {
  AttentionRig rig(device, {.shape = kUsualShape});
  rig.write_history(0, 3);
  step(rig, SpanKind::draft, 3, 8);
  device.accept_rows({.kv = rig.kv, .path = {.span = rig.host_batch().spans().front(), .rows = 0b10100101}});
  step(rig, SpanKind::reply, 7, 1);
  return outputs(rig);
}

// For each head and page, whether it was chosen.
Values choose_pages(Device& device, const AttentionShape& shape) {
  AttentionRig rig(
      device,
      {.shape = shape, .recall = {.recent_pages = Recall::kMinRecentPages, .ranked_pages = 16}, .capacity = 32});
  rig.write_history(0, kHistory);
  step(rig, SpanKind::reply, kHistory, 1);
  Values chosen(static_cast<size_t>(shape.kv_heads) * kContextPages);
  const std::vector<int32_t> counts = download(device, rig.choice.counts, shape.kv_heads);
  for (size_t head = 0; head < counts.size(); ++head) {
    const int32_t* list = rig.choice.pages + head * rig.choice.capacity;
    for (const int32_t page : download(device, list, std::clamp(counts[head], 0, rig.choice.capacity)))
      chosen.at(head * kContextPages + page) = 1;
  }
  return chosen;
}

Values attend_sparsely(Device& device) {
  AttentionRig rig(device, {.shape = kUsualShape, .sparsity = Sparsity{.recent_chunks = 1, .density = 0.3F}});
  rig.write_history(0, kHistory);
  step(rig, SpanKind::prompt, kHistory, 60);
  return outputs(rig);
}

Values score_chunks(Device& device) {
  AttentionRig rig(device, {.shape = kUsualShape, .rows = kHistory});
  rig.write_history(0, kHistory);
  Arrays arrays(device);
  float* queries = arrays.zeros(rig.output_size());
  auto* summaries = arrays.zeros<int8_t>(rig.kv.chunks_per_sequence * rig.output_size());
  float* scores = arrays.zeros(kHistoryChunks);
  device.summarize(
      {.kv = rig.kv, .batch = rig.batch(), .queries = rig.queries, .last_queries = queries, .summaries = summaries});
  device.score_chunks(
      {.kv = rig.kv, .chunks = kHistoryChunks, .last_queries = queries, .summaries = summaries, .scores = scores});
  return download(device, scores, kHistoryChunks);
}

Values weigh_tokens(Device& device) {
  constexpr int kRows = 8;
  AttentionRig rig(device, {.shape = kUsualShape});
  rig.write_history(0, kHistory - kRows);
  step(rig, SpanKind::prompt, kHistory - kRows, kRows);
  Arrays arrays(device);
  float* weights = arrays.zeros(kHistory);
  device.weigh_tokens({.kv = rig.kv, .tokens = kHistory, .rows = kRows, .queries = rig.queries, .weights = weights});
  return download(device, weights, kHistory);
}

Values read_rows(Device& device) {
  constexpr size_t kRowSize = size_t{2} * kUsualShape.kv_heads * kUsualShape.head_size;
  AttentionRig rig(device, {.shape = kUsualShape});
  rig.write_history(0, kHistory);
  Arrays arrays(device);
  const std::vector<int32_t> sources = {rig.chunk_id(0, 3) * kChunkTokens + 5, rig.chunk_id(0, 0) * kChunkTokens};
  float* out = arrays.zeros(sources.size() * kRowSize);
  device.read_rows({.kv = rig.kv, .sources = arrays.put(sources), .rows = 2, .out = out});
  return download(device, out, sources.size() * kRowSize);
}

void add_each_kind_of_row(std::vector<Check>& checks, const AttentionShape& shape) {
  const std::string heads = fmt::format("{} heads of {}", name_of(shape.key_type), shape.head_size);
  const auto add = [&](const char* op, SpanKind kind, int rows) {
    checks.push_back({op, heads, [=](Device& device) { return attend(device, shape, kind, rows); }});
  };
  add("prefill attention", SpanKind::prompt, 150);
  add("decode attention", SpanKind::reply, 1);
  add("draft attention", SpanKind::draft, 8);
}

}  // namespace

void add_attention_checks(std::vector<Check>& checks) {
  constexpr double kFewTies = 0.35;  // a choice at random differs by 0.85
  for (const int size : {64, 128, 256, 512}) {
    const AttentionShape shape{.heads = 4, .kv_heads = 2, .head_size = size, .index_bits = std::max(1, 128 / size)};
    add_each_kind_of_row(checks, shape);
    checks.push_back({"recall", fmt::format("heads of {}", size),
                      [=](Device& device) { return choose_pages(device, shape); }, kFewTies});
  }
  for (int type = 0; type < kKvTypes; ++type) {
    AttentionShape shape = kUsualShape;
    shape.key_type = shape.value_type = static_cast<KvType>(type);
    if (shape.key_type != kUsualShape.key_type) add_each_kind_of_row(checks, shape);
  }
  checks.push_back({"draft attention", "accepting a branch", attend_after_draft});
  checks.push_back({"prefill attention", "sparse", attend_sparsely});
  checks.push_back({"stored keys", "scoring chunks", score_chunks});
  checks.push_back({"stored keys", "weighing tokens", weigh_tokens});
  checks.push_back({"stored keys", "reading them back", read_rows});
}

}  // namespace tidepool::doctor
