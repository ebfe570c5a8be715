#include <algorithm>

#include "device/cuda/attention/attention.cuh"
#include "device/cuda/attention/wave.cuh"

// Attention for a run of prompt rows. Its history passes in waves, newest first: chunks on the host are copied to the
// card, all are expanded once to f16, and every block then reads those. A sparse run skips the chunks that none of its
// query blocks keeps, and each block walks its own list.
namespace tidepool::cuda {
namespace {

// A run with too few blocks to keep the card busy splits each wave's keys among several. Each split costs a little.
int best_splits(int blocks, int most, int sm_count) {
  const auto time = [&](int splits) { return ceil_div(blocks * splits, sm_count) * (1.0 / splits + 0.02); };
  int best = 1;
  for (int splits = 2; splits <= most && blocks * splits <= kMaxSplitBlocks; ++splits)
    best = time(splits) < time(best) ? splits : best;
  return best;
}

// A wave's backings as the host knows them. `needed` has a flag for each chunk, or is empty if all are needed.
class WaveBackings {
 public:
  WaveBackings(const KvLayer& kv, int sequence, const Wave& wave, std::span<const uint8_t> needed)
      : kv_(kv),
        first_(sequence * kv.chunks_per_sequence + wave.first_chunk),
        chunks_(wave.chunks),
        needed_(wave.sparse ? needed.subspan(wave.first_chunk, wave.chunks) : needed) {}

  bool any_needed() const { return needed_.empty() || std::ranges::count(needed_, 1) > 0; }
  bool any_to_stage() const {
    for (int i = 0; i < chunks_; ++i) {
      if (must_stage(i)) return true;
    }
    return false;
  }

  // One copy for each run of evenly spaced backings. CUDA refuses a run that happens to span two allocations.
  void stage(std::byte* staged, cudaStream_t stream) const {
    const size_t bytes = kv_.shape.chunk_bytes();
    for (int first = 0, end = 1; first < chunks_; first = end++) {
      if (!must_stage(first)) continue;
      while (end < chunks_ && continues_run(first, end)) ++end;
      if (end - first > 2) {
        const cudaError_t status =
            cudaMemcpy2DAsync(staged + first * bytes, bytes, backing(first).data + kv_.offset, gap(first + 1), bytes,
                              end - first, cudaMemcpyHostToDevice, stream);
        if (status == cudaSuccess) continue;
        cudaGetLastError();
      }
      for (int i = first; i < end; ++i) {
        TIDEPOOL_CUDA_CHECK(
            cudaMemcpyAsync(staged + i * bytes, backing(i).data + kv_.offset, bytes, cudaMemcpyHostToDevice, stream));
      }
    }
  }

 private:
  const ChunkBacking& backing(int i) const { return kv_.host_tables.backings[kv_.host_tables.ids[first_ + i]]; }
  bool must_stage(int i) const {
    return backing(i).location != Location::device && (needed_.empty() || needed_[i] != 0);
  }
  intptr_t gap(int i) const {
    return reinterpret_cast<intptr_t>(backing(i).data) - reinterpret_cast<intptr_t>(backing(i - 1).data);
  }
  bool continues_run(int first, int i) const {
    return must_stage(i) && backing(i).location == backing(first).location && gap(i) == gap(first + 1) && gap(i) > 0;
  }

  const KvLayer& kv_;
  int first_;
  int chunks_;
  std::span<const uint8_t> needed_;
};

}  // namespace

size_t Attention::prefill_bytes(const AttentionShape& shape, const OpLimits& limits) {
  Arena arena;
  const WaveWorkspace workspace(arena, shape, limits);
  return arena.bytes();
}

void Attention::attend_prefill(const AttendArgs& args, const PromptRun& run) {
  const AttentionShape& shape = args.kv.shape;
  Arena arena(context_.workspace().data());
  const WaveWorkspace workspace(arena, shape, limits_);
  const int first_chunk = shape.first_visible(run.start) / kChunkTokens;
  const int end_chunk = ceil_div(run.end, kChunkTokens);
  // The host starts the copies, so it waits to learn which are needed.
  const bool sparse = args.kept != nullptr && run.blocks > 0;
  const std::vector<uint8_t> needed = sparse ? workspace.lists.make(context_, args, run) : std::vector<uint8_t>();

  const int line_tiles = ceil_div(run.rows * shape.group(), block_lines(shape.head_size));
  const int useful = std::min((end_chunk - first_chunk) * kChunkTokens / kMinSplitTokens, workspace.most_splits);
  const int splits = best_splits(line_tiles * shape.kv_heads, useful, context_.sm_count());
  float* own_output = args.out + static_cast<size_t>(run.first_row) * shape.heads * shape.head_size;
  const SplitSoftmax softmax{
      splits > 1 ? workspace.weighted : own_output, workspace.totals, nullptr, splits, run.first_row, run.rows};

  const auto attend = [&](const Wave& wave) {
    (attends_in_warpgroups(context_, shape) ? attend_in_warpgroups : attend_in_warps)(
        context_, dim3(line_tiles, shape.kv_heads, splits), {args, run, wave, workspace, softmax});
  };

  // The staging area is free once a wave is expanded, so the next wave's copies run beside this one's attention.
  Wave expanded{};
  for (int end = end_chunk, chunks = 0; end > first_chunk; end -= chunks) {
    const int wanted = sparse && chunks > 0 ? std::min(2 * chunks, workspace.wave_chunks) : workspace.usual_chunks;
    chunks = std::min(wanted, end - first_chunk);
    const Wave wave{end - chunks, chunks, end == end_chunk, sparse};
    const WaveBackings backings(args.kv, run.sequence, wave, needed);
    if (!backings.any_needed()) continue;
    const bool staging = limits_.paged && backings.any_to_stage();
    if (staging) copies_.wait_for(context_.stream());
    if (!wave.first) attend(expanded);
    if (staging) {
      backings.stage(workspace.staged, copies_.stream());
      copies_.hold_back(context_.stream());
    }
    expand_wave(context_, {args, run, wave, workspace, softmax});
    expanded = wave;
  }
  attend(expanded);
  finish_softmax(context_, args, softmax);
}

}  // namespace tidepool::cuda
