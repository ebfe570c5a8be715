#include "device/cuda/attention/flash.cuh"
#include "device/cuda/attention/kv_pages.cuh"
#include "device/cuda/runtime/warpgroup.cuh"

// Flash attention over a wave on Hopper, a chunk at a time. A block's two warpgroups take turns: while the tensor cores
// do one's products, the other works out its softmax. The copy engine brings keys and values, each to a ring of its
// own.
namespace tidepool::cuda {
namespace {

constexpr size_t kHopperSharedBytes = 227 << 10;
constexpr int kSlots = 2;
constexpr int kGroupLines = kMaxBlockLines / 2;
static_assert(kGroupLines == kChunkTokens);

// A chunk's keys, its values, or a warpgroup's queries.
constexpr int operand_units(int head_size) { return kChunkPages * plane_units(head_size); }

#ifdef TIDEPOOL_WARPGROUPS
constexpr int kGroupThreads = kWaveThreads / 2;

struct RingGates {
  Gate filled[kSlots];
  Gate emptied[kSlots];
};

// Items count from the block's first tile.
template <int kSize, typename Block>
class OperandRing {
 public:
  __device__ OperandRing(const Block& block, RingGates& gates, uint4* slots, int offset)
      : block_(block), gates_(gates), slots_(slots), offset_(offset) {
    if (threadIdx.x != kFeeder) return;
    for (int slot = 0; slot < kSlots; ++slot) {
      gates.filled[slot].start(1);
      gates.emptied[slot].start(kWaveWarps);
      if (exists(slot)) ask(slot);
    }
  }

  __device__ const uint4* await(int item) const {
    gates_.filled[item % kSlots].wait(item / kSlots % 2);
    return slots_ + item % kSlots * operand_units(kSize);
  }

  __device__ void release(int item) const {
    if (lane_index() == 0) gates_.emptied[item % kSlots].arrive();
    if (threadIdx.x == kFeeder && exists(item + kSlots)) {
      gates_.emptied[item % kSlots].wait(item / kSlots % 2);
      ask(item + kSlots);
    }
    sync_warp();
  }

 private:
  static constexpr int kFeeder = kGroupThreads;  // of the warpgroup that goes second

  __device__ bool exists(int item) const { return block_.begin + item < block_.end; }
  __device__ void ask(int item) const {
    constexpr int kBytes = operand_units(kSize) * sizeof(uint4);
    Gate& gate = gates_.filled[item % kSlots];
    gate.arrive_and_expect(kBytes);
    gate.copy(slots_ + item % kSlots * operand_units(kSize), block_.expanded(block_.begin + item) + offset_, kBytes,
              false);
  }

