#include <cmath>

#include "base/arithmetic.h"
#include "base/assert.h"
#include "device/cuda/dense.cuh"
#include "device/cuda/runtime/intrinsics.cuh"

// Sampling without a sort. Top-k and top-p each look for the largest logit down to which enough weight has gathered,
// counting tokens or probability, and find it 11 bits at a time from histograms. Weights are integers, so the order
// of additions does not matter. A small top-k finds both cuts at once, on a short list. The settings are device data:
// every kernel is launched, and leaves if it has no work.
namespace tidepool::cuda {
namespace {

using Wide = unsigned long long;  // the type of CUDA's 64-bit atomics

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kThreadTokens = 8;
constexpr int kSliceTokens = kThreads * kThreadTokens;  // a block's share of a row
constexpr int kDigitBits = 11;
constexpr int kBins = 1 << kDigitBits;
constexpr int kThreadBins = kBins / kThreads;
constexpr int kTopShift = 2 * kDigitBits;
constexpr int kHalfWeightBits = 20;  // so that a slice's sum of either half of its weights fits 32 bits
constexpr float kLargestWeight = 1ULL << 2 * kHalfWeightBits;
constexpr int kMaxListedTopK = 64;
constexpr int kListSize = 1024;

enum class Cut : uint8_t { top_k, top_p };

struct Search {
  Wide histogram[kBins];
  Wide missing;        // weight still wanted from the keys that begin with `prefix`
  Wide drawn;          // the best candidate so far
  uint32_t prefix;     // the digits found so far
  uint32_t least_key;  // of the tokens that the cuts so far have kept
  unsigned arrivals;
  unsigned listed;   // tokens that were offered to the short list
  unsigned settled;  // by that list
};

struct Scratch {
  Scratch(std::byte* workspace, int rows, int vocabulary) : slices(ceil_div(vocabulary, kSliceTokens)) {
    Arena arena(workspace);
    searches = arena.take<Search>(rows);
    slice_bests = arena.take<Wide>(static_cast<size_t>(rows) * slices);
    warp_bests = arena.take<uint32_t>(static_cast<size_t>(rows) * slices * kWarps);
    lists = arena.take<uint32_t>(static_cast<size_t>(rows) * kListSize);
    unedited = arena.take<float>(static_cast<size_t>(rows) * kMaxEditsPerRow);
    bytes = arena.bytes();
  }

