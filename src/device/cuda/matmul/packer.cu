#include "device/cuda/matmul/packer.cuh"

#include <algorithm>

#include "base/error.h"
#include "device/cuda/matmul/weight_step.cuh"
#include "device/cuda/runtime/half_range.cuh"
#include "format/awq.h"

namespace tidepool::cuda {
namespace {

constexpr size_t kUploadBytes = size_t{16} << 20;

// One group of a row, as the file has it.
struct FileGroup {
  const uint8_t* block;  // for floats, the group's first value
  int index;             // within a block of 256

  __device__ uint32_t half_at(int offset) const { return *reinterpret_cast<const uint16_t*>(block + offset); }

  template <TensorType kType>
  __device__ uint32_t code(int i) const {
    constexpr WeightLayout kLayout = layout_of(kType);
    if constexpr (kType == TensorType::q8_0) {
      return block[2 + i] ^ 0x80;
    } else if constexpr (kLayout.bits < 4) {
      const int low = block[(kLayout.bits == 3 ? 32 : 16) + index / 4 * 32 + i] >> (index % 4 * 2) & 3;
      return kLayout.bits == 3 ? low | (block[i] >> index & 1) << 2 : low;
    } else if constexpr (kLayout.levels) {
      const int first = kType == TensorType::iq4_xs ? 8 + 16 * index : kType == TensorType::mxfp4 ? 1 : 2;
      return block[first + i % 16] >> (i / 16 * 4) & 15;
    } else if constexpr (kType == TensorType::q6_k) {
      const int low = block[index / 4 * 64 + index % 2 * 32 + i] >> (index % 4 / 2 * 4) & 15;
      return low | (block[128 + index / 4 * 32 + i] >> (index % 4 * 2) & 3) << 4;
    } else if constexpr (kLayout.scaling == Scaling::k_affine) {
      const int low = block[(kLayout.bits == 5 ? 48 : 16) + index / 2 * 32 + i] >> (index % 2 * 4) & 15;
      return kLayout.bits == 5 ? low | (block[16 + i] >> index & 1) << 4 : low;
    } else {
      const uint8_t* high = block + (kLayout.has_offset() ? 4 : 2);
      const int low = high[4 * kLayout.high_bits() + i % 16] >> (i / 16 * 4) & 15;
      return kLayout.bits == 5 ? low | (high[i / 8] >> (i % 8) & 1) << 4 : low;
    }
  }

  // Plus 128. Q6_K and Q3_K have one for each 16 of a block's values, and IQ4_XS for each 32.
  template <TensorType kType>
  __device__ uint32_t signed_scale(int i) const {
    if constexpr (kType == TensorType::q6_k) {
      return block[192 + i] ^ 0x80;
    } else if constexpr (kType == TensorType::q3_k) {
      return 96 + ((block[96 + i % 8] >> (i / 8 * 4) & 15) | (block[104 + i % 4] >> (i / 4 * 2) & 3) << 4);
    } else {
      return 96 + ((block[4 + i / 2] >> (i % 2 * 4) & 15) | (half_at(2) >> (2 * i) & 3) << 4);
    }
  }

  template <TensorType kType>
  __device__ auto lattice() const {
    constexpr int kFirst = kType == TensorType::iq1_m ? 0 : 2;
    return lattice_block<kType>([*this](int i) { return half_at(kFirst + 4 * i) | half_at(kFirst + 4 * i + 2) << 16; },
                                nullptr);
  }