  const Block& block_;
  RingGates& gates_;
  uint4* slots_;
  int offset_;  // in an expanded chunk
};

// As [octet][line], for each warpgroup.
template <int kSize, typename Block>
__device__ void stage_queries(const Block& block, uint4* own_queries) {
#pragma unroll
  for (int i = 0; i < 2 * kSize / kKvBlock; ++i) {
    float values[kOctet];
    load_query_octet(block.query(i % 2), i / 2, values);
    const int line = warp_index() % 4 * kWarpLines + i % 2 * 8 + lane_index() / 4;
    own_queries[(i / 2 * 4 + lane_index() % 4) * kGroupLines + line] = to_halves(values, kLog2E);
  }
  show_stores_to_products();
}

template <int kSize>
__device__ void start_scores(const uint4* queries, const uint4* keys, float (&scores)[8][4]) {
  const uint64_t left = describe_operand(queries, kGroupLines), right = describe_operand(keys, kChunkTokens);
#pragma unroll
  for (int i = 0; i < kSize / 16; ++i)
    start_product(scores, left + 2 * i * kGroupLines, right + 2 * i * kChunkTokens, i > 0);
  commit_products();
}

template <int kSize>
__device__ void start_values(const uint32_t (&weights)[kChunkPages][4], const uint4* values,
                             float (&sums)[kSize / 8][4]) {
  const uint64_t right = describe_operand(values, kSize);
#pragma unroll
  for (int page = 0; page < kChunkPages; ++page) {
#pragma unroll
    for (int first = 0; first < kSize; first += 64)
      start_product(reinterpret_cast<float(&)[8][4]>(sums[first / 8]), weights[page], right + 2 * page * kSize + first);
  }
  commit_products();
}
#endif

// Shared memory holds the queries, and then the two rings.
template <int kSize, bool kSparse>
__global__ void __launch_bounds__(kWaveThreads, kSize == 64 ? 2 : 1)
    attend_chunks([[maybe_unused]] const __grid_constant__ WaveArgs args) {
#ifdef TIDEPOOL_WARPGROUPS
  using Block = WaveBlock<kSize, kChunkPages, kSparse>;
  constexpr int kUnits = operand_units(kSize);
  extern __shared__ __align__(128) uint4 operands[];
  __shared__ RingGates gates[2];
  wait_for_earlier_kernels();
  const Block block(args);
  const int count = block.end - block.begin;
  if (count == 0 && !args.wave.first) return;

  const OperandRing<kSize, Block> keys(block, gates[0], operands + 2 * kUnits, 0);
  const OperandRing<kSize, Block> values(block, gates[1], operands + (2 + kSlots) * kUnits, kUnits);
  const int group = shuffle(threadIdx.x / kGroupThreads, 0);
  uint4* queries = operands + group * kUnits;
  stage_queries<kSize>(block, queries);
  typename Block::Softmax own;
  block.resume(own);
  __syncthreads();
  if (count == 0) return block.store(own);

  typename Block::Softmax::Scores scores;
  uint32_t weights[kChunkPages][4];
  const auto exponentiate = [&](int stored) {
    block.admit(stored, scores, own);
#pragma unroll
    for (int page = 0; page < kChunkPages; ++page) own.exponentiate(scores, page, weights[page]);
  };
  const uint4* first_keys = keys.await(0);
  begin_products();
  start_scores<kSize>(queries, first_keys, scores);
  wait_for_products<0>();
  keys.release(0);
  hold_back(scores);
  exponentiate(block.stored_tile(block.begin));

  if (group == 1 && count > 1) pass_turn<kWaveThreads>(0);
  for (int item = 1; item < count; ++item) {
    const int stored = block.stored_tile(block.begin + item);
    const uint4* own_keys = keys.await(item);
    const uint4* last_values = values.await(item - 1);
    await_turn<kWaveThreads>(group);
    hold_back(own.weighted);
    begin_products();
    start_scores<kSize>(queries, own_keys, scores);
    start_values<kSize>(weights, last_values, own.weighted);
    if (group == 0 || item + 1 < count) pass_turn<kWaveThreads>(1 - group);
    wait_for_products<1>();
    keys.release(item);
    wait_for_products<0>();
    values.release(item - 1);
    hold_back(scores);
    hold_back(own.weighted);
    exponentiate(stored);
  }

  const uint4* last_values = values.await(count - 1);
  hold_back(own.weighted);
  begin_products();
  start_values<kSize>(weights, last_values, own.weighted);
  wait_for_products<0>();
  hold_back(own.weighted);
  block.store(own);
#endif
}

}  // namespace

void attend_in_warpgroups(const Context& context, dim3 blocks, const WaveArgs& args) {
  with_head_size(args.attend.kv.shape.head_size, [&](auto size) {
    constexpr int kSize = std::min(size(), 256);
    constexpr size_t kSharedBytes = (2 + 2 * kSlots) * operand_units(kSize) * sizeof(uint4);
    static_assert(kSharedBytes + 2 * 2 * kSlots * sizeof(uint64_t) <= kHopperSharedBytes);  // with the rings' gates
    context.launch(args.wave.sparse ? attend_chunks<kSize, true> : attend_chunks<kSize, false>,
                   {blocks, kWaveThreads, kSharedBytes}, args);
  });
}

}  // namespace tidepool::cuda
