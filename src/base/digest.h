#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>

namespace tidepool {

using Digest = std::array<uint8_t, 32>;

// SHA-256 of the parts, joined.
Digest sha256(std::initializer_list<std::span<const std::byte>> parts);

}  // namespace tidepool
