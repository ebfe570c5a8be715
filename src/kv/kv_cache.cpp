#include "kv/kv_cache.h"

#include <algorithm>
#include <utility>

#include "base/assert.h"

namespace tidepool {
namespace {

size_t chunk_bytes(std::span<const AttentionShape> layers) {
  size_t bytes = 0;
  for (const AttentionShape& shape : layers) bytes += shape.chunk_bytes();
  return bytes;
}

size_t index_bytes(const AttentionShape& shape, const KvConfig& config) {
  return config.indexed() && shape.window == 0 ? shape.chunk_index_bytes() * config.chunks() : 0;
}

}  // namespace

KvCache::Scratch::Scratch(Carver& carver, std::span<const AttentionShape> layers, const KvConfig& config) {
  size_t lists = 0;
  int longest = config.pins ? config.context : config.first_partial_position();
  for (const AttentionShape& shape : layers) {
    lists = std::max(lists, static_cast<size_t>(config.generated_rows) * shape.kv_heads);
    longest = std::max(longest, shape.window + kPageTokens);
  }
  // The last rows of a draft are stored beyond their positions.
  if (config.paged() || config.partial())
    choice.capacity = ceil_div(std::min(longest, config.context) + kMaxDraftRows, kPageTokens);
  choice.counts = carver.take<int32_t>(lists);
  choice.pages = carver.take<int32_t>(lists * choice.capacity);
  choice.addresses = carver.take<const std::byte*>(lists * choice.capacity);
  key_magnitudes = carver.take<float>(lists);
}

KvCache::KvCache(Device& device, std::vector<AttentionShape> layers, const KvConfig& config)
    : device_(device),
      layers_(std::move(layers)),
      config_(config),
      store_(device, config, chunk_bytes(layers_)),
      pool_(device, layers_, config),
      chunk_ids_(device, config.chunks()),
      held_(config.sequences),
      scratch_(device, layers_, config),
      recalls_{config.recall} {
  for (const AttentionShape& shape : layers_) indexes_.push_back(device.allocate(index_bytes(shape, config)));
}

void KvCache::add_memory(std::span<const AttentionShape> layers, const KvConfig& config, MemoryUse& use) {
  const size_t chunk = chunk_bytes(layers);
  (config.paged() ? use.scratch_bytes : use.pool_bytes) += chunk * ChunkStore::device_chunks(config);
  if (config.paged()) use.host_bytes += chunk * config.chunks();
  PagePool::add_memory(layers, config, use);
  use.index_bytes += config.chunks() * (sizeof(int32_t) + sizeof(ChunkHome));
  for (const AttentionShape& shape : layers) use.index_bytes += index_bytes(shape, config);
  use.scratch_bytes += Carved<Scratch>::bytes(layers, config);
}

size_t KvCache::table_entry(int sequence, int index) const {
  return static_cast<size_t>(sequence) * config_.chunks_per_sequence() + index;
}

void KvCache::open(std::span<const Span> spans) {
  for (const Span& span : spans) {
    TIDEPOOL_ASSERT(span.start + span.rows <= config_.context && (config_.pins || span.pinned_tokens == 0));
    Held& held = held_[span.sequence];
    // After a roll back, the last chunk may be one that had been full.
    if (held.sealed > span.start / kChunkTokens) {
      const int chunk = chunk_ids_[table_entry(span.sequence, --held.sealed)];
      pool_.forget(chunk);
      store_.move_to_device(chunk);
    }
    while (held.chunks * kChunkTokens < span.start + span.rows) {
      chunk_ids_.set(table_entry(span.sequence, held.chunks++), store_.create());
    }
  }
  chunk_ids_.publish();
  store_.homes().publish();
}

void KvCache::keep(int sequence, int length) {
  Held& held = held_[sequence];
  while (held.chunks > ceil_div(length, kChunkTokens)) {
    const int chunk = chunk_ids_[table_entry(sequence, --held.chunks)];
    if (store_.on_host(chunk)) pool_.forget(chunk);
    store_.release(chunk);
  }
  held.sealed = std::min(held.sealed, held.chunks);
  for (; config_.paged() && held.sealed < length / kChunkTokens; ++held.sealed, ++chunks_out_) {
    store_.move_to_host(chunk_ids_[table_entry(sequence, held.sealed)]);
  }
}

KvLayer KvCache::layer(int index) {
  return {.shape = layers_[index],
          .tables = {chunk_ids_.on_device(), store_.homes().on_device()},
          .host_tables = {chunk_ids_.host(), store_.homes().host()},
          .chunks_per_sequence = config_.chunks_per_sequence(),
          .offset = chunk_bytes(std::span(layers_).first(index)),
          .index = indexes_[index].data<uint8_t>(),
          .pageable = store_.any_pageable()};
}

void KvCache::attend(int index, AppendArgs append, float* out) {
  const Batch& batch = append.batch;
  const KvLayer& kv = append.kv = layer(index);
  const PageChoice& choice = scratch_->choice;
  append.key_magnitudes = scratch_->key_magnitudes;
  device_.append(append);
  if (batch.generated_rows > 0 && choice.capacity > 0) {
    device_.choose_pages({kv, batch, recalls_[recall_], append.queries, append.key_magnitudes, choice});
    device_.fetch_pages({kv, batch, pool_.layer(index), choice});
  }
  device_.attend({kv, batch, append.queries, append.projections, choice, out});
}

void KvCache::set_recall(const Recall& recall) {
  KvConfig changed = config_;
  changed.recall = recall;
  TIDEPOOL_ASSERT(changed.first_partial_position() <= config_.first_partial_position() &&
                  (config_.indexed() || !changed.indexed()));
  recall_ = static_cast<int>(std::find(recalls_.begin(), recalls_.end(), recall) - recalls_.begin());
  if (recall_ == std::ssize(recalls_)) recalls_.push_back(recall);
}

std::optional<int> KvCache::replay_variant() const {
  return store_.any_pageable() ? std::nullopt : std::optional(recall_);
}

PagingStats KvCache::read_stats() {
  const PoolCounters counters = pool_.read_counters();
  return {counters.chosen, counters.missed, chunks_out_ * pool_.layer(0).slot_of_stride};
}

}  // namespace tidepool
