#include "kv/recall/rank_data.h"

#include <utility>

#include "base/error.h"

namespace tidepool {
namespace {

constexpr uint8_t kTopScoreByte = 0x7f;  // four of them are a float of 3.4e38

}  // namespace

RankData::Arrays::Arrays(Arena& arena, std::span<const AttentionShape> shapes, const KvConfig& config) {
  for (const AttentionShape& shape : shapes) {
    const bool indexed = config.indexed() && shape.window == 0;
    const size_t summarized_values = config.summarized() && shape.window == 0 ? shape.head_size : 0;
    const size_t bytes = indexed ? shape.chunk_index_bytes() : shape.kv_heads * summarized_values;
    const size_t all = bytes * config.chunks();
    const size_t spilled = indexed && arena.bytes() + all > config.max_index_bytes ? all : 0;
    const size_t means =
        config.prefill.mode == Prefill::sparse && shape.window == 0 ? shape.kv_heads * shape.head_size : 0;
    layers.push_back({bytes, arena.take<std::byte>(all - spilled), std::exchange(host_bytes, host_bytes + spilled),
                      arena.take<float>(summarized_values * shape.heads * config.sequences), means,
                      arena.take<uint16_t>(means * config.chunks())});
  }
  if (config.scored()) scores = arena.take<float>(config.table_entries());
}

RankData::RankData(Device& device, std::span<const AttentionShape> layers, const KvConfig& config)
    : device_(device), config_(config), arrays_(device, layers, config) {
  if (arrays_->host_bytes > 0) on_host_ = device.allocate_host(arrays_->host_bytes);
  if (on_host_.location() == Location::pageable)
    fail("the rest of the index needs pinned host memory, and there is none; raise --kvflash-index-memory");
  for (int sequence = 0; config.scored() && sequence < config.sequences; ++sequence) reset_scores(sequence);
}

void RankData::add_memory(std::span<const AttentionShape> layers, const KvConfig& config, MemoryUse& use) {
  Arena arena;
  use.host_bytes += Arrays(arena, layers, config).host_bytes;
  use.index_bytes += arena.bytes();
}

std::byte* RankData::sections_of(const Arrays::Layer& layer) const {
  return layer.sections != nullptr ? layer.sections : on_host_.data() + layer.host_offset;
}

uint8_t* RankData::index(int layer) const {
  const Arrays::Layer& own = arrays_->layers[layer];
  return config_.indexed() && own.section_bytes > 0 ? reinterpret_cast<uint8_t*>(sections_of(own)) : nullptr;
}

void RankData::summarize(int layer, const AppendArgs& append) {
  const Arrays::Layer& own = arrays_->layers[layer];
  int8_t* summaries = own.last_queries != nullptr ? reinterpret_cast<int8_t*>(own.sections) : nullptr;
  if (summaries == nullptr && own.means == nullptr) return;
  device_.summarize({append.kv, append.batch, append.queries, own.last_queries, summaries, own.means});
}

void RankData::score_by_summaries(std::span<const KvLayer> layers, int sequence, int chunks) {
  float* scores = reset_scores(sequence);
  bool accumulate = false;
  for (size_t i = 0; i < layers.size() && chunks > 0; ++i) {
    const Arrays::Layer& own = arrays_->layers[i];
    if (own.section_bytes == 0) continue;
    device_.score_chunks({layers[i], sequence, chunks, own.last_queries, reinterpret_cast<int8_t*>(own.sections),
                          std::exchange(accumulate, true), scores});
  }
}

void RankData::set_scores(int sequence, std::span<const float> scores) {
  device_.copy(reset_scores(sequence), scores.data(), scores.size_bytes());
}

float* RankData::reset_scores(int sequence) {
  const auto chunks = static_cast<size_t>(config_.chunks_per_sequence());
  float* scores = arrays_->scores + sequence * chunks;
  device_.fill(scores, kTopScoreByte, chunks * sizeof(float));
  return scores;
}

std::vector<std::span<std::byte>> RankData::sections(int chunk) const {
  std::vector<std::span<std::byte>> result;
  for (const Arrays::Layer& layer : arrays_->layers) {
    if (layer.section_bytes > 0)
      result.emplace_back(sections_of(layer) + chunk * layer.section_bytes, layer.section_bytes);
    if (layer.means != nullptr)
      result.push_back(std::as_writable_bytes(std::span(layer.means + chunk * layer.mean_values, layer.mean_values)));
  }
  return result;
}

}  // namespace tidepool
