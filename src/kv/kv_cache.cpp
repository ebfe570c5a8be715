#include "kv/kv_cache.h"

#include <algorithm>
#include <utility>

#include "base/assert.h"
#include "device/transfer.h"

namespace tidepool {

KvCache::Scratch::Scratch(Arena& arena, std::span<const AttentionShape> layers, const KvConfig& config) {
  size_t lists = 0;
  int longest = config.pins ? config.context : config.first_partial_position();
  for (const AttentionShape& shape : layers) {
    lists = std::max(lists, static_cast<size_t>(config.generated_rows) * shape.kv_heads);
    longest = std::max(longest, shape.window + kPageTokens);
  }
  // The last rows of a draft are stored beyond their positions.
  if (config.paged() || config.partial())
    choice.capacity = ceil_div(std::min(longest, config.context) + kMaxDraftRows, kPageTokens);
  choice.counts = arena.take<int32_t>(lists);
  choice.pages = arena.take<int32_t>(lists * choice.capacity);
  choice.addresses = arena.take<const std::byte*>(lists * choice.capacity);
  choice.log_weights = arena.take<float>(lists * choice.capacity);
  choice.slots = arena.take<std::byte*>(lists * choice.capacity);
  key_magnitudes = arena.take<float>(lists);

  const size_t blocks = config.prefill.approximate() ? config.step_rows / kQueryBlockRows + config.sequences : 0;
  kept = arena.take<uint8_t>(blocks * (lists / config.generated_rows) * config.chunks_per_sequence());
  block_counters = arena.take<BlockCounters>(blocks > 0 ? 1 : 0);
}

KvCache::KvCache(Device& device, std::vector<AttentionShape> layers, const KvConfig& config)
    : device_(device),
      layers_(std::move(layers)),
      config_(config),
      store_(device, config, chunk_bytes(layers_)),
      pool_(device, layers_, config),
      chunk_ids_(device, config.table_entries()),
      held_(config.sequences),
      ranks_(device, layers_, config),
      scratch_(device, layers_, config),
      recalls_{config.recall} {
  if (config.prefill.approximate()) device.fill(scratch_->block_counters, 0, sizeof(BlockCounters));
}

void KvCache::add_memory(std::span<const AttentionShape> layers, const KvConfig& config, MemoryUse& use) {
  const size_t chunk = chunk_bytes(layers);
  (config.paged() ? use.scratch_bytes : use.pool_bytes) += chunk * ChunkStore::device_chunks(config);
  if (config.paged()) use.host_bytes += chunk * config.chunks();
  PagePool::add_memory(layers, config, use);
  use.index_bytes += config.table_entries() * sizeof(int32_t) + config.chunks() * sizeof(ChunkBacking);
  RankData::add_memory(layers, config, use);
  use.scratch_bytes += DeviceArrays<Scratch>::bytes(layers, config);
}

void KvCache::open(std::span<const Span> spans) {
  for (const Span& span : spans) {
    TIDEPOOL_ASSERT(span.start + span.rows <= config_.context);
    Held& held = held_[span.sequence];
    if (const int first = span.start / kChunkTokens; first < held.chunks) make_writable(span.sequence, first);
    while (held.chunks * kChunkTokens < span.start + span.rows) {
      chunk_ids_.set(config_.table_entry(span.sequence, held.chunks++), store_.create());
    }
  }
  chunk_ids_.publish();
  store_.backings().publish();
}

// After a roll back or an attach, the chunk may be on the host, or shared.
void KvCache::make_writable(int sequence, int index) {
  const int chunk = chunk_ids_[config_.table_entry(sequence, index)];
  held_[sequence].sealed = std::min(held_[sequence].sealed, index);
  if (store_.shared(chunk)) {
    const int copy = store_.create();
    const std::vector<std::span<std::byte>> from = parts(chunk);
    const std::vector<std::span<std::byte>> to = parts(copy);
    for (size_t i = 0; i < from.size(); ++i) device_.copy(to[i].data(), from[i].data(), from[i].size());
    chunk_ids_.set(config_.table_entry(sequence, index), copy);
    release(chunk, Holder::sequence);
  } else if (store_.on_host(chunk)) {
    pool_.forget(chunk);
    store_.move_to_device(chunk);
  }
}

int KvCache::chunks_needed(int sequence, int start, int end) const {
  const std::span<const int32_t> held = chunks(sequence);
  const int first = start / kChunkTokens;
  const int copies = first < std::ssize(held) && store_.shared(held[first]) ? 1 : 0;
  return copies + std::max(0, ceil_div(end, kChunkTokens) - static_cast<int>(held.size()));
}

void KvCache::keep(int sequence, int length) {
  Held& held = held_[sequence];
  while (held.chunks > ceil_div(length, kChunkTokens))
    release(chunk_ids_[config_.table_entry(sequence, --held.chunks)], Holder::sequence);
  held.sealed = std::min(held.sealed, held.chunks);
  for (; config_.paged() && held.sealed < length / kChunkTokens; ++held.sealed, ++chunks_out_) {
    const int chunk = chunk_ids_[config_.table_entry(sequence, held.sealed)];
    if (!store_.on_host(chunk)) store_.move_to_host(chunk);
  }
}

void KvCache::attach(int sequence, std::span<const int32_t> chunks) {
  Held& held = held_[sequence];
  TIDEPOOL_ASSERT(held.chunks == 0);
  for (const int32_t chunk : chunks) {
    store_.hold(chunk, Holder::sequence);
    chunk_ids_.set(config_.table_entry(sequence, held.chunks++), chunk);
  }
  held.sealed = config_.paged() ? held.chunks : 0;
}

std::span<const int32_t> KvCache::chunks(int sequence) const {
  return {chunk_ids_.host() + config_.table_entry(sequence, 0), static_cast<size_t>(held_[sequence].chunks)};
}

// Device backings are only for the chunks being written.
void KvCache::retain(int chunk) {
  store_.hold(chunk, Holder::cache);
  if (config_.paged() && !store_.on_host(chunk)) store_.move_to_host(chunk);
}

void KvCache::release(int chunk, Holder holder) {
  if (store_.release(chunk, holder) && store_.on_host(chunk)) pool_.forget(chunk);
}

std::vector<std::span<std::byte>> KvCache::parts(int chunk) {
  std::vector<std::span<std::byte>> result = ranks_.sections(chunk);
  result.emplace(result.begin(), store_.backings()[chunk].data, store_.chunk_bytes());
  return result;
}

KvLayer KvCache::layer(int index) {
  return {.shape = layers_[index],
          .tables = {chunk_ids_.on_device(), store_.backings().on_device()},
          .host_tables = {chunk_ids_.host(), store_.backings().host()},
          .chunks_per_sequence = config_.chunks_per_sequence(),
          .offset = chunk_bytes(std::span(layers_).first(index)),
          .index = ranks_.index(index),
          .pageable = store_.any_pageable()};
}

void KvCache::store_rows(int index, AppendArgs& append) {
  append.key_magnitudes = scratch_->key_magnitudes;
  device_.append(append);
  ranks_.summarize(index, append);
}

void KvCache::attend(int model_layer, int index, const AppendArgs& stored, float* out) {
  const Batch& batch = stored.batch;
  const PageChoice choice = batch.generated_rows > 0 ? scratch_->choice : PageChoice();
  if (choice.capacity > 0) {
    device_.choose_pages({stored.kv, batch, recalls_[recall_], stored.queries, scratch_->key_magnitudes, choice,
                          ranks_.chunk_scores(), model_layer});
    device_.fetch_pages({stored.kv, batch, pool_.layer(index), choice});
  }
  const bool sparse =
      scratch_->kept != nullptr && stored.kv.shape.window == 0 && std::ranges::any_of(batch.prompts, &Span::sparse);
  if (sparse) {
    device_.choose_blocks({stored.kv, batch, config_.prefill.sparsity, stored.queries, ranks_.means(index),
                           scratch_->kept, scratch_->block_counters});
  }
  device_.attend(
      {stored.kv, batch, stored.queries, stored.projections, choice, out, sparse ? scratch_->kept : nullptr});
}

bool KvCache::streams_drafts(std::span<const Row> rows, std::span<const Span> spans) const {
  const auto overflows = [&](const Span& span) {
    return span.kind == SpanKind::draft && span.start > config_.pool_tokens;
  };
  return config_.paged() && recalls_[recall_].dense >= config_.context && std::ranges::any_of(spans, overflows) &&
         std::ranges::all_of(rows, [](const Row& row) { return row.hidden == 0; });
}

void KvCache::accept(const AcceptedPath& path) {
  for (int index = 0; index < std::ssize(layers_) && !path.in_place(); ++index)
    device_.accept_rows({layer(index), path});
}

void KvCache::rescore(int sequence, int length) {
  if (!config_.scored()) return;
  chunk_ids_.publish();
  std::vector<KvLayer> all;
  for (int index = 0; index < std::ssize(layers_); ++index) all.push_back(layer(index));
  ranks_.score_by_summaries(all, sequence, length / kChunkTokens);
}

void KvCache::set_recall(const Recall& recall) {
  KvConfig changed = config_;
  changed.recall = recall;
  TIDEPOOL_ASSERT(changed.first_partial_position() <= config_.first_partial_position() &&
                  (config_.ranked() || config_.indexed() || !changed.ranked()));
  recall_ = static_cast<int>(std::find(recalls_.begin(), recalls_.end(), recall) - recalls_.begin());
  if (recall_ == std::ssize(recalls_)) recalls_.push_back(recall);
}

std::optional<int> KvCache::replay_variant() const {
  return store_.any_pageable() ? std::nullopt : std::optional(recall_);
}

PagingStats KvCache::read_stats() {
  const PoolCounters counters = pool_.read_counters();
  const BlockCounters blocks =
      config_.prefill.approximate() ? download(device_, scratch_->block_counters, 1).front() : BlockCounters{};
  return {counters.chosen, counters.missed, chunks_out_ * pool_.layer(0).slot_of_stride, blocks.visible, blocks.kept};
}

std::vector<float> KvCache::read_residency(int sequence) {
  const std::span<const int32_t> held = chunks(sequence);
  std::vector<float> shares(held.size(), 1);
  if (held.empty() || !config_.paged()) return shares;
  const std::vector<float> pooled = pool_.read_residency(layers_, std::ranges::max(held) + 1);
  for (size_t i = 0; i < held.size(); ++i) {
    if (store_.on_host(held[i])) shares[i] = pooled[held[i]];
  }
  return shares;
}

}  // namespace tidepool
