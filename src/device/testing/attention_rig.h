#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "base/arithmetic.h"
#include "device/batch_builder.h"
#include "device/testing/random_tensor.h"
#include "device/transfer.h"

namespace tidepool::testing {

struct RigOptions {
  AttentionShape shape;
  int sequences = 1;
  int context = 1024;
  int rows = 256;
  bool gated = false;
  bool norms = false;
  Rope rope{.dimensions = 32};  // the rig supplies the turns
  Recall recall{};
  int capacity = 0;  // of a list of pages
  int slots = 0;
  bool shuffled = true;              // chunk ids, which otherwise ascend
  std::optional<Sparsity> sparsity;  // of the spans that are sparse

  OpLimits limits() const {
    return {.rows = rows,
            .generated_rows = std::min(rows, 2 * kMaxDraftRows),
            .context = context,
            .paged = true,
            .sparse = sparsity.has_value(),
            .attention = {shape}};
  }
};

// One attention layer with its chunks, index and pool, standing in for the engine. Unwritten bytes are NaNs.
class AttentionRig {
 public:
  static constexpr float kEpsilon = 1e-6F;
  static constexpr size_t kLayerOffset = 256;

  AttentionRig(Device& device, const RigOptions& rig_options) : options(rig_options), device_(device) {
    const AttentionShape& shape = options.shape;
    const OpLimits limits = options.limits();
    device.reserve(limits);
    Noise noise(1);

    ids_.resize(static_cast<size_t>(options.sequences) * ceil_div(options.context, kChunkTokens));
    std::iota(ids_.begin(), ids_.end(), 0);
    for (size_t i = ids_.size(); options.shuffled && i > 1; --i) std::swap(ids_[i - 1], ids_[noise.bits() % i]);
    chunks_ = take<std::byte>(ids_.size() * chunk_stride());
    for (size_t id = 0; id < ids_.size(); ++id) backings_.push_back({chunks_ + id * chunk_stride(), Location::device});
    device_backings_ = put(backings_);
    kv = {.shape = shape,
          .tables = {put(ids_), device_backings_},
          .host_tables = {ids_.data(), backings_.data()},
          .chunks_per_sequence = ceil_div(options.context, kChunkTokens),
          .offset = kLayerOffset,
          .index = take<uint8_t>(ids_.size() * chunk_index_bytes(shape))};
    indexed_ = put(std::vector{IndexedLayer{.shape = shape, .offset = kLayerOffset, .index = kv.index}});

    for (int j = 0; j < options.rope.dimensions / 2; ++j) {
      turns.push_back(std::pow(1e4, -2.0 * j / options.rope.dimensions) / (2 * M_PI));
    }
    options.rope.turns = put(turns);
    if (options.norms) {
      device_query_norm_ = put(query_norm = noise.bells(shape.head_size, 0.2F, 1));
      device_key_norm_ = put(key_norm = noise.bells(shape.head_size, 0.2F, 1));
    }
    score_scale = 1 / std::sqrt(static_cast<float>(shape.head_size));
    projections.gated = options.gated;

    const size_t lists = static_cast<size_t>(limits.generated_rows) * shape.kv_heads;
    rows_ = take<Row>(options.rows);
    spans_ = take<Span>(options.sequences);
    queries = take<float>(options.rows * output_size());
    out = take<float>(options.rows * output_size());
    choice = {take<int32_t>(lists),
              take<int32_t>(lists * options.capacity),
              take<const std::byte*>(lists * options.capacity),
              options.capacity,
              take<float>(lists * options.capacity, 0),
              take<std::byte*>(lists * options.capacity, 0)};
    if (options.capacity > 0) choice.unread = take<float>(lists * shape.group());
    unread_totals = take<UnreadTotals>(options.sequences, 0);
    const size_t slots = static_cast<size_t>(shape.kv_heads) * options.slots;
    const int stride = (shape.kv_heads + 1) * kChunkPages;
    pool = {.slots = options.slots,
            .pages = take<std::byte>(slots * shape.page_bytes()),
            .slot_of = take<int32_t>(ids_.size() * stride),
            .slot_of_stride = stride,
            .owners = take<int32_t>(slots),
            .used_at = take<uint32_t>(slots, 0),
            .clocks = take<uint32_t>(shape.kv_heads, 0),
            .counters = take<PoolCounters>(1, 0)};
    if (options.sparsity) {
      means = take<uint16_t>(ids_.size() * shape.kv_heads * shape.head_size);
      kept = take<uint8_t>(ids_.size() * shape.kv_heads * (options.rows / kQueryBlockRows + 1));
      block_counters = take<BlockCounters>(1, 0);
    }
    noise_ = put(noise.bells(options.rows * row_size() + kNoiseShifts));
  }

  size_t row_size() const { return projections.row_size(options.shape); }
  size_t output_size() const { return static_cast<size_t>(options.shape.heads) * options.shape.head_size; }
  int chunk_id(int sequence, int chunk) const { return ids_[sequence * kv.chunks_per_sequence + chunk]; }
  const Batch& batch() const { return batch_; }
  const BatchBuilder& host_batch() const { return builder_; }

  // The batch keeps its device addresses, so a recorded step can be replayed on the next one.
  void set_batch(BatchBuilder builder) {
    builder_ = std::move(builder);
    device_.copy(rows_, builder_.rows().data(), builder_.rows().size() * sizeof(Row));
    device_.copy(spans_, builder_.spans().data(), builder_.spans().size() * sizeof(Span));
    batch_ = builder_.batch(rows_, spans_);
  }
  void set_span(SpanKind kind, int sequence, int start, int rows, bool sparse = false) {
    BatchBuilder builder;
    builder.add(kind, sequence, start, std::vector<Token>(rows));
    if (sparse) builder.make_last_span_sparse();
    set_batch(builder);
  }

