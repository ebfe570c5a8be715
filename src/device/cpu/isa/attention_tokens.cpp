#include "device/cpu/isa/attention_tokens.h"

namespace tidepool::cpu::TIDEPOOL_ISA {
namespace {

using enum KvType;

struct StoredToken {
  const std::byte* codes;
  const std::byte* scales;
};

StoredToken locate(Plane plane, int offset, const TokenBlock::Place& place) {
  static constexpr std::byte kZeros[2 * kMaxHeadSize] = {};
  if (place.page == nullptr) return {kZeros, kZeros};
  const std::byte* data = place.page + offset;
  return {data + place.token * plane.code_bytes_per_token(),
          data + plane.scales_offset() + 2 * place.token * plane.scales_per_token()};
}

// Pages lie anywhere, so the processor cannot foresee them. Each token asks for its share of the next block's plane.
void prefetch_share(const TokenBlock& block, int offset, Plane plane, int token) {
  const int share = plane.bytes() / kPageTokens;
  if (const std::byte* page = block.next_pages[token / kPageTokens])
    prefetch(page + offset + token % kPageTokens * share, share);
}

// Word `index` of a run of kKvBlock values, from kLanes keys. Each code is moved to the top of its lane, which
// extends its sign, and the scale makes up for that.
template <KvType kType>
void widen_key_word(Ints word, size_t index, Floats scale, float* out) {
  const auto put = [out](size_t value, Floats widened) { store(out + value * kBlockTokens, widened); };
  if constexpr (kType == f16) {
    put(2 * index, high_f16(word << 16));
    put(2 * index + 1, high_f16(word));
  } else if constexpr (kType == q8_0) {
    for (int byte = 0; byte < 4; ++byte)
      put(4 * index + byte, to_floats(word << (24 - 8 * byte) & ~0xffffff) * (scale * 0x1p-24F));
  } else {
    const Ints centred = word ^ ~0x77777777;
    for (int nibble = 0; nibble < 8; ++nibble) {
      put(4 * index + nibble / 2 + nibble % 2 * kKvBlock / 2,
          to_floats(centred << (28 - 4 * nibble) & ~0xfffffff) * (scale * 0x1p-28F));
    }
  }
}

// Keys are transposed as words, while they are still narrow.
template <KvType kType>
void read_keys_as(int head_size, const TokenBlock& block, float* out) {
  constexpr size_t kRunBytes = Plane{kType, kKvBlock}.code_bytes_per_token();
  const size_t runs = head_size / kKvBlock;
  const std::byte* codes[kBlockTokens];
  uint16_t scales[kMaxHeadSize / kKvBlock][kBlockTokens];
  for (int t = 0; t < kBlockTokens; ++t) {
    const StoredToken token = locate({kType, head_size}, 0, block.places[t]);
    prefetch_share(block, 0, {kType, head_size}, t);
    codes[t] = token.codes;
    for (size_t run = 0; kType != f16 && run < runs; ++run) scales[run][t] = load<uint16_t>(token.scales + 2 * run);
  }
  for (int first = 0; first < kBlockTokens; first += kLanes) {
    for (size_t run = 0; run < runs; ++run) {
      const Floats scale = kType == f16 ? Floats{} : load_f16(&scales[run][first]);
      float* to = out + run * kKvBlock * kBlockTokens + first;
      for (size_t word = 0; word < kRunBytes / 4; word += 4) {
        const auto quads = [&](int token) {
          return load_quads([&](int i) { return codes[first + 4 * i + token] + run * kRunBytes + 4 * word; });
        };
        const Ints even[2] = {zip_low(quads(0), quads(2)), zip_high(quads(0), quads(2))};
        const Ints odd[2] = {zip_low(quads(1), quads(3)), zip_high(quads(1), quads(3))};
        for (size_t half = 0; half < 2; ++half) {
          widen_key_word<kType>(zip_low(even[half], odd[half]), word + 2 * half, scale, to);
          widen_key_word<kType>(zip_high(even[half], odd[half]), word + 2 * half + 1, scale, to);
        }
      }
    }
  }
}

template <KvType kType>
void read_values_as(int head_size, int offset, const TokenBlock& block, float* out) {
  constexpr size_t kRunBytes = Plane{kType, kKvBlock}.code_bytes_per_token();
  for (int t = 0; t < kBlockTokens; ++t, out += kValueStride) {
    prefetch_share(block, offset, {kType, head_size}, t);
    auto [codes, scales] = locate({kType, head_size}, offset, block.places[t]);
    for (float* to = out; to != out + head_size; to += kKvBlock, codes += kRunBytes, scales += 2) {
      if constexpr (kType == f16) {
        for (int i = 0; i < kKvBlock; i += kLanes) store(to + i, load_f16(codes + 2 * i));
      } else if constexpr (kType == q8_0) {
        const Floats scale = broadcast_f16(scales);
        for (int i = 0; i < kKvBlock; i += kLanes) store(to + i, to_floats(load_i8(codes + i)) * scale);
      } else {
        const Floats scale = broadcast_f16(scales);
        for (int i = 0; i < kKvBlock / 2; i += kLanes) {
          const Ints bytes = load_i8(codes + i);
          store(to + i, to_floats((bytes & 15) - 8) * scale);
          store(to + i + kKvBlock / 2, to_floats((bytes >> 4 & 15) - 8) * scale);
        }
      }
    }
  }
}

}  // namespace

void read_keys(const AttentionShape& shape, const TokenBlock& block, float* out) {
  const KvType type = shape.key_type;
  const auto read = type == f16 ? read_keys_as<f16> : type == q8_0 ? read_keys_as<q8_0> : read_keys_as<q4_0>;
  read(shape.head_size, block, out);
}

void read_values(const AttentionShape& shape, const TokenBlock& block, float* out) {
  const KvType type = shape.value_type;
  const auto read = type == f16 ? read_values_as<f16> : type == q8_0 ? read_values_as<q8_0> : read_values_as<q4_0>;
  read(shape.head_size, shape.keys().bytes(), block, out);
}

}  // namespace tidepool::cpu::TIDEPOOL_ISA
