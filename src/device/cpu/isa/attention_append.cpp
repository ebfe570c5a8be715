#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <numbers>

#include "device/cpu/attention/attention_kernels.h"
#include "device/cpu/isa/simd.h"

namespace tidepool::cpu::TIDEPOOL_ISA {
namespace {

struct Angles {
  float cos[kMaxHeadSize / 2];
  float sin[kMaxHeadSize / 2];
};

struct RotationSigns {
  float values[kMaxHeadSize]{};

  constexpr RotationSigns() {
    for (int i = 0; i < kMaxHeadSize; ++i) values[i] = rotation_flips(i) ? -1 : 1;
  }
};

Angles angles_at(const Rope& rope, int position) {
  Angles angles;
  for (int j = 0; j < rope.dimensions / 2; ++j) {
    const double turns = rope.turns[j] * position;
    const auto radians = static_cast<float>((turns - std::rint(turns)) * 2 * std::numbers::pi);
    angles.cos[j] = cosf(radians) * rope.magnitude;
    angles.sin[j] = sinf(radians) * rope.magnitude;
  }
  return angles;
}

template <bool kAdjacent>
void turn_pairs(const Angles& angles, int pairs, float* head) {
  for (int j = 0; j < pairs; ++j) {
    float& a = head[kAdjacent ? 2 * j : j];
    float& b = head[kAdjacent ? 2 * j + 1 : j + pairs];
    const float turned = a * angles.cos[j] - b * angles.sin[j];
    b = a * angles.sin[j] + b * angles.cos[j];
    a = turned;
  }
}

// Every pass pairs neighbours and writes sums and differences half a run apart, which ends in the natural order.
template <int kSize>
void hadamard(float* run) {
  constexpr size_t kVectors = kSize / kLanes;
  auto values = load<std::array<Floats, kVectors>>(run);
  for (int pass = 1; pass < kSize; pass *= 2) {
    const auto last = values;
#pragma GCC unroll 16
    for (size_t i = 0; i < kVectors / 2; ++i) {
      const Floats even = every_second<0>(last[2 * i], last[2 * i + 1]);
      const Floats odd = every_second<1>(last[2 * i], last[2 * i + 1]);
      values[i] = even + odd;
      values[i + kVectors / 2] = even - odd;
    }
  }
  store(run, values);
}

void flip_and_scale(int size, float scale, float* head) {
  static constexpr RotationSigns kSigns;
  scale /= sqrtf(static_cast<float>(rotation_size(size)));
  for (int i = 0; i < size; ++i) head[i] *= kSigns.values[i] * scale;
}

void transform_runs(int size, float* head) {
  const int run = rotation_size(size);
  for (int i = 0; i < size; i += run) (run == 64 ? hadamard<64> : hadamard<128>)(head + i);
}

void rotate(int size, float scale, float* head) {
  flip_and_scale(size, scale, head);
  transform_runs(size, head);
}

float inverse_rms(const float* head, int size, float epsilon) {
  Floats squares{};
  for (int i = 0; i < size; i += kLanes) squares = fma(load(head + i), load(head + i), squares);
  return 1 / sqrtf(reduce_sum(squares) / static_cast<float>(size) + epsilon);
}

void prepare_head(const AppendArgs& args, const Angles& angles, const float* in, const float* norm, const float* offset,
                  float scale, float* out) {
  const int size = args.kv.shape.head_size;
  std::memcpy(out, in, size * sizeof(float));
  if (norm != nullptr) {
    const float inverse = inverse_rms(in, size, args.epsilon);
    for (int i = 0; i < size; ++i) out[i] *= inverse * norm[i];
  }
  (args.rope.adjacent ? turn_pairs<true> : turn_pairs<false>)(angles, args.rope.dimensions / 2, out);
  for (int i = 0; i < size && offset != nullptr; ++i) out[i] -= offset[i];
  rotate(size, scale, out);
}

uint16_t saturated_f16(float value) { return to_f16(value > 65504 ? 65504 : value < -65504 ? -65504 : value); }

// A block's codes, a byte each, and its scales.
void quantise_to_steps(KvCodec codec, const float* values, uint8_t* codes, float* scales) {
  const int steps = 1 << (codec.code_bits + codec.top_bits);
  const int zero = codec.scaling == KvScaling::extreme ? steps / 2 : 0;
  const auto largest = [values](auto of) {
    Floats peaks = broadcast(-INFINITY);
    for (int i = 0; i < kKvBlock; i += kLanes) peaks = max(of(load(values + i)), peaks);
    return reduce_max(peaks);
  };
  float minimum = 0;
  if (codec.scaling == KvScaling::range) {
    scales[1] = minimum = -largest(std::negate());
    scales[0] = (largest(std::identity()) - minimum) / static_cast<float>(steps - 1);
  } else if (const float magnitude = largest(abs); codec.scaling == KvScaling::magnitude) {
    scales[0] = magnitude / 127;
  } else {
    const float* extreme = std::find_if(values, values + kKvBlock - 1, [&](float x) { return fabsf(x) == magnitude; });
    scales[0] = *extreme / static_cast<float>(-zero);
  }
  const float inverse = scales[0] != 0 ? 1 / scales[0] : 0;
  for (int i = 0; i < kKvBlock; ++i) {
    const int code = static_cast<int>((values[i] - minimum) * inverse + 0x1.8p23F - 0x1.8p23F) + zero;
    codes[i] = static_cast<uint8_t>(code < steps ? code : steps - 1);
  }
}

// The same for a run of the rotation.
void quantise_to_levels(int run, const float* values, uint8_t* codes, float* scale) {
  const float norm = sqrtf(sum_of_squares(values, run));
  const float gain = norm > 0 ? kTq3Deviation * sqrtf(static_cast<float>(run)) / norm : 0;
  for (int i = 0; i < run; ++i) codes[i] = static_cast<uint8_t>(tq3_code(values[i] * gain));
  int level_squares = 0;
  for (int i = 0; i < run; ++i) level_squares += tq3_level(codes[i]) * tq3_level(codes[i]);
  *scale = norm / sqrtf(static_cast<float>(level_squares));
}

void pack_block(KvCodec codec, const uint8_t* codes, std::byte* out, std::byte* tops) {
  // Some bits of each code of an octet, a nibble apart.
  const auto spread = [codes](int octet, int first_bit, uint32_t mask) {
    uint32_t word = 0;
    for (int j = 0; j < 8; ++j) word |= (codes[8 * octet + j] >> first_bit & mask) << 4 * j;
    return word;
  };
  if (codec.code_bits == 8) {
    std::memcpy(out, codes, kKvBlock);
  } else if (codec.code_bits == 4) {
    for (int j = 0; j < kKvBlock / 2; ++j)
      out[j] = static_cast<std::byte>((codes[j] & 15) | codes[j + kKvBlock / 2] << 4);
  } else {
    for (int k = 0; k < 4; k += 2) store(out + 2 * k, spread(k, 0, 3) | spread(k + 1, 0, 3) << 2);
  }
  if (codec.top_bits == 0) return;
  uint32_t word = 0;
  for (int k = 0; k < 4; ++k) word |= spread(k, codec.code_bits, 1) << k;
  store(tops, word);
}

void store_token(Plane plane, std::byte* data, int token, const float* values) {
  const KvCodec codec = codec_of(plane.type);
  std::byte* out = data + token * plane.code_bytes_per_token();
  if (codec.scaling == KvScaling::none) {
    for (int i = 0; i < plane.head_size; ++i)
      store(out + 2 * i, plane.type == KvType::f16 ? saturated_f16(values[i]) : float_to_bf16(values[i]));
    return;
  }
  uint8_t codes[kMaxHeadSize];
  float scales[kMaxScales];
  const int sharing = codec.scaling == KvScaling::norm ? rotation_size(plane.head_size) : kKvBlock;
  for (int i = 0; i < plane.head_size; i += sharing) {
    if (codec.scaling == KvScaling::norm) {
      quantise_to_levels(sharing, values + i, codes + i, scales + plane.first_scale(i));
    } else {
      quantise_to_steps(codec, values + i, codes + i, scales + plane.first_scale(i));
    }
  }
  std::byte* tops = data + plane.tops_offset() + token * plane.top_bytes_per_token();
  for (int i = 0; i < plane.head_size; i += kKvBlock)
    pack_block(codec, codes + i, out + i / 8 * codec.code_bits, tops + i / 8);
  const int count = plane.scales_per_token();
  for (int i = 0; i < count; ++i)
    store(data + plane.scales_offset() + 2 * (token * count + i), saturated_f16(scales[i]));
}

}  // namespace

void rotate_back(int head_size, float* head) {
  transform_runs(head_size, head);
  flip_and_scale(head_size, 1, head);
}

void append_row(const AppendArgs& args, int row) {
  const AttentionShape& shape = args.kv.shape;
  const int size = shape.head_size;
  const Span& span = args.batch.spans[args.batch.rows[row].span];
  const int page = (span.start + row - span.first_row) / kPageTokens;
  const int token = (span.start + row - span.first_row) % kPageTokens;
  const Projections& layout = args.projections;
  const float* in = layout.data + static_cast<size_t>(row) * layout.row_size(shape);
  const Angles angles = angles_at(args.rope, args.batch.rows[row].position);

  for (int head = 0; head < shape.heads; ++head) {
    float* query = args.queries + (static_cast<size_t>(row) * shape.heads + head) * size;
    prepare_head(args, angles, in + head * layout.query_stride(shape), args.query_norm, nullptr, args.score_scale,
                 query);
  }
  for (int head = 0; head < shape.kv_heads; ++head) {
    const float* offset = args.key_offset != nullptr ? args.key_offset + head * size : nullptr;
    float key[kMaxHeadSize];
    prepare_head(args, angles, in + layout.keys_offset(shape) + head * size, args.key_norm, offset, 1, key);
    std::byte* backing = page_backing(args.kv, span.sequence, head, page);
    store_token(shape.keys(), backing, token, key);
    float value[kMaxHeadSize];
    std::memcpy(value, in + layout.values_offset(shape) + head * size, size * sizeof(float));
    if (args.norms_values) {
      const float inverse = inverse_rms(value, size, args.epsilon);
      for (int i = 0; i < size; ++i) value[i] *= inverse;
    }
    if (shape.rotates_values()) rotate(size, 1, value);
    store_token(shape.values(), backing + shape.keys().bytes(), token, value);
  }
}

}  // namespace tidepool::cpu::TIDEPOOL_ISA
