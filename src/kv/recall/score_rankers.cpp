#include "kv/recall/score_rankers.h"

#include <utility>

namespace tidepool {
namespace {

constexpr uint8_t kTopScoreByte = 0x7f;  // four of them are a float of 3.4e38

size_t ranked_head_size(const AttentionShape& shape) { return shape.window == 0 ? shape.head_size : 0; }

}  // namespace

void GivenScores::plan(MemoryUse& use) const { use.index_bytes += config_.table_entries() * sizeof(float); }

void GivenScores::allocate(Device& device) {
  device_ = &device;
  scores_ = device.allocate(config_.table_entries() * sizeof(float));
  device.fill(scores_.data(), kTopScoreByte, scores_.bytes());
}

void GivenScores::rescore(std::span<const KvLayer> /*layers*/, const Rescoring& request) {
  device_->copy(reset_scores(request.sequence), request.scores.data(), request.scores.size_bytes());
}

float* GivenScores::reset_scores(int sequence) {
  float* scores = scores_.data<float>() + config_.table_entry(sequence, 0);
  device_->fill(scores, kTopScoreByte, config_.chunks_per_sequence() * sizeof(float));
  return scores;
}

SummaryRanker::Arrays::Arrays(Arena& arena, std::span<const AttentionShape> shapes, const KvConfig& config) {
  for (const AttentionShape& shape : shapes) {
    const size_t head = ranked_head_size(shape);
    layers.push_back({.summaries = arena.take<int8_t>(head * shape.kv_heads * config.index_slots()),
                      .last_queries = arena.take<float>(head * shape.heads * config.sequences)});
  }
}

void SummaryRanker::plan(MemoryUse& use) const {
  GivenScores::plan(use);
  use.index_bytes += DeviceArrays<Arrays>::bytes(shapes_, config_);
}

void SummaryRanker::allocate(Device& device) {
  GivenScores::allocate(device);
  arrays_.emplace(device, shapes_, config_);
}

IndexSections::Array SummaryRanker::sections(int layer) const {
  return {.data = arrays_ ? reinterpret_cast<std::byte*>((*arrays_)->layers[layer].summaries) : nullptr,
          .section_bytes = shapes_[layer].kv_heads * ranked_head_size(shapes_[layer])};
}

void SummaryRanker::note_rows(int layer, const AppendArgs& append) {
  const auto& [summaries, last_queries] = (*arrays_)->layers[layer];
  if (summaries == nullptr) return;
  device_->summarize({.kv = append.kv,
                      .batch = append.batch,
                      .queries = append.queries,
                      .last_queries = last_queries,
                      .summaries = summaries});
}

void SummaryRanker::rescore(std::span<const KvLayer> layers, const Rescoring& request) {
  float* scores = reset_scores(request.sequence);
  bool accumulate = false;
  for (size_t i = 0; i < layers.size() && request.chunks > 0; ++i) {
    const auto& [summaries, last_queries] = (*arrays_)->layers[i];
    if (summaries == nullptr) continue;
    device_->score_chunks({.kv = layers[i],
                           .sequence = request.sequence,
                           .chunks = request.chunks,
                           .last_queries = last_queries,
                           .summaries = summaries,
                           .accumulate = std::exchange(accumulate, true),
                           .scores = scores});
  }
}

}  // namespace tidepool
