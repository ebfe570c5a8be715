#include <cmath>
#include <numbers>

#include "device/cpu/attention_kernels.h"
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
  for (int pass = 1; pass < kSize; pass *= 2) {
    float next[kSize];
    for (size_t i = 0; i < kSize / 2; ++i) {
      next[i] = run[2 * i] + run[2 * i + 1];
      next[i + kSize / 2] = run[2 * i] - run[2 * i + 1];
    }
    std::memcpy(run, next, sizeof next);
  }
}

void prepare_head(const AppendArgs& args, const Angles& angles, const float* in, const float* norm, const float* offset,
                  float scale, float* out) {
  static constexpr RotationSigns kSigns;
  const int size = args.kv.shape.head_size;
  std::memcpy(out, in, size * sizeof(float));
  if (norm != nullptr) {
    Floats squares{};
    for (int i = 0; i < size; i += kLanes) squares = fma(load(in + i), load(in + i), squares);
    const float inverse = 1 / sqrtf(reduce_sum(squares) / static_cast<float>(size) + args.epsilon);
    for (int i = 0; i < size; ++i) out[i] *= inverse * norm[i];
  }
  (args.rope.adjacent ? turn_pairs<true> : turn_pairs<false>)(angles, args.rope.dimensions / 2, out);
  for (int i = 0; i < size && offset != nullptr; ++i) out[i] -= offset[i];
  const int run = rotation_size(size);
  scale /= sqrtf(static_cast<float>(run));
  for (int i = 0; i < size; ++i) out[i] *= kSigns.values[i] * scale;
  for (int i = 0; i < size; i += run) (run == 64 ? hadamard<64> : hadamard<128>)(out + i);
}

uint16_t saturated_f16(float value) { return to_f16(value > 65504 ? 65504 : value < -65504 ? -65504 : value); }

// Returns the block's scale.
float quantize_block(KvType type, const float* values, uint8_t* codes) {
  float extreme = 0;
  for (int i = 0; i < kKvBlock; ++i) extreme = fabsf(values[i]) > fabsf(extreme) ? values[i] : extreme;
  const float scale = type == KvType::q8_0 ? fabsf(extreme) / 127 : extreme / -8;
  const float inverse = scale != 0 ? 1 / scale : 0;
  int rounded[kKvBlock];
  for (int i = 0; i < kKvBlock; ++i) rounded[i] = static_cast<int>(values[i] * inverse + 0x1.8p23F - 0x1.8p23F);
  if (type == KvType::q8_0) {
    for (int i = 0; i < kKvBlock; ++i) codes[i] = static_cast<uint8_t>(rounded[i]);
  } else {
    const auto nibble = [&](int i) { return rounded[i] > 7 ? 15 : rounded[i] + 8; };
    for (int i = 0; i < kKvBlock / 2; ++i) codes[i] = static_cast<uint8_t>(nibble(i) | nibble(i + kKvBlock / 2) << 4);
  }
  return scale;
}

void store_token(Plane plane, std::byte* data, int token, const float* values) {
  auto* codes = reinterpret_cast<uint8_t*>(data) + token * plane.code_bytes_per_token();
  if (plane.type == KvType::f16) {
    for (int i = 0; i < plane.head_size; ++i) store(codes + 2 * i, saturated_f16(values[i]));
    return;
  }
  const int blocks = plane.scales_per_token();
  for (int b = 0; b < blocks; ++b) {
    const float scale =
        quantize_block(plane.type, values + b * kKvBlock, codes + b * plane.code_bytes_per_token() / blocks);
    store(data + plane.scales_offset() + 2 * (token * blocks + b), saturated_f16(scale));
  }
}

void store_code(const AttentionShape& shape, const float* key, float magnitude, uint8_t* code) {
  for (int first = 0; first < shape.code_bits(); first += 8) {
    const bool second = first >= shape.head_size;
    const float* values = key + (second ? first - shape.head_size : first);
    int bits = 0;
    for (int i = 0; i < 8; ++i)
      bits |= static_cast<int>((second ? index_residual(values[i], magnitude) : values[i]) > 0) << i;
    code[first / 8] = static_cast<uint8_t>(bits);
  }
}

float mean_magnitude(const float* values, int size) {
  Floats sums{};
  for (int i = 0; i < size; i += kLanes) sums += max(load(values + i), -load(values + i));
  return reduce_sum(sums) / static_cast<float>(size);
}

}  // namespace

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
    std::byte* home = page_home(args.kv, span.sequence, head, page);
    store_token(shape.keys(), home, token, key);
    store_token(shape.values(), home + shape.keys().bytes(), token, in + layout.values_offset(shape) + head * size);
    const float magnitude = mean_magnitude(key, size);
    if (args.kv.index != nullptr) {
      store_code(shape, key, magnitude, page_codes(args.kv, span.sequence, head, page) + token * shape.code_bytes());
    }
    if (row < args.batch.generated_rows && args.key_magnitudes != nullptr) {
      args.key_magnitudes[row * shape.kv_heads + head] = magnitude;
    }
  }
}

}  // namespace tidepool::cpu::TIDEPOOL_ISA
