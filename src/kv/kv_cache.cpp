#include "kv/kv_cache.h"

#include <algorithm>
#include <utility>

#include "base/assert.h"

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
}

KvCache::KvCache(Device& device, std::vector<AttentionShape> layers, const KvConfig& config)
    : device_(device),
      layers_(std::move(layers)),
      config_(config),
      store_(device, config, chunk_bytes(layers_)),
      pool_(device, layers_, config),
      chunk_ids_(device, config.table_entries()),
      ranker_(Ranker::create(layers_, config)),
      scratch_(device, layers_, config),
      recalls_{config.recall} {
  ranker_->allocate(device);
  if (config.prefill.approximate()) sparse_prefill_.emplace(device, layers_, config);
}

void KvCache::add_memory(std::span<const AttentionShape> layers, const KvConfig& config, MemoryUse& use) {
  const size_t chunk = chunk_bytes(layers);
  (config.paged() ? use.scratch_bytes : use.pool_bytes) += chunk * ChunkStore::device_chunks(config);
  if (config.paged()) use.host_bytes += chunk * config.chunks();
  PagePool::add_memory(layers, config, use);
  use.index_bytes += config.table_entries() * sizeof(int32_t) + config.chunks() * sizeof(ChunkBacking);
  Ranker::create(layers, config)->plan(use);
  if (config.prefill.approximate()) SparsePrefill::add_memory(layers, config, use);
  use.scratch_bytes += DeviceArrays<Scratch>::bytes(layers, config);
}

void KvCache::create(int chunk, Holder holder) {
  if (holder == Holder::sequence) {
    store_.place_on_device(chunk);
  } else {
    store_.place_at_rest(chunk);
  }
}

void KvCache::destroy(int chunk) {
  if (store_.on_host(chunk)) pool_.forget(chunk);
  store_.vacate(chunk);
}

void KvCache::copy(int from, int to) {
  const std::vector<std::span<std::byte>> sources = parts(from);
  const std::vector<std::span<std::byte>> places = parts(to);
  for (size_t i = 0; i < sources.size(); ++i) device_.copy(places[i].data(), sources[i].data(), sources[i].size());
}

void KvCache::seal(int chunk) {
  if (!config_.paged() || store_.on_host(chunk)) return;
  store_.move_to_host(chunk);
  ++chunks_out_;
}

void KvCache::reopen(int chunk) {
  if (!store_.on_host(chunk)) return;
  pool_.forget(chunk);
  store_.move_to_device(chunk);
}

std::vector<std::span<std::byte>> KvCache::parts(int chunk) {
  std::vector<std::span<std::byte>> result = {{store_.backings()[chunk].data, store_.chunk_bytes()}};
  for (int index = 0; index < std::ssize(layers_); ++index) {
    result.push_back(ranker_->section(index, chunk));
    if (sparse_prefill_) result.push_back(sparse_prefill_->section(index, chunk));
  }
  std::erase_if(result, [](std::span<std::byte> part) { return part.empty(); });
  return result;
}

void KvCache::publish() {
  chunk_ids_.publish();
  store_.backings().publish();
}

KvLayer KvCache::layer(int index) {
  return {.shape = layers_[index],
          .tables = {chunk_ids_.on_device(), store_.backings().on_device()},
          .host_tables = {chunk_ids_.host(), store_.backings().host()},
          .chunks_per_sequence = config_.chunks_per_sequence(),
          .offset = chunk_bytes(std::span(layers_).first(index)),
          .index = ranker_->index(index),
          .pageable = step_is_pageable_};
}

std::optional<int> KvCache::begin_step(std::span<const Span> spans) {
  step_is_pageable_ =
      store_.any_pageable() && std::ranges::any_of(spans, [&](const Span& span) { return has_pageable_chunk(span); });
  return step_is_pageable_ ? std::nullopt : std::optional(recall_);
}

bool KvCache::has_pageable_chunk(const Span& span) {
  const std::span held(&chunk_ids_[config_.table_entry(span.sequence, 0)], ceil_div(span.start, kChunkTokens));
  return std::ranges::any_of(held, [&](int chunk) { return store_.backings()[chunk].location == Location::pageable; });
}

void KvCache::store_rows(int index, AppendArgs& append) {
  append.key_magnitudes = scratch_->key_magnitudes;
  device_.append(append);
  ranker_->note_rows(index, append);
  if (sparse_prefill_) sparse_prefill_->note_rows(index, append);
}

void KvCache::attend(int model_layer, int index, const AppendArgs& stored, float* out) {
  const Batch& batch = stored.batch;
  const PageChoice choice = batch.generated_rows > 0 ? scratch_->choice : PageChoice();
  if (choice.capacity > 0) {
    device_.choose_pages({.kv = stored.kv,
                          .batch = batch,
                          .recall = recalls_[recall_],
                          .queries = stored.queries,
                          .key_magnitudes = scratch_->key_magnitudes,
                          .choice = choice,
                          .chunk_scores = ranker_->chunk_scores(),
                          .layer = model_layer});
    device_.fetch_pages({.kv = stored.kv, .batch = batch, .pool = pool_.layer(index), .choice = choice});
  }
  const uint8_t* kept = sparse_prefill_ ? sparse_prefill_->choose(index, stored) : nullptr;
  device_.attend({.kv = stored.kv,
                  .batch = batch,
                  .queries = stored.queries,
                  .projections = stored.projections,
                  .choice = choice,
                  .out = out,
                  .kept = kept});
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
    device_.accept_rows({.kv = layer(index), .path = path});
}

void KvCache::rescore(const Ranker::Rescoring& request) {
  chunk_ids_.publish();
  std::vector<KvLayer> all;
  for (int index = 0; index < std::ssize(layers_); ++index) all.push_back(layer(index));
  ranker_->rescore(all, request);
}

void KvCache::set_recall(const Recall& recall) {
  KvConfig changed = config_;
  changed.recall = recall;
  TIDEPOOL_ASSERT(changed.first_partial_position() <= config_.first_partial_position() &&
                  (config_.ranking != Ranking::none || !changed.partial() || recall.ranked_pages == 0));
  recall_ = static_cast<int>(std::find(recalls_.begin(), recalls_.end(), recall) - recalls_.begin());
  if (recall_ == std::ssize(recalls_)) recalls_.push_back(recall);
}

PagingStats KvCache::read_stats() {
  const PoolCounters counters = pool_.read_counters();
  const BlockCounters blocks = sparse_prefill_ ? sparse_prefill_->read_counters() : BlockCounters{};
  return {.pages_chosen = counters.chosen,
          .pages_in = counters.missed,
          .pages_out = chunks_out_ * pool_.layer(0).slot_of_stride,
          .blocks_visible = blocks.visible,
          .blocks_kept = blocks.kept};
}

std::vector<float> KvCache::read_residency(std::span<const int32_t> chunks) {
  std::vector<float> shares(chunks.size(), 1);
  if (chunks.empty() || !config_.paged()) return shares;
  const std::vector<float> pooled = pool_.read_residency(layers_, std::ranges::max(chunks) + 1);
  for (size_t i = 0; i < chunks.size(); ++i) {
    if (store_.on_host(chunks[i])) shares[i] = pooled[chunks[i]];
  }
  return shares;
}

}  // namespace tidepool
