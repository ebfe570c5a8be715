#include "device/cpu/isa/attention_tokens.h"

#include <utility>

namespace tidepool::cpu::TIDEPOOL_ISA {
namespace {

using enum KvType;

struct StoredToken {
  const std::byte* codes;
  const std::byte* tops;
  const std::byte* scales;
};

StoredToken locate(Plane plane, int offset, const TokenBlock::Place& place) {
  static constexpr std::byte kZeros[2 * kMaxHeadSize] = {};
  if (place.page == nullptr) return {kZeros, kZeros, kZeros};
  const std::byte* data = place.page + offset;
  return {data + place.token * plane.code_bytes_per_token(),
          data + plane.tops_offset() + place.token * plane.top_bytes_per_token(),
          data + plane.scales_offset() + 2 * place.token * plane.scales_per_token()};
}

// Pages lie anywhere, so the processor cannot foresee them. Each token asks for its share of the next block's plane.
void prefetch_share(const TokenBlock& block, int offset, int plane_bytes, int token) {
  const int share = plane_bytes / kPageTokens;
  if (const std::byte* page = block.next_pages[token / kPageTokens])
    prefetch(page + offset + token % kPageTokens * share, share);
}

// What goes with the codes of a run of kKvBlock values, in each lane.
struct Factors {
  Floats scale;
  Floats minimum;
  Ints tops;
};

// From the low bits of codes, and top bits that are at `shift` in their words.
template <KvType kType>
Floats widen_codes(Ints low, auto shift, const Factors& factors) {
  constexpr KvCodec kCodec = codec_of(kType);
  const Ints top = kCodec.top_bits == 0 ? Ints{} : factors.tops >> shift & 1;
  if constexpr (kCodec.scaling == KvScaling::norm) {
    const Ints levels =
        top != 0 ? broadcast(static_cast<int32_t>(kTq3Table >> 32)) : broadcast(static_cast<int32_t>(kTq3Table));
    return to_floats(levels << (24 - 8 * low) >> 24) * factors.scale;
  } else if constexpr (kCodec.scaling == KvScaling::range) {
    return fma(to_floats(low | top << 4), factors.scale, factors.minimum);
  } else {
    return to_floats((low | top << 4) - (8 << kCodec.top_bits)) * factors.scale;
  }
}

constexpr int top_shift(int value) { return value % 8 * 4 + value / 8; }

// Word `index` of a run of kKvBlock values, from kLanes keys. A code of q8_0 or q4_0 is moved to the top of its lane,
// which extends its sign, and the scale makes up for that.
template <KvType kType>
void widen_key_word(Ints word, int index, const Factors& factors, float* out) {
  const auto put = [out](size_t value, Floats widened) { store(out + value * kBlockTokens, widened); };
  if constexpr (kType == f16) {
    put(2 * index, high_f16(word << 16));
    put(2 * index + 1, high_f16(word));
  } else if constexpr (kType == bf16) {
    put(2 * index, Floats(word << 16));
    put(2 * index + 1, Floats(word & ~0xffff));
  } else if constexpr (kType == q8_0) {
    for (int byte = 0; byte < 4; ++byte)
      put(4 * index + byte, to_floats(word << (24 - 8 * byte) & ~0xffffff) * (factors.scale * 0x1p-24F));
  } else if constexpr (kType == tq3_0) {
    for (int pair = 0; pair < 16; ++pair) {
      const int value = 16 * index + pair % 2 * 8 + pair / 2;
      put(value, widen_codes<kType>(word >> 2 * pair & 3, top_shift(value), factors));
    }
  } else {
    for (int nibble = 0; nibble < 8; ++nibble) {
      const int value = 4 * index + nibble / 2 + nibble % 2 * kKvBlock / 2;
      if constexpr (kType == q4_0) {
        put(value, to_floats((word ^ ~0x77777777) << (28 - 4 * nibble) & ~0xfffffff) * (factors.scale * 0x1p-28F));
      } else {
        put(value, widen_codes<kType>(word >> 4 * nibble & 15, top_shift(value), factors));
      }
    }
  }
}

// Keys are transposed as words, while they are still narrow.
template <KvType kType>
void read_keys_as(int head_size, const TokenBlock& block, float* out) {
  constexpr KvCodec kCodec = codec_of(kType);
  constexpr int kRunWords = kCodec.code_bits;
  const Plane plane{kType, head_size};
  const int runs = head_size / kKvBlock;
  const std::byte* codes[kBlockTokens];
  uint32_t tops[kMaxHeadSize / kKvBlock][kBlockTokens];
  uint16_t scales[kMaxScales][kBlockTokens];
  for (int t = 0; t < kBlockTokens; ++t) {
    const StoredToken token = locate(plane, 0, block.places[t]);
    prefetch_share(block, 0, plane.bytes(), t);
    codes[t] = token.codes;
    for (int run = 0; run < runs * kCodec.top_bits; ++run) tops[run][t] = load<uint32_t>(token.tops + 4 * run);
    for (int i = 0; i < plane.scales_per_token(); ++i) scales[i][t] = load<uint16_t>(token.scales + 2 * i);
  }
  for (int first = 0; first < kBlockTokens; first += kLanes) {
    for (int run = 0; run < runs; ++run) {
      const int scale = plane.first_scale(run * kKvBlock);
      const Factors factors{kCodec.scaling == KvScaling::none ? Floats{} : load_f16(&scales[scale][first]),
                            kCodec.scaling == KvScaling::range ? load_f16(&scales[scale + 1][first]) : Floats{},
                            kCodec.top_bits == 0 ? Ints{} : load<Ints>(&tops[run][first])};
      float* to = out + run * kKvBlock * kBlockTokens + first;
      // A run of two words is read with the two after it, which are still within the plane.
      for (int word = 0; word < kRunWords; word += 4) {
        const auto quads = [&](int token) {
          return load_quads([&](int i) { return codes[first + 4 * i + token] + 4 * (run * kRunWords + word); });
        };
        const Ints even[2] = {zip_low(quads(0), quads(2)), zip_high(quads(0), quads(2))};
        const Ints odd[2] = {zip_low(quads(1), quads(3)), zip_high(quads(1), quads(3))};
        for (int half = 0; half < (kRunWords > 2 ? 2 : 1); ++half) {
          widen_key_word<kType>(zip_low(even[half], odd[half]), word + 2 * half, factors, to);
          widen_key_word<kType>(zip_high(even[half], odd[half]), word + 2 * half + 1, factors, to);
        }
      }
    }
  }
}

// top_shift() of the kLanes values from `first` on.
Ints top_shifts(int first) {
  Ints shifts;
  for (int lane = 0; lane < kLanes; ++lane) shifts[lane] = top_shift(first + lane);
  return shifts;
}

// One run of kKvBlock values of one token.
template <KvType kType>
void widen_value_run(const StoredToken& run, float* out) {
  constexpr KvCodec kCodec = codec_of(kType);
  const Factors factors{kCodec.scaling == KvScaling::none ? Floats{} : broadcast_f16(run.scales),
                        kCodec.scaling == KvScaling::range ? broadcast_f16(run.scales + 2) : Floats{},
                        kCodec.top_bits == 0 ? Ints{} : broadcast(load<int32_t>(run.tops))};
#pragma GCC unroll 8
  for (int i = 0; i < kKvBlock; i += kLanes) {
    if constexpr (kType == f16) {
      store(out + i, load_f16(run.codes + 2 * i));
    } else if constexpr (kType == bf16) {
      using Halves = uint16_t __attribute__((vector_size(kLanes * 2)));
      store(out + i, __builtin_convertvector(load<Halves>(run.codes + 2 * i), Ints) << 16);
    } else if constexpr (kType == q8_0) {
      store(out + i, to_floats(load_i8(run.codes + i)) * factors.scale);
    } else if constexpr (kType == tq3_0) {
      const Ints shifts = top_shifts(i);
      const Ints word = broadcast(load<int32_t>(run.codes + i / 16 * 4));
      store(out + i, widen_codes<kType>(word >> ((shifts & ~3) + (shifts & 1) * 2) & 3, shifts, factors));
    } else {
      store(out + i, widen_codes<kType>(load_i8(run.codes + i % 16) >> i / 16 * 4 & 15, top_shifts(i), factors));
    }
  }
}

template <KvType kType>
void read_values_as(int head_size, int offset, const TokenBlock& block, float* out) {
  const Plane plane{kType, head_size};
  for (int t = 0; t < kBlockTokens; ++t, out += kValueStride) {
    prefetch_share(block, offset, plane.bytes(), t);
    const StoredToken token = locate(plane, offset, block.places[t]);
    for (int run = 0; run < head_size / kKvBlock; ++run) {
      widen_value_run<kType>({token.codes + 4 * run * codec_of(kType).code_bits, token.tops + 4 * run,
                              token.scales + 2 * plane.first_scale(run * kKvBlock)},
                             out + run * kKvBlock);
    }
  }
}

struct Readers {
  decltype(&read_keys_as<f16>) keys;
  decltype(&read_values_as<f16>) values;
};

template <int... kTypes>
Readers readers_of(KvType type, std::integer_sequence<int, kTypes...> /*all*/) {
  static constexpr Readers kReaders[] = {{read_keys_as<KvType{kTypes}>, read_values_as<KvType{kTypes}>}...};
  return kReaders[static_cast<int>(type)];
}

constexpr std::make_integer_sequence<int, kKvTypes> kAllTypes;

}  // namespace

void read_keys(const AttentionShape& shape, const TokenBlock& block, float* out) {
  readers_of(shape.key_type, kAllTypes).keys(shape.head_size, block, out);
}

void read_values(const AttentionShape& shape, const TokenBlock& block, float* out) {
  readers_of(shape.value_type, kAllTypes).values(shape.head_size, shape.keys().bytes(), block, out);
}

void widen_block(const AttentionShape& shape, const TokenBlock& block, WideBlock& out) {
  alignas(64) float stored[kBlockTokens * kValueStride];
  read_keys(shape, block, stored);
  for (int t = 0; t < kBlockTokens; ++t) {
    for (int i = 0; i < shape.head_size; ++i) out.keys[t][i] = stored[i * kBlockTokens + t];
  }
  read_values(shape, block, stored);
  for (int t = 0; t < kBlockTokens; ++t)
    std::memcpy(out.values[t], stored + t * kValueStride, shape.head_size * sizeof(float));
}

}  // namespace tidepool::cpu::TIDEPOOL_ISA
