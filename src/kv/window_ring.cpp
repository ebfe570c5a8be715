#include "kv/window_ring.h"

#include <algorithm>
#include <bit>

#include "base/assert.h"

namespace tidepool {
namespace {

int chunks_in_ring(std::span<const AttentionShape> layers, const KvConfig& config) {
  const int window = std::ranges::max(layers, {}, &AttentionShape::window).window;
  return std::min(ceil_div(window, kChunkTokens) + 1, config.chunks_per_sequence());
}

int spare_chunks(const KvConfig& config) { return config.step_rows / kChunkTokens + config.sequences; }

int all_chunks(std::span<const AttentionShape> layers, const KvConfig& config) {
  return config.sequences * chunks_in_ring(layers, config) + spare_chunks(config);
}

}  // namespace

WindowRing::WindowRing(Device& device, std::span<const AttentionShape> layers, const KvConfig& config, std::byte* rings)
    : device_(device),
      layers_(layers.begin(), layers.end()),
      config_(config),
      ring_chunks_(chunks_in_ring(layers, config)),
      spare_(device.allocate(spare_chunks(config) * chunk_bytes(layers))),
      chunk_ids_(device, config.table_entries()),
      backings_(device, all_chunks(layers, config)) {
  // A kernel may load tokens just before the window, whose place holds others by then. Those must be finite.
  device.fill(spare_.data(), 0, spare_.bytes());
  const int in_rings = config.sequences * ring_chunks_;
  const size_t bytes = chunk_bytes(layers);
  for (int id = 0; id < all_chunks(layers, config); ++id)
    backings_.set(id, {id < in_rings ? rings + id * bytes : spare_.data() + (id - in_rings) * bytes, Location::device});
  backings_.publish();
  for (int sequence = 0; sequence < config.sequences; ++sequence) {
    for (int index = 0; index < config.chunks_per_sequence(); ++index)
      chunk_ids_.set(table_entry({sequence, index}), place_in_ring({sequence, index}));
  }
}

size_t WindowRing::ring_bytes(std::span<const AttentionShape> layers, const KvConfig& config) {
  return chunks_in_ring(layers, config) * chunk_bytes(layers);
}

void WindowRing::add_memory(std::span<const AttentionShape> layers, const KvConfig& config, MemoryUse& use) {
  use.scratch_bytes += spare_chunks(config) * chunk_bytes(layers);
  use.index_bytes += config.table_entries() * sizeof(int32_t) + all_chunks(layers, config) * sizeof(ChunkBacking);
}

size_t WindowRing::table_entry(const Begun& chunk) const { return config_.table_entry(chunk.sequence, chunk.index); }

void WindowRing::open(std::span<const Span> spans) {
  for (const Begun& chunk : begun_) chunk_ids_.set(table_entry(chunk), place_in_ring(chunk));
  begun_.clear();
  for (const Span& span : spans) {
    for (int index = ceil_div(span.start, kChunkTokens); index * kChunkTokens < span.start + span.rows; ++index) {
      const int id = config_.sequences * ring_chunks_ + static_cast<int>(begun_.size());
      chunk_ids_.set(table_entry(begun_.emplace_back(Begun{span.sequence, index})), id);
    }
  }
  TIDEPOOL_ASSERT(std::ssize(begun_) <= spare_chunks(config_));
  chunk_ids_.publish();
}

void WindowRing::close(int sequence, int length) {
  const int end = ceil_div(length, kChunkTokens);
  for (const Begun& chunk : begun_) {
    if (chunk.sequence == sequence && chunk.index < end && chunk.index >= end - ring_chunks_)
      device_.copy(backings_[place_in_ring(chunk)].data, backings_[chunk_ids_[table_entry(chunk)]].data,
                   chunk_bytes(layers_));
  }
}

void WindowRing::accept(const AcceptedPath& path) {
  for (int index = 0; index < std::ssize(layers_) && !path.in_place(); ++index)
    device_.accept_rows({layer(index), path});
  close(path.span.sequence, path.span.start + std::popcount(path.rows));
}

KvLayer WindowRing::layer(int index) const {
  return {.shape = layers_[index],
          .tables = {chunk_ids_.on_device(), backings_.on_device()},
          .host_tables = {chunk_ids_.host(), backings_.host()},
          .chunks_per_sequence = config_.chunks_per_sequence(),
          .offset = chunk_bytes(std::span(layers_).first(index))};
}

}  // namespace tidepool
