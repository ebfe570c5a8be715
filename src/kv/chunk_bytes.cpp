#include "kv/chunk_bytes.h"

namespace tidepool {
namespace {

// In a run whose codes were made with `index_bits`, or that has none if this is zero.
size_t packed_size(const ChunkBytes::Part& part, int index_bits) {
  if (!part.codes_of) return part.bytes.size();
  const AttentionShape& shape = part.codes_of->shape;
  const size_t values = static_cast<size_t>(shape.kv_heads) * kChunkTokens * shape.head_size;
  return values * index_bits_in_version_1(index_bits, shape.head_size) / 8;
}

}  // namespace

size_t ChunkBytes::size(int index_bits) const {
  size_t bytes = 0;
  for (const Part& part : parts) bytes += packed_size(part, index_bits);
  return bytes;
}

std::optional<int> ChunkBytes::stored_index_bits(size_t packed_bytes) const {
  for (const int bits : {0, 1, 2, 4}) {
    if (size(bits) == packed_bytes) return bits;
  }
  return {};
}

std::vector<std::byte> ChunkBytes::pack() const {
  std::vector<std::byte> packed(size(0));
  std::byte* next = packed.data();
  for (const Part& part : parts) {
    if (!part.codes_of) part.device->copy_aside(next, part.bytes.data(), part.bytes.size());
    next += packed_size(part, 0);
  }
  return packed;
}

void ChunkBytes::unpack(std::span<const std::byte> packed) const {
  const int index_bits = stored_index_bits(packed.size()).value();
  const std::byte* next = packed.data();
  const std::byte* pages = nullptr;
  std::vector<uint8_t> codes;
  for (const Part& part : parts) {
    const void* from = next;
    if (part.is_pages) pages = next;
    if (part.codes_of) {
      codes.resize(part.bytes.size());
      index_keys_on_host(part.codes_of->shape, pages + part.codes_of->offset, codes.data());
      from = codes.data();
    }
    part.device->copy_aside(part.bytes.data(), from, part.bytes.size());
    next += packed_size(part, index_bits);
  }
}

}  // namespace tidepool
