#pragma once

#include <span>
#include <vector>

#include "device/testing/attention_rig.h"

// The attention ops written plainly, in doubles, over what a rig holds after a step.
namespace tidepool::testing {

using Vector = std::vector<double>;

// The rotation, or its inverse.
Vector rotated(const Vector& head, bool back = false);

// A head of projections after its norm, RoPE and the rotation.
Vector prepare_head(const AttentionRig& rig, const float* head, std::span<const float> norm, int position);

// Tokens [first_token, tokens) of one sequence and KV head, read back as stored: values too may be rotated.
class StoredHead {
 public:
  StoredHead(const AttentionRig& rig, int sequence, int kv_head, int tokens, int first_token = 0);

  Vector key(int token) const { return decode(shape_.keys(), 0, token); }
  Vector value(int token) const { return decode(shape_.values(), shape_.keys().bytes(), token); }
  // What a full chunk's index says of a key, as a value for each bit of a code. A plane's share is left out.
  Vector coded_key(int token) const;
  // With the planes added up.
  Vector indexed_key(int token) const;

 private:
  Vector decode(Plane plane, size_t offset, int token) const;

  AttentionShape shape_;
  int first_token_;  // of a chunk
  std::vector<std::byte> pages_;
  std::vector<uint8_t> index_;
};

std::vector<int> chosen_pages(const AttentionRig& rig, int row, int kv_head);

// For the query block of a sparse span's row, whether it sees each chunk up to the span's end.
std::vector<uint8_t> kept_chunks(const AttentionRig& rig, int row, int kv_head);

std::vector<float> chosen_log_weights(const AttentionRig& rig, int row, int kv_head);

// The ranks of the pages from `first_page` up to `end_page`, as ChooseArgs defines them.
Vector page_ranks(const AttentionRig& rig, int row, int kv_head, int first_page, int end_page);

// The largest relative error in a head of the output, over every `stride`-th row from the end of each span. Generated
// rows see the pages that the rig lists for them, and sparse rows the chunks.
double attention_error(const AttentionRig& rig, int stride = 1);

// A GPU rounds queries, keys, weights and values to f16.
constexpr double attention_tolerance(bool on_gpu) { return on_gpu ? 2e-3 : 1e-5; }

std::vector<float> output_of(const AttentionRig& rig);

}  // namespace tidepool::testing
