#pragma once

#include "model/reader.h"

// Readers of the blocks that families share. Each fills its part of a layer.
namespace tidepool {

struct AttentionStyle {
  bool head_norms = false;  // on queries and keys
  bool gated = false;
  bool norms_less_one = false;
  bool adjacent_rope = false;
  int window = 0;
  bool without_rope = false;
};

void read_attention(const Reader& reader, int hidden, const AttentionStyle& style, Layer& layer);
void read_gated_delta(const Reader& reader, int hidden, Layer& layer);
void read_feed_forward(const Reader& reader, int hidden, Layer& layer);

}  // namespace tidepool