  // The 6-bit scale (which = 0) or minimum (which = 1) of any group of a Q4_K or Q5_K block.
  __device__ uint32_t six_bits(int group, int which) const {
    const uint8_t* packed = block + 4;
    if (group < 4) return packed[4 * which + group] & 63;
    return (packed[group + 4] >> (4 * which) & 15) | (packed[4 * which + group - 4] >> 6) << 4;
  }
};

template <TensorType kType>
__device__ void pack_codes(const FileGroup& group, uint32_t* words) {
  constexpr WeightLayout kLayout = layout_of(kType);
  if constexpr (kLayout.scaling == Scaling::none) {
    for (int i = 0; i < kLayout.bits; ++i) words[i] = reinterpret_cast<const uint32_t*>(group.block)[i];
  } else {
    for (int i = 0; i < kGroupColumns; ++i) {
      const uint32_t code = group.code<kType>(i);
      const int run = i / kRunColumns;
      const int pair = i % kRunColumns / 2;
      const int place = place_in_run(i % kRunColumns);
      const int fold = 2 * run + place / 4;
      if constexpr (kLayout.bits == 8) {
        words[fold] |= code << place % 4 * 8;
      } else if constexpr (kLayout.levels) {
        words[run] |= code << 4 * place;
      } else if constexpr (kLayout.bits < 4) {
        words[fold / 4] |= (code & 3) << (place % 4 * 8 + fold % 4 * 2);
        if (kLayout.bits == 3) words[2] |= code >> 2 << (place % 4 * 8 + fold);
      } else {
        words[run] |= (code & 15) << (4 * pair + i % 2 * 16);
        const uint32_t high = code >> 4 << (4 + pair % 2 * 4 + i % 2 * 16);
        if (high != 0) words[kLayout.high_word(run)] |= __funnelshift_l(high, high, kLayout.high_rotation(run, pair));
      }
    }
  }
}

// Returns the spare bits that do not lie among the signs.
template <TensorType kType>
__device__ uint32_t pack_lattice(const FileGroup& group, uint32_t* words) {
  constexpr LatticeLayout kLayout = layout_of(kType).lattice;
  const auto block = group.lattice<kType>();
  const int first_run = group.index * kGroupRuns;
  uint32_t spare = 0;
  for (int i = 0; i < kLayout.points; ++i) {
    const uint32_t point = block.point(group.index * kLayout.points + i);
    words[i / 4] |= (point & 255) << i % 4 * 8;
    spare |= point >> 8 << i * kLayout.high_bits;
  }
  for (int i = 0; i != kLayout.shifts; ++i) spare |= block.shifted_down(first_run + i) << (kLayout.first_shift() + i);
  for (int i = 0; i < kLayout.scales; ++i)
    spare |= block.scale(2 * group.index + i) / 2 << (kLayout.first_scale() + i * kLayout.scale_bits);
  if constexpr (kLayout.signs > 0) {
    uint32_t& signs = words[kLayout.points / 4];
    for (int run = 0; run < kGroupRuns; ++run) {
      for (int i = 0; i < kLayout.signs; ++i)
        signs |= (block.signs(first_run + run) >> i & 1) << (4 * place_in_run(i) + run);
    }
    if (kLayout.bits_among_signs() > 0) signs |= spare << 28;
  }
  return spare >> kLayout.bits_among_signs();
}

// `group` is the lane's group in the step's first slice.
template <TensorType kType>
__device__ void pack_scales(const FileGroup& group, int side, Step<kType>& step) {
  constexpr WeightLayout kLayout = layout_of(kType);
  uint32_t* words = step.lane + kLayout.code_words();
  const auto put = [side](uint32_t& word, uint32_t bits) { word |= bits << (16 * side); };
  if constexpr (kLayout.scaling == Scaling::k_signed) {
    put(step.short_quad[0], group.half_at(kType == TensorType::q6_k ? 208 : 108));
    for (int slice = 0, i = 2 * group.index; slice < 2; ++slice, i += 8)
      put(words[slice], group.signed_scale<kType>(i) | group.signed_scale<kType>(i + 1) << 8);
  } else if constexpr (kLayout.scaling == Scaling::k_group) {
    put(step.short_quad[0], group.half_at(0));
    put(words[0], group.signed_scale<kType>(group.index) | group.signed_scale<kType>(group.index + 4) << 8);
  } else if constexpr (kLayout.scaling == Scaling::k_nibbles) {
    put(step.short_quad[0], group.half_at(80));
    put(step.short_quad[1], group.half_at(82) ^ 0x8000);
    for (int slice = 0; slice < 2; ++slice) put(words[slice], group.half_at(8 * slice + 2 * group.index));
  } else if constexpr (kLayout.scaling == Scaling::lattice) {
    put(step.short_quad[0], kType == TensorType::iq1_m ? group.lattice<kType>().spread_factor() : group.half_at(0));
  } else if constexpr (kType == TensorType::mxfp4) {
    put(words[0], pack_halves(ldexpf(1, group.block[0] - 128), 0));
  } else if constexpr (kLayout.scaling == Scaling::k_affine) {
    put(step.quad[0], group.half_at(0));
    put(step.quad[1], group.half_at(2) ^ 0x8000);  // minima are subtracted
    for (int t = 0; t < kQuadLanes; ++t)
      put(step.quad[2 + t / 2], (group.six_bits(4 + t, 1) | group.six_bits(4 + t, 0) >> 4 << 6) << (t % 2 * 8));
    const int t = group.index;
    put(words[0], group.six_bits(t, 0) | group.six_bits(t, 1) << 6 | (group.six_bits(4 + t, 0) & 15) << 12);
  } else if constexpr (kLayout.scaling != Scaling::none) {
    put(words[0], group.half_at(0));
    if constexpr (kLayout.has_offset()) put(words[1], group.half_at(2));
  }
}

struct Largest {
  float factor;  // of a quantised group
  float weight;  // in f32 or bf16
};

template <TensorType kType>
__device__ void pack_step(Step<kType> step, const TensorView& file, const TypeInfo& info, std::byte* out,
                          Largest* largest) {
  constexpr WeightLayout kLayout = layout_of(kType);
  int index = 0;
  if (!find_step(kLayout, file.columns, index)) return;
  for (int side = 0; side < 2; ++side) {
    for (int slice = 0; slice < kLayout.slices(); ++slice) {
      const int64_t row = blockIdx.x * kTileRows + side * kQuads + quad_index();
      const int column = index * kLayout.columns() + slice * kSliceColumns + quad_lane() * kGroupColumns;
      if (row >= file.rows || column >= file.columns) continue;
      const int64_t block = (row * file.columns + column) / info.block_values;
      const FileGroup group{reinterpret_cast<const uint8_t*>(file.data) + block * info.block_bytes,
                            slice * kQuadLanes + quad_lane()};
      uint32_t* words = step.lane + (2 * slice + side) * kLayout.bits;
      if constexpr (kLayout.scaling == Scaling::lattice) {
        uint32_t spare = pack_lattice<kType>(group, words);
        for (int i = kLayout.code_words(); i < kLayout.lane_words(); ++i, spare >>= 8)
          step.lane[i] |= (spare & 255) << 8 * (2 * side + slice);
      } else {
        pack_codes<kType>(group, words);
      }
      if (slice == 0) pack_scales(group, side, step);
    }
  }
  step.store(out + blockIdx.x * kLayout.tile_bytes(file.columns) + index * kLayout.step_bytes());
  float own = 0;
#pragma unroll
  for (int run = 0; run < step.kRuns; ++run) {
    if constexpr (kLayout.scaling != Scaling::none) {
      const float2 sides = __half22float2(__habs2(step.factors(run)));
      own = fmaxf(own, fmaxf(sides.x, sides.y));
    } else if constexpr (kType != TensorType::f16) {
#pragma unroll
      for (int i = 0; i < kRunColumns; ++i) {
        const float2 pair = step.floats(run, i % 2, i / 2);
        own = fmaxf(own, fmaxf(fabsf(pair.x), fabsf(pair.y)));
      }
    }
  }
  float* so_far = kLayout.scaling != Scaling::none ? &largest->factor : &largest->weight;
  if (own = warp_max(own); lane_index() == 0 && own > *so_far) raise_magnitude(so_far, own);
}

__global__ void pack_kernel(TensorView file, TypeInfo info, std::byte* out, Largest* largest) {
  wait_for_earlier_kernels();
  with_step(file.type, [&](auto step) { pack_step(step, file, info, out, largest); });
}

}  // namespace

size_t packed_bytes(const TensorView& tensor) {
  constexpr size_t kAllocationGrain = 512;
  return round_up(ceil_div(tensor.rows, kTileRows) * layout_of(tensor.type).tile_bytes(tensor.columns),
                  kAllocationGrain);
}

Packer::Packer(const Context& context) : context_(context), largest_(context.allocate(sizeof(Largest))) {
  TIDEPOOL_CUDA_CHECK(cudaMemsetAsync(largest_.data(), 0, sizeof(Largest), context.stream()));
}

void Packer::pack(const TensorView& tensor, std::byte* out) const {
  std::vector<std::byte> storage;
  const TensorView part = in_blocks(tensor, storage, context_.host_threads());
  const int batch = std::max(static_cast<int>(kUploadBytes / part.row_bytes()) / kTileRows, 1) * kTileRows;
  const Buffer staging = context_.allocate(std::min(batch, part.rows) * part.row_bytes());
  for (int row = 0; row < part.rows; row += batch) {
    const TensorView rows{part.type, std::min(batch, part.rows - row), part.columns, staging.data()};
    TIDEPOOL_CUDA_CHECK(
        cudaMemcpyAsync(staging.data(), part.row(row), rows.bytes(), cudaMemcpyDefault, context_.stream()));
    context_.launch(pack_kernel, step_grid(ceil_div(rows.rows, kTileRows), part.type, part.columns), rows,
                    type_info(part.type), out + row / kTileRows * layout_of(part.type).tile_bytes(part.columns),
                    largest_.data<Largest>());
  }
}

float Packer::finish() const {
  constexpr float kLargestHalf = 65504;
  const Largest largest = read_back(context_, largest_.data<Largest>(), 1)[0];
  if (std::max(largest.factor, largest.weight) > kLargestHalf)
    fail("the model has a weight beyond {}, which a GPU's f16 cannot hold; use --device cpu", kLargestHalf);
  return largest.factor;
}

}  // namespace tidepool::cuda
