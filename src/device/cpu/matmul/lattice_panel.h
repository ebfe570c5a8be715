#pragma once

#include <cstddef>
#include <cstdint>

#include "format/lattice.h"

// How the IQ1 to IQ3 types lie in a panel. Eight values become eight nibbles, in which three bits number a level and
// the fourth is its sign; value i has nibble 2 * (i % 4) + i / 4.
namespace tidepool::cpu {

// Each point as such nibbles, without signs. A point of four values fills the even ones.
const int32_t* nibble_codebook(TensorType type);

// Which of a block's words has the signs of a group of 32: those of its r-th eight values at bit r of each nibble.
// Where the eighth sign follows from the others, the last nibble keeps the file's scale. In IQ2_XS it has the points'
// ninth bits, and the word before has their bytes.
constexpr int sign_word(TensorType type, int group) {
  using enum TensorType;
  return type == iq2_s ? 8 + group : type == iq3_xxs ? 16 + group : type == iq3_s ? 18 + group : 2 * group + 1;
}
constexpr bool stores_eighth_sign(TensorType type) { return type == TensorType::iq2_s || type == TensorType::iq3_s; }

// Brings the words of one of the file's blocks into that form. They lie `stride` bytes apart.
void spread_signs(TensorType type, std::byte* words, size_t stride);

}  // namespace tidepool::cpu