  // Random projections, other ones for each seed.
  void draw_projections(uint64_t seed) { projections.data = noise_ + Noise(seed).bits() % kNoiseShifts / 4 * 4; }

  // Writes the first tokens of a sequence, at random.
  void write_history(int sequence, int tokens) {
    for (int start = 0; start < tokens; start += options.rows) {
      set_span(SpanKind::prompt, sequence, start, std::min(options.rows, tokens - start));
      draw_projections(static_cast<uint64_t>(sequence) << 32 | start);
      append();
    }
    index_history(sequence, tokens);
  }
  void index_history(int sequence, int tokens) {
    for (int chunk = 0; chunk < tokens / kChunkTokens && kv.index != nullptr; ++chunk) {
      const int id = chunk_id(sequence, chunk);
      device_.index_keys({.layers = indexed_,
                          .layer_count = 1,
                          .most_kv_heads = kv.shape.kv_heads,
                          .chunk = backings_[id].data,
                          .id = id});
    }
  }

  // Moves the full chunks among a sequence's first tokens that are still on the device to a new slab, leaving NaNs.
  void move_to_host(int sequence, int tokens) {
    const int chunks = tokens / kChunkTokens;
    int first = 0;
    while (first < chunks && backings_[chunk_id(sequence, first)].location != Location::device) ++first;
    const Buffer& slab = buffers_.emplace_back(device_.allocate_host((chunks - first) * chunk_stride()));
    for (int chunk = first; chunk < chunks; ++chunk) {
      ChunkBacking& backing = backings_[chunk_id(sequence, chunk)];
      std::byte* copy = slab.data() + (chunk - first) * chunk_stride();
      device_.copy(copy, backing.data, chunk_stride());
      device_.fill(backing.data, 0xff, chunk_stride());
      backing = {copy, slab.location()};
      kv.pageable = kv.pageable || slab.location() == Location::pageable;
    }
    device_.copy(device_backings_, backings_.data(), backings_.size() * sizeof(ChunkBacking));
  }

  const std::byte* page_backing(int sequence, int kv_head, int page) const {
    const size_t within = static_cast<size_t>(kv_head) * kChunkPages + page % kChunkPages;
    return backings_[chunk_id(sequence, page / kChunkPages)].data + kLayerOffset + within * options.shape.page_bytes();
  }

  void append() {
    device_.append({.kv = kv,
                    .batch = batch_,
                    .projections = projections,
                    .query_norm = device_query_norm_,
                    .key_norm = device_key_norm_,
                    .epsilon = kEpsilon,
                    .rope = options.rope,
                    .key_offset = key_offset,
                    .score_scale = score_scale,
                    .queries = queries});
    if (means != nullptr) device_.summarize({.kv = kv, .batch = batch_, .queries = queries, .means = means});
  }
  void choose_pages() { device_.choose_pages({kv, batch_, options.recall, queries, choice}); }
  void fetch_pages() { device_.fetch_pages({kv, batch_, pool, choice}); }
  void choose_blocks() {
    device_.choose_blocks({kv, batch_, options.sparsity.value(), queries, means, kept, block_counters});
  }
  void attend() { device_.attend({kv, batch_, queries, projections, choice, out, kept, unread_totals}); }
  void step() {
    append();
    if (choice.capacity > 0 && batch_.generated_rows > 0) {
      choose_pages();
      fetch_pages();
    }
    if (kept != nullptr) choose_blocks();
    attend();
  }

  PoolCounters counters() const { return download(device_, pool.counters, 1)[0]; }
  Device& device() const { return device_; }

  RigOptions options;
  std::vector<double> turns;  // host copies
  std::vector<float> query_norm;
  std::vector<float> key_norm;

  KvLayer kv;
  Projections projections;
  const float* key_offset = nullptr;
  float score_scale;
  float* queries;
  PageChoice choice;
  PoolLayer pool;
  float* out;
  UnreadTotals* unread_totals;
  uint16_t* means = nullptr;
  uint8_t* kept = nullptr;
  BlockCounters* block_counters = nullptr;

 private:
  static constexpr size_t kNoiseShifts = 1 << 16;

  size_t chunk_stride() const { return kLayerOffset + options.shape.chunk_bytes(); }

  template <typename T>
  T* take(size_t count, uint8_t byte = 0xff) {
    const Buffer& buffer = buffers_.emplace_back(device_.allocate(std::max<size_t>(count, 1) * sizeof(T)));
    device_.fill(buffer.data(), byte, buffer.bytes());
    return buffer.data<T>();
  }
  template <typename T>
  T* put(const std::vector<T>& values) {
    T* data = take<T>(values.size());
    if (!values.empty()) device_.copy(data, values.data(), values.size() * sizeof(T));
    return data;
  }

  Device& device_;
  std::vector<Buffer> buffers_;
  std::vector<int32_t> ids_;
  std::vector<ChunkBacking> backings_;
  std::byte* chunks_;
  ChunkBacking* device_backings_;
  const IndexedLayer* indexed_;
  const float* device_query_norm_ = nullptr;
  const float* device_key_norm_ = nullptr;
  const float* noise_;
  BatchBuilder builder_;
  Row* rows_;
  Span* spans_;
  Batch batch_;
};

}  // namespace tidepool::testing