  int slices;
  Search* searches;      // [row]
  Wide* slice_bests;     // [row][slice]
  uint32_t* warp_bests;  // [row][slice][warp]: keys
  uint32_t* lists;       // [row][kListSize]: keys
  float* unedited;       // [row][kMaxEditsPerRow]: the logits that the edits found
  size_t bytes;
};

// The largest candidate has the largest key and then the lowest token. All are above zero.
__device__ Wide candidate(uint32_t key, Token token) { return Wide{key} << 32 | ~static_cast<uint32_t>(token); }
__device__ Token token_of(Wide best) { return static_cast<Token>(~best); }

// A block takes slice blockIdx.y of row blockIdx.x.
__device__ Token own_token(int i) { return blockIdx.y * kSliceTokens + i * kThreads + threadIdx.x; }
__device__ float* row_logits(const SampleArgs& args) {
  return args.logits + static_cast<size_t>(blockIdx.x) * args.vocabulary;
}

// Past the vocabulary the key is 0, which is below that of any float.
__device__ void load_keys(const SampleArgs& args, uint32_t (&keys)[kThreadTokens]) {
  for (int i = 0; i < kThreadTokens; ++i)
    keys[i] = own_token(i) < args.vocabulary ? ordered_key(row_logits(args)[own_token(i)]) : 0;
}

// Each warp finds it for itself.
__device__ Wide row_best(const Scratch& scratch) {
  Wide best = 0;
  for (int i = lane_index(); i < scratch.slices; i += kWarpSize)
    best = max(best, scratch.slice_bests[blockIdx.x * scratch.slices + i]);
  return warp_max(best);
}

__device__ bool slice_lies_below(const Scratch& scratch, uint32_t key) {
  return scratch.slice_bests[blockIdx.x * scratch.slices + blockIdx.y] >> 32 < key;
}

// Relative to the likeliest token's.
__device__ float probability(uint32_t key, uint32_t top_key, float temperature) {
  return key == top_key ? 1 : expf((number_of(key) - number_of(top_key)) / temperature);
}

__device__ Wide weight_of(uint32_t key, uint32_t top_key, float temperature) {
  return __float2ull_rn(probability(key, top_key, temperature) * kLargestWeight);
}

__device__ Wide wanted_weight(const SampleRow& settings, Cut cut, Wide total) {
  const Wide wanted =
      cut == Cut::top_k ? settings.top_k : __double2ull_ru(double{settings.top_p} * static_cast<double>(total));
  return min(max(wanted, Wide{1}), total);
}

__device__ Wide block_max(Wide value) {
  __shared__ Wide warp_values[kWarps];
  value = warp_max(value);
  if (lane_index() == 0) warp_values[warp_index()] = value;
  __syncthreads();
  return warp_max<kWarps>(warp_values[lane_index() % kWarps]);
}

// True in the last of a row's blocks to get here, which then sees what the others wrote.
__device__ bool arrive_last(Search& search) {
  __threadfence();
  __syncthreads();
  const bool last = __syncthreads_or(threadIdx.x == 0 && atomicInc(&search.arrivals, gridDim.y - 1) == gridDim.y - 1);
  __threadfence();
  return last;
}

// Makes the edits, finds each slice's largest logit and clears the search.
__global__ void __launch_bounds__(kThreads) survey_kernel(SampleArgs args, Scratch scratch) {
  begin_kernel();
  const SampleRow settings = args.settings[blockIdx.x];
  for (int i = threadIdx.x; i < settings.edits; i += kThreads) {
    const LogitEdit edit = args.edits[settings.first_edit + i];
    if (edit.token / kSliceTokens != blockIdx.y) continue;
    float& logit = row_logits(args)[edit.token];
    scratch.unedited[blockIdx.x * kMaxEditsPerRow + i] = logit;
    logit = __fadd_rn(logit > 0 ? logit / edit.penalty : logit * edit.penalty, edit.bias);
  }
  __syncthreads();
  uint32_t keys[kThreadTokens];
  load_keys(args, keys);
  Wide best = 0;
  for (int i = 0; i < kThreadTokens; ++i) best = max(best, candidate(keys[i], own_token(i)));
  best = warp_max(best);
  if (lane_index() == 0)
    scratch.warp_bests[(blockIdx.x * scratch.slices + blockIdx.y) * kWarps + warp_index()] = best >> 32;
  best = block_max(best);
  if (threadIdx.x == 0) scratch.slice_bests[blockIdx.x * scratch.slices + blockIdx.y] = best;
  if (blockIdx.y > 0) return;
  auto* words = reinterpret_cast<Wide*>(scratch.searches + blockIdx.x);
  for (int i = threadIdx.x; i < sizeof(Search) / sizeof(Wide); i += kThreads) words[i] = 0;
}

// A key that at least `count` tokens reach: the least among the bests of so many classes.
__device__ uint32_t lower_bound_of_top(const Scratch& scratch, int count) {
  __shared__ uint32_t class_bests[kMaxListedTopK];
  if (threadIdx.x < kMaxListedTopK) class_bests[threadIdx.x] = threadIdx.x < count ? 1 : UINT32_MAX;
  __syncthreads();
  const int warps = scratch.slices * kWarps;
#pragma unroll 4
  for (int i = threadIdx.x; i < warps; i += kThreads)
    atomicMax(&class_bests[i % count], scratch.warp_bests[blockIdx.x * warps + i]);
  __syncthreads();
  return ~warp_max(~min(class_bests[lane_index()], class_bests[kWarpSize + lane_index()]));
}

// The listed keys hold the top k.
__device__ uint32_t cut_list(const uint32_t* list, int count, const SampleRow& settings) {
  __shared__ uint32_t keys[kListSize];
  __shared__ Wide weights[kListSize];
  __shared__ uint32_t top_key, least_keys[2];
  __shared__ Wide total;
  if (threadIdx.x == 0) total = top_key = least_keys[0] = least_keys[1] = 0;
  __syncthreads();
  for (int i = threadIdx.x; i < count; i += kThreads) atomicMax(&top_key, keys[i] = list[i]);
  __syncthreads();
  for (int i = threadIdx.x; i < count; i += kThreads) weights[i] = weight_of(keys[i], top_key, settings.temperature);
  __syncthreads();

  Wide reached[kListSize / kThreads] = {};  // the weight down to each of this thread's keys
#pragma unroll
  for (int own = 0; own < kListSize / kThreads; ++own) {
    if (own * kThreads + threadIdx.x >= count) break;
    const uint32_t key = keys[own * kThreads + threadIdx.x];
    int above = 0;
#pragma unroll 8
    for (int i = 0; i < count; ++i) {
      above += keys[i] > key ? 1 : 0;
      reached[own] += keys[i] >= key ? weights[i] : 0;
    }
    if (above >= settings.top_k) continue;
    atomicMax(&least_keys[0], ~key);
    atomicMax(&total, reached[own]);
  }
  __syncthreads();
  if (settings.top_p >= 1) return ~least_keys[0];
#pragma unroll
  for (int own = 0; own < kListSize / kThreads; ++own) {
    if (reached[own] >= wanted_weight(settings, Cut::top_p, total))
      atomicMax(&least_keys[1], keys[own * kThreads + threadIdx.x]);
  }
  __syncthreads();
  return least_keys[1];
}

// If the list overflows, as where many logits are equal, the histograms do the work.
__global__ void __launch_bounds__(kThreads) shortlist_kernel(SampleArgs args, Scratch scratch) {
  begin_kernel();
  const SampleRow settings = args.settings[blockIdx.x];
  if (settings.temperature == 0 || settings.top_k <= 0 || settings.top_k > kMaxListedTopK) return;
  Search& search = scratch.searches[blockIdx.x];
  uint32_t* list = scratch.lists + blockIdx.x * kListSize;
  uint32_t keys[kThreadTokens];
  load_keys(args, keys);
  const uint32_t bound = lower_bound_of_top(scratch, settings.top_k);
  for (const uint32_t key : keys) {
    if (key < bound) continue;
    const unsigned place = atomicAdd(&search.listed, 1);
    if (place >= kListSize) break;
    list[place] = key;
  }
  if (!arrive_last(search) || search.listed > kListSize) return;
  const uint32_t least_key = cut_list(list, search.listed, settings);
  if (threadIdx.x == 0) search.least_key = least_key, search.settled = 1;
}

// Walks down the histogram, clearing it, to the bin in which the wanted weight is reached.
__device__ void pick_digit(Search& search, const SampleRow& settings, Cut cut, int shift) {
  __shared__ Wide warp_totals[kWarps];
  const int top_bin = kBins - 1 - threadIdx.x * kThreadBins;
  Wide wanted = search.missing;
  Wide weights[kThreadBins];
  Wide own = 0;
  for (int i = 0; i < kThreadBins; ++i) own += weights[i] = atomicExch(&search.histogram[top_bin - i], 0);
  Wide above = inclusive_sum(own);
  if (lane_index() == kWarpSize - 1) warp_totals[warp_index()] = above;
  __syncthreads();
  above -= own;
  Wide total = 0;
  for (int warp = 0; warp < kWarps; ++warp) {
    if (warp == warp_index()) above += total;
    total += warp_totals[warp];
  }
  if (shift == kTopShift) wanted = wanted_weight(settings, cut, total);
  for (int i = 0; i < kThreadBins; above += weights[i++]) {
    if (above >= wanted || above + weights[i] < wanted) continue;
    search.missing = wanted - above;
    search.prefix = (shift == kTopShift ? 0 : search.prefix << kDigitBits) | (top_bin - i);
    if (shift == 0) search.least_key = search.prefix;
  }
}

// Finds the digit of the cut's key that starts at bit `shift`.
__global__ void __launch_bounds__(kThreads) refine_kernel(SampleArgs args, Scratch scratch, Cut cut, int shift) {
  __shared__ uint32_t halves[2][kBins];  // shared memory has no quick 64-bit atomics
  begin_kernel();
  const SampleRow settings = args.settings[blockIdx.x];
  const bool cuts = cut == Cut::top_k ? settings.top_k > 0 && settings.top_k < args.vocabulary : settings.top_p < 1;
  Search& search = scratch.searches[blockIdx.x];
  if ((search.settled != 0) | (settings.temperature == 0) | !cuts) return;  // one wait for both loads

  const uint32_t least_key = max(search.least_key, 1U);
  const uint32_t prefix = search.prefix;
  if (slice_lies_below(scratch, shift == kTopShift ? least_key : max(least_key, prefix << kDigitBits << shift))) {
    if (arrive_last(search)) pick_digit(search, settings, cut, shift);
    return;
  }
  uint32_t keys[kThreadTokens];
  load_keys(args, keys);
  const uint32_t top_key = row_best(scratch) >> 32;
  for (int bin = threadIdx.x; bin < kBins; bin += kThreads) halves[0][bin] = halves[1][bin] = 0;
  __syncthreads();
  for (const uint32_t key : keys) {
    if (key < least_key || (shift != kTopShift && key >> shift >> kDigitBits != prefix)) continue;
    const Wide weight = cut == Cut::top_k ? 1 : weight_of(key, top_key, settings.temperature);
    const int bin = key >> shift & (kBins - 1);
    atomicAdd(&halves[0][bin], static_cast<uint32_t>(weight) & ((1 << kHalfWeightBits) - 1));
    if (weight >> kHalfWeightBits != 0) atomicAdd(&halves[1][bin], static_cast<uint32_t>(weight >> kHalfWeightBits));
  }
  __syncthreads();
  for (int bin = threadIdx.x; bin < kBins; bin += kThreads) {
    const Wide weight = halves[0][bin] + (Wide{halves[1][bin]} << kHalfWeightBits);
    if (weight != 0) atomicAdd(&search.histogram[bin], weight);
  }
  if (arrive_last(search)) pick_digit(search, settings, cut, shift);
}

__global__ void __launch_bounds__(kThreads) draw_kernel(SampleArgs args, Scratch scratch) {
  begin_kernel();
  const SampleRow settings = args.settings[blockIdx.x];
  const Wide top = row_best(scratch);
  if (settings.temperature == 0) {
    if (blockIdx.y == 0 && threadIdx.x == 0) args.out[blockIdx.x] = token_of(top);
    return;
  }
  Search& search = scratch.searches[blockIdx.x];
  const uint32_t least_key = max(search.least_key, 1U);
  const uint32_t top_key = top >> 32;
  uint32_t keys[kThreadTokens];
  load_keys(args, keys);
  Wide best = 0;
  for (int i = 0; i < kThreadTokens; ++i) {
    if (keys[i] < least_key || probability(keys[i], top_key, settings.temperature) < settings.min_p) continue;
    const float noise = -logf(-logf(sampling_uniform(settings.noise_key, own_token(i))));
    const float score = (number_of(keys[i]) - number_of(top_key)) / settings.temperature + noise;
    best = max(best, candidate(ordered_key(score), own_token(i)));
  }
  best = block_max(best);
  if (threadIdx.x == 0) atomicMax(&search.drawn, best);
  if (arrive_last(search) && threadIdx.x == 0) {
    const Wide drawn = atomicMax(&search.drawn, 0);
    args.out[blockIdx.x] = token_of(drawn != 0 ? drawn : top);
  }
}

// Grid: (rows).
__global__ void __launch_bounds__(kThreads) report_kernel(SampleArgs args, Scratch scratch) {
  begin_kernel();
  const SampleRow settings = args.settings[blockIdx.x];
  const Token drawn = args.out[blockIdx.x];
  bool edited = false;
  for (int i = threadIdx.x; i < settings.edits; i += kThreads) {
    if (args.edits[settings.first_edit + i].token != drawn) continue;
    args.drawn_logits[blockIdx.x] = scratch.unedited[blockIdx.x * kMaxEditsPerRow + i];
    edited = true;
  }
  if (!__syncthreads_or(edited) && threadIdx.x == 0) args.drawn_logits[blockIdx.x] = row_logits(args)[drawn];
}

}  // namespace

size_t sample_workspace_bytes(const OpLimits& limits) {
  return Scratch(nullptr, limits.sampled_rows, limits.vocabulary).bytes;
}

void sample(const Context& context, const SampleArgs& args) {
  if (args.rows == 0) return;
  const Scratch scratch(context.workspace().data(), args.rows, args.vocabulary);
  TIDEPOOL_ASSERT(scratch.bytes <= context.workspace().bytes());
  const Grid grid{dim3(args.rows, scratch.slices), kThreads};
  context.launch(survey_kernel, grid, args, scratch);
  context.launch(shortlist_kernel, grid, args, scratch);
  for (const Cut cut : {Cut::top_k, Cut::top_p}) {
    for (int shift = kTopShift; shift >= 0; shift -= kDigitBits)
      context.launch(refine_kernel, grid, args, scratch, cut, shift);
  }
  context.launch(draw_kernel, grid, args, scratch);
  if (args.drawn_logits != nullptr) context.launch(report_kernel, {dim3(args.rows), kThreads}, args, scratch);
}

}  // namespace tidepool::cuda
