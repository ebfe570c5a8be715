#include "kv/recall/sparse_prefill.h"

#include <algorithm>

#include "device/transfer.h"

namespace tidepool {

SparsePrefill::Means::Means(Arena& arena, std::span<const AttentionShape> shapes, const KvConfig& config) {
  for (const AttentionShape& shape : shapes) {
    const size_t bytes = section_bytes(shape, config);
    layers.push_back({.data = arena.take<std::byte>(bytes * config.index_slots()), .section_bytes = bytes});
  }
}

SparsePrefill::Choice::Choice(Arena& arena, std::span<const AttentionShape> layers, const KvConfig& config) {
  const size_t blocks = config.step_rows / kQueryBlockRows + config.sequences;
  const int kv_heads = std::ranges::max(layers, {}, &AttentionShape::kv_heads).kv_heads;
  kept = arena.take<uint8_t>(blocks * kv_heads * config.chunks_per_sequence());
  counters = arena.take<BlockCounters>(1);
}

SparsePrefill::SparsePrefill(Device& device, std::span<const AttentionShape> layers, const KvConfig& config)
    : device_(device),
      sparsity_(config.prefill.sparsity),
      means_(device, layers, config),
      choice_(device, layers, config) {
  device.fill(choice_->counters, 0, sizeof(BlockCounters));
}

void SparsePrefill::add_memory(std::span<const AttentionShape> layers, const KvConfig& config, MemoryUse& use) {
  use.index_bytes += DeviceArrays<Means>::bytes(layers, config);
  use.scratch_bytes += DeviceArrays<Choice>::bytes(layers, config);
}

size_t SparsePrefill::section_bytes(const AttentionShape& shape, const KvConfig& config) {
  const bool ranks = config.prefill.mode == Prefill::sparse && shape.window == 0;
  return ranks ? sizeof(uint16_t) * shape.kv_heads * shape.head_size : 0;
}

void SparsePrefill::note_rows(int layer, const AppendArgs& append) {
  if (means(layer) != nullptr)
    device_.summarize({.kv = append.kv, .batch = append.batch, .queries = append.queries, .means = means(layer)});
}

const uint8_t* SparsePrefill::choose(int layer, const AppendArgs& stored) {
  if (stored.kv.shape.window > 0 || std::ranges::none_of(stored.batch.prompts, &Span::sparse)) return nullptr;
  device_.choose_blocks({.kv = stored.kv,
                         .batch = stored.batch,
                         .sparsity = sparsity_,
                         .queries = stored.queries,
                         .means = means(layer),
                         .kept = choice_->kept,
                         .counters = choice_->counters});
  return choice_->kept;
}

BlockCounters SparsePrefill::read_counters() const { return download(device_, choice_->counters, 1).front(); }

}  // namespace tidepool
