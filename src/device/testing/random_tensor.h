#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <vector>

#include "base/half.h"
#include "format/tensor.h"

namespace tidepool::testing {

// Quick enough for gigabytes, and the same with every standard library.
class Noise {
 public:
  explicit Noise(uint64_t seed) : state_(seed * 0x9e3779b97f4a7c15ULL + 0x2545f4914f6cdd1dULL) {}

  uint64_t bits() {
    state_ ^= state_ << 13;
    state_ ^= state_ >> 7;
    return state_ ^= state_ << 17;
  }
  float uniform(float low, float high) { return low + (high - low) * static_cast<float>(bits() >> 40) * 0x1p-24F; }

  // The sum of four uniform numbers: mean 0, deviation 1.
  float bell() {
    const uint64_t x = bits();
    const auto sum = static_cast<float>((x & 0xffff) + (x >> 16 & 0xffff) + (x >> 32 & 0xffff) + (x >> 48));
    return (sum - 131070.0F) / 37837.0F;
  }
  std::vector<float> bells(size_t count, float deviation = 1, float mean = 0) {
    std::vector<float> values(count);
    for (float& value : values) value = mean + deviation * bell();
    return values;
  }

 private:
  uint64_t state_;
};

// Valid blocks with random codes and scales, whose values have mean 0 and a deviation near 1 / sqrt(columns).
class RandomTensor {
 public:
  // With `largest_codes` every bit but those of the f16 factors is set, to provoke overflow in integer sums.
  RandomTensor(TensorType type, int rows, int columns, uint64_t seed, bool largest_codes = false, float size = 1)
      : shape_{type, rows, columns}, words_(shape_.bytes() / sizeof(uint64_t) + 1) {
    Noise noise(seed);
    const uint64_t largest = type == TensorType::q8_0 ? 0x8080808080808080ULL : ~uint64_t{0};
    for (uint64_t& word : words_) word = largest_codes ? largest : noise.bits();
    const float deviation = size / std::sqrt(static_cast<float>(columns));
    const size_t block_bytes = type_info(type).block_bytes;
    for (size_t block = 0, end = shape_.bytes(); block < end; block += block_bytes) finish(block, deviation, noise);
  }

  TensorView view() const {
    return {shape_.type, shape_.rows, shape_.columns, reinterpret_cast<const std::byte*>(words_.data())};
  }

 private:
  template <typename T>
  void put(size_t offset, T value) {
    std::memcpy(reinterpret_cast<std::byte*>(words_.data()) + offset, &value, sizeof value);
  }

  // IQ1_M has a nibble of its factor at the top of each of its last four halves.
  void scatter(size_t block, uint16_t factor) {
    auto* bytes = reinterpret_cast<uint8_t*>(words_.data()) + block;
    for (int i = 0; i < 4; ++i)
      bytes[49 + 2 * i] = static_cast<uint8_t>((bytes[49 + 2 * i] & 15) | factor >> 4 * i << 4);
  }

  void finish(size_t block, float deviation, Noise& noise) {
    // `spread` is the deviation of the integers that the factor multiplies.
    const auto centred = [&](size_t offset, float spread) {
      const float sign = (noise.bits() & 1) != 0 ? 1 : -1;
      put(block + offset, float_to_f16(sign * noise.uniform(0.5F, 1.5F) * deviation / spread));
    };
    const auto shifted = [&](float spread, float shift, size_t offset = 0) {
      const float factor = noise.uniform(0.5F, 1.5F) * deviation / spread;
      put(block + offset, float_to_f16(factor));
      put(block + offset + 2, float_to_f16(factor * shift * noise.uniform(0.9F, 1.1F)));
    };
    switch (shape_.type) {
      case TensorType::f32:
        return put(block, deviation * noise.bell());
      case TensorType::f16:
        return put(block, float_to_f16(deviation * noise.bell()));
      case TensorType::bf16:
        return put(block, float_to_bf16(deviation * noise.bell()));
      case TensorType::q8_0:
        return centred(0, 74);
      case TensorType::q6_k:
        return centred(208, 1367);
      case TensorType::q5_0:
        return centred(0, 9.2F);
      case TensorType::q4_0:
        return centred(0, 4.6F);
      case TensorType::q5_k:
        return shifted(527, 15.5F);
      case TensorType::q4_k:
        return shifted(258, 7.5F);
      case TensorType::q5_1:
        return shifted(9.2F, -15.5F);
      case TensorType::q4_1:
        return shifted(4.6F, -7.5F);
      case TensorType::q3_k:
        return centred(108, 43);
      case TensorType::q2_k:
        return shifted(13.9F, 1.5F, 80);
      case TensorType::iq4_nl:
        return centred(0, 68);
      case TensorType::iq4_xs:
        return centred(0, 1260);
      case TensorType::iq3_s:
      case TensorType::iq3_xxs:
        return centred(0, 150);
      case TensorType::iq2_s:
      case TensorType::iq2_xs:
      case TensorType::iq2_xxs:
        return centred(0, 55);
      case TensorType::iq1_s:
        return centred(0, 7);
      case TensorType::iq1_m:
        return scatter(block, float_to_f16(noise.uniform(0.5F, 1.5F) * deviation / 7));
      case TensorType::mxfp4:
        return put(block,
                   static_cast<uint8_t>(128 + std::lround(std::log2(noise.uniform(0.5F, 1.5F) * deviation / 5.9F))));
    }
  }

  TensorView shape_;
  std::vector<uint64_t> words_;
};

}  // namespace tidepool::testing
