#include "device/cuda/attention/kv_pages.cuh"
#include "device/cuda/attention/wave.cuh"

// Stored chunks become halves, in the order in which the tensor cores take them. For warps, each page has its keys as
// [block][half of the tokens][lane] and then its values as [slice][fragment][lane]. For warpgroups, a chunk has all its
// keys as [octet][column] and then its values as [eight columns][dimension], with the same columns and dimensions.
namespace tidepool::cuda {
namespace {

// Grid: (chunks, kv_heads). A warp takes one plane.
template <bool kForWarpgroups>
__global__ void __launch_bounds__(kWaveThreads)
    expand_chunks(const KvLayer kv, const PromptRun run, const Wave wave, const WaveWorkspace workspace) {
  static_assert(kWaveWarps == 2 * kChunkPages);
  const AttentionShape& shape = kv.shape;
  const int chunk = wave.first_chunk + blockIdx.x;
  const int page = chunk * kChunkPages + warp_index() / 2;
  const ChunkBacking backing = kv.tables.backings[chunk_id(kv, run.sequence, chunk)];
  const std::byte* data = (backing.location == Location::device ? backing.data + kv.offset
                                                                : workspace.staged + blockIdx.x * shape.chunk_bytes()) +
                          page_offset(shape, blockIdx.y, page);
  const int units = plane_units(shape.head_size);
  uint4* own_chunk = workspace.expanded + (blockIdx.y * workspace.wave_chunks + blockIdx.x) * kWaveWarps * units;
  uint4* out = own_chunk + warp_index() * units + lane_index();
  begin_kernel();
  if (wave.sparse && workspace.lists.needed[chunk] == 0) return;

  if (warp_index() % 2 == 0) {
    // Column g of a tile of scores is the token whose value that column's lanes hold.
    const int token = lane_index() / 8 + lane_index() / 4 % 2 * 4;
    AllTypes::with(shape.key_type, [&](auto type) {
      const PlaneView plane({type(), shape.head_size}, data);
#pragma unroll 4
      for (int i = 0; i < 2 * shape.head_size / kKvBlock; ++i) {
        const int column = warp_index() / 2 * kPageTokens + i % 2 * 8 + lane_index() / 4;
        uint4& to =
            kForWarpgroups ? own_chunk[(i / 2 * 4 + lane_index() % 4) * kChunkTokens + column] : out[i * kWarpSize];
        to = read_octet<type()>(plane, token + i % 2 * 8, i / 2, lane_index() % 4);
      }
    });
    return;
  }
  const std::byte* values = data + shape.keys().bytes();
  AllTypes::with(shape.value_type, [&](auto type) {
    const PlaneView plane({type(), shape.head_size}, values);
#pragma unroll 1
    for (int slice = 0; slice < shape.head_size / kSliceSize; ++slice) {
      uint4 fragments[4];
      value_fragments<type()>(plane, slice, fragments, run.end - page * kPageTokens);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const uint4 f = fragments[j];
        if constexpr (kForWarpgroups) {
          auto* early = reinterpret_cast<uint32_t*>(own_chunk + (kChunkPages + warp_index() / 2) * units) +
                        (slice * 4 + j) * 2 * kWarpSize + lane_index();
          uint32_t* late = early + 4 * shape.head_size;
          early[0] = f.x, early[kWarpSize] = f.y, late[0] = f.z, late[kWarpSize] = f.w;
        } else {
          out[(slice * 4 + j) * kWarpSize] = {f.x, f.z, f.y, f.w};  // two B operands, each in neighbouring registers
        }
      }
    }
  });
}

}  // namespace

void expand_wave(const Context& context, const WaveArgs& args) {
  const KvLayer& kv = args.attend.kv;
  context.launch(attends_in_warpgroups(context, kv.shape) ? expand_chunks<true> : expand_chunks<false>,
                 {dim3(args.wave.chunks, kv.shape.kv_heads), kWaveThreads}, kv, args.run, args.wave, args.workspace);
}

}  // namespace tidepool::cuda
