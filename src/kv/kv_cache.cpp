#include "kv/kv_cache.h"

#include <algorithm>
#include <utility>

#include "base/assert.h"
#include "device/transfer.h"

namespace tidepool {
namespace {

size_t all_index_bytes(std::span<const AttentionShape> layers, const KvConfig& config) {
  const std::unique_ptr<Ranker> ranker = Ranker::create(layers, config);
  size_t bytes = 0;
  for (int index = 0; index < std::ssize(layers); ++index)
    bytes += ranker->sections(index).section_bytes + SparsePrefill::section_bytes(layers[index], config);
  return bytes;
}

}  // namespace

KvCache::Scratch::Scratch(Arena& arena, std::span<const AttentionShape> layers, const KvConfig& config) {
  size_t lists = 0;
  size_t heads = 0;
  int longest =
      config.pins ? config.context : std::max(config.first_partial_position(), config.budget_at(config.context));
  for (const AttentionShape& shape : layers) {
    lists = std::max(lists, static_cast<size_t>(config.generated_rows) * shape.kv_heads);
    heads = std::max(heads, static_cast<size_t>(config.generated_rows) * shape.heads);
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
  if (choice.capacity > 0 && config.ranking == Ranking::index) choice.unread = arena.take<float>(heads);
  unread_totals = arena.take<UnreadTotals>(config.sequences);
}

KvCache::KvCache(Device& device, std::vector<AttentionShape> layers, const KvConfig& config)
    : device_(device),
      layers_(std::move(layers)),
      config_(config),
      index_bytes_(all_index_bytes(layers_, config)),
      store_(device, config, chunk_bytes(layers_), config.pages_index() ? index_bytes_ : 0),
      pool_(device, layers_, config),
      slots_(device, config.table_entries()),
      backings_(device, config.index_slots()),
      ranker_(Ranker::create(layers_, config)),
      index_(device, config.index_slots()),
      sealed_(config.chunks()),
      scratch_(device, layers_, config),
      recalls_{config.recall} {
  ranker_->allocate(device);
  device.fill(scratch_->unread_totals, 0, config.sequences * sizeof(UnreadTotals));
  if (config.prefill.approximate()) sparse_prefill_.emplace(device, layers_, config);
  for (int index = 0; index < std::ssize(layers_); ++index) {
    const KvLayer own = layer(index);
    if (index_.add(ranker_->sections(index))) section_keys_.emplace_back();
    if (own.index != nullptr) section_keys_.back() = {.shape = own.shape, .offset = own.offset};
    if (sparse_prefill_ && index_.add(sparse_prefill_->sections(index))) section_keys_.emplace_back();
  }
}

void KvCache::add_memory(std::span<const AttentionShape> layers, const KvConfig& config, MemoryUse& use) {
  const size_t chunk = chunk_bytes(layers);
  (config.paged() ? use.scratch_bytes : use.pool_bytes) += chunk * ChunkStore::device_chunks(config);
  if (config.paged()) use.host_bytes += chunk * config.chunks();
  if (config.pages_index()) use.host_bytes += all_index_bytes(layers, config) * config.chunks();
  PagePool::add_memory(layers, config, use);
  use.index_bytes += config.table_entries() * sizeof(int32_t) + config.index_slots() * sizeof(ChunkBacking);
  Ranker::create(layers, config)->plan(use);
  if (config.prefill.approximate()) SparsePrefill::add_memory(layers, config, use);
  use.scratch_bytes += DeviceArrays<Scratch>::bytes(layers, config);
}

void KvCache::create(Chunk chunk, Holder holder) {
  sealed_[chunk.id] = holder == Holder::cache;
  if (holder == Holder::sequence) {
    store_.place_on_device(chunk.id);
  } else {
    store_.place_at_rest(chunk.id);
  }
  if (chunk.slot) reset_slot(chunk);
}

void KvCache::copy(Chunk from, Chunk to) {
  const std::vector<ChunkBytes::Part> sources = parts(from);
  const std::vector<ChunkBytes::Part> places = parts(to);
  for (size_t i = 0; i < sources.size(); ++i) {
    if (!sources[i].codes_of) device_.copy(places[i].bytes.data(), sources[i].bytes.data(), sources[i].bytes.size());
  }
}

void KvCache::seal(Chunk chunk) {
  if (sealed_[chunk.id]) return;
  sealed_[chunk.id] = true;
  ranker_->note_chunk(store_.backing(chunk.id).data, chunk.slot.value());
  if (!config_.paged()) return;
  store_.move_to_host(chunk.id);
  if (config_.pages_index()) index_.save(chunk.slot.value(), store_.index_of(chunk.id));
  backings_.set(chunk.slot.value(), store_.backing(chunk.id));
  ++chunks_out_;
}

void KvCache::reopen(Chunk chunk) {
  sealed_[chunk.id] = false;
  if (!store_.on_host(chunk.id)) return;
  store_.move_to_device(chunk.id);
  reset_slot(chunk);
}

void KvCache::load_index(Chunk chunk) {
  index_.load(chunk.slot.value(), store_.index_of(chunk.id));
  reset_slot(chunk);
}

// The pool may still have pages of what was in the slot before.
void KvCache::reset_slot(Chunk chunk) {
  backings_.set(chunk.slot.value(), store_.backing(chunk.id));
  if (config_.paged()) pool_.forget(chunk.slot.value());
}

void KvCache::map(int sequence, int index, Chunk chunk) {
  slots_.set(config_.table_entry(sequence, index), chunk.slot.value());
}

std::vector<ChunkBytes::Part> KvCache::parts(Chunk chunk) {
  const std::vector<std::span<std::byte>> sections = config_.pages_index() && store_.on_host(chunk.id)
                                                         ? index_.on_host(store_.index_of(chunk.id))
                                                         : index_.in_slot(chunk.slot.value());
  std::vector<ChunkBytes::Part> result = {
      {.device = &device_, .bytes = {store_.backing(chunk.id).data, store_.chunk_bytes()}, .is_pages = true}};
  for (size_t i = 0; i < sections.size(); ++i)
    result.push_back({.device = &device_, .bytes = sections[i], .codes_of = section_keys_[i]});
  return result;
}

void KvCache::publish() {
  slots_.publish();
  backings_.publish();
}

KvLayer KvCache::layer(int index) {
  return {.shape = layers_[index],
          .tables = {slots_.on_device(), backings_.on_device()},
          .host_tables = {slots_.host(), backings_.host()},
          .chunks_per_sequence = config_.chunks_per_sequence(),
          .offset = chunk_bytes(std::span(layers_).first(index)),
          .index = ranker_->index(index),
          .pageable = step_is_pageable_};
}

std::optional<int> KvCache::begin_step(std::span<const Span> spans) {
  step_is_pageable_ =
      store_.any_pageable() && std::ranges::any_of(spans, [&](const Span& span) { return has_pageable_chunk(span); });
  step_may_refill_ = std::ranges::any_of(spans, [&](const Span& span) { return may_refill_pool(span); });
  return step_is_pageable_ ? std::nullopt : std::optional(2 * recall_ + (step_may_refill_ ? 1 : 0));
}

// A long, dense row misses none of its pages, or most. Those cross the bus sooner in a kernel that only copies.
bool KvCache::may_refill_pool(const Span& span) const {
  constexpr int kLeastTokens = 16384;  // with fewer, one more launch in every step costs more than it saves
  return span.kind == SpanKind::reply && span.start >= kLeastTokens &&
         span.start < std::min(recalls_[recall_].dense, config_.pool_tokens);
}

bool KvCache::has_pageable_chunk(const Span& span) {
  const std::span held(&slots_[config_.table_entry(span.sequence, 0)], ceil_div(span.start, kChunkTokens));
  return std::ranges::any_of(held, [&](int slot) { return backings_[slot].location == Location::pageable; });
}

void KvCache::store_rows(int index, const AppendArgs& append) {
  device_.append(append);
  ranker_->note_rows(index, append);
  if (sparse_prefill_) sparse_prefill_->note_rows(index, append);
}

void KvCache::attend(int model_layer, int index, const AppendArgs& stored, float* out) {
  const Batch& batch = stored.batch;
  PageChoice choice = batch.generated_rows > 0 ? scratch_->choice : PageChoice();
  if (step_may_refill_) choice.slots = nullptr;
  if (choice.capacity > 0) {
    device_.choose_pages({.kv = stored.kv,
                          .batch = batch,
                          .recall = recalls_[recall_],
                          .queries = stored.queries,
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
                  .kept = kept,
                  .unread_totals = scratch_->unread_totals});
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
  slots_.publish();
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

UnreadTotals KvCache::take_unread(int sequence) {
  if (scratch_->choice.unread == nullptr) return {};
  const UnreadTotals totals = download(device_, scratch_->unread_totals + sequence, 1).front();
  device_.fill(scratch_->unread_totals + sequence, 0, sizeof totals);
  return totals;
}

std::vector<float> KvCache::read_residency(std::span<const Chunk> chunks) {
  std::vector<float> shares(chunks.size(), 1);
  if (chunks.empty() || !config_.paged()) return shares;
  const std::vector<float> pooled =
      pool_.read_residency(layers_, std::ranges::max(chunks, {}, &Chunk::slot).slot.value_or(0) + 1);
  for (size_t i = 0; i < chunks.size(); ++i) {
    const auto& [id, slot] = chunks[i];
    if (store_.on_host(id)) shares[i] = slot ? pooled[*slot] : 0;
  }
  return shares;
}

}  // namespace tidepool
