#pragma once

#include <span>
#include <vector>

#include "base/token.h"

namespace tidepool {

// Marks the passages of `text` that `question` is likely to be about: those around its rare tokens and pairs of tokens.
// It takes the rarest first, and stops once `most` tokens are marked.
std::vector<bool> anchored_passages(std::span<const Token> text, std::span<const Token> question, size_t most);

}  // namespace tidepool
