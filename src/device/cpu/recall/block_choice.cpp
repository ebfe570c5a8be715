#include <algorithm>
#include <atomic>
#include <cmath>

#include "device/cpu/attention/attention_kernels.h"
#include "device/cpu/ops.h"

namespace tidepool::cpu {
namespace {

// A thread has this many rows of the workspace: the scores, and then the masses.
constexpr size_t kRows = kMeanQueries + 1;

size_t row_stride(int chunks) { return round_up(chunks, kBlockTokens); }

// The least mass that is kept.
float find_bar(const ChooseBlocksArgs& args, const QueryBlock& block, float* masses, float* scratch) {
  std::replace_if(
      masses, masses + block.own_chunk, [](float mass) { return std::isnan(mass); }, 0.0F);
  const float bar = args.sparsity.alpha * *std::max_element(masses, masses + block.own_chunk);
  float* end = std::copy(masses + block.candidates_begin, masses + block.candidates_end, scratch);
  float* best_dropped = scratch + args.most_kept(block);
  if (best_dropped == end) return bar;
  std::nth_element(scratch, best_dropped, end, std::greater());
  return std::max(bar, std::nextafter(*best_dropped, INFINITY));
}

void choose_for_block(Context& context, const ChooseBlocksArgs& args, const PromptRun& run, int index, int kv_head,
                      int thread) {
  const QueryBlock block = args.block(run, index);
  const size_t stride = row_stride(args.kv.chunks_per_sequence);
  float* scores = context.workspace.data<float>() + thread * kRows * stride;
  float* masses = scores + kMeanQueries * stride;
  std::fill_n(masses, row_stride(block.own_chunk), 0.0F);
  float bar = INFINITY;
  if (args.means != nullptr && block.candidates_begin < block.candidates_end) {
    TIDEPOOL_KERNEL(context.isa, weigh_means)(args, run.sequence, block, kv_head, scores, stride, masses);
    bar = find_bar(args, block, masses, scores);
  }
  const size_t list = static_cast<size_t>(run.first_block + index) * args.kv.shape.kv_heads + kv_head;
  const std::span kept(args.kept + list * args.kv.chunks_per_sequence, ceil_div(run.end, kChunkTokens));
  for (int chunk = 0; chunk < std::ssize(kept); ++chunk)
    kept[chunk] = (block.is_candidate(chunk) ? masses[chunk] >= bar : chunk < block.end_chunk) ? 1 : 0;
  std::atomic_ref(args.counters->visible) += block.end_chunk;
  std::atomic_ref(args.counters->kept) += std::ranges::count(kept, 1);
}

}  // namespace

size_t block_workspace_bytes(int context, int threads) {
  return sizeof(float) * threads * kRows * row_stride(ceil_div(context, kChunkTokens));
}

void choose_blocks(Context& context, const ChooseBlocksArgs& args) {
  const int kv_heads = args.kv.shape.kv_heads;
  args.batch.for_each_prompt_run([&](const PromptRun& run) {
    if (run.blocks == 0) return;
    context.threads.for_each(run.blocks * kv_heads, [&](int task, int thread) {
      choose_for_block(context, args, run, task / kv_heads, task % kv_heads, thread);
    });
  });
}

}  // namespace tidepool::cpu
