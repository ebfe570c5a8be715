#include "device/attention_reference.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <numbers>
#include <numeric>

#include "base/half.h"

namespace tidepool::testing {
namespace {

uint16_t bits_at(const std::byte* data, size_t index) {
  uint16_t bits = 0;
  std::memcpy(&bits, data + 2 * index, sizeof bits);
  return bits;
}

// One token of a plane.
struct StoredToken {
  const std::byte* codes;
  const std::byte* tops;
  const std::byte* scales;

  static int field(const std::byte* data, size_t bit, int mask) {
    return static_cast<int>(data[bit / 8]) >> bit % 8 & mask;
  }
  double scale(size_t index) const { return f16_to_float(bits_at(scales, index)); }

  double value(KvType type, size_t i) const {
    const size_t block = i / 32;
    const size_t place = i % 8 * 4;
    const auto nibble = [&] { return field(codes, block * 128 + i % 16 * 8 + i % 32 / 16 * 4, 15); };
    const auto top = [&] { return field(tops, block * 32 + place + i % 32 / 8, 1); };
    switch (type) {
      case KvType::f16:
        return f16_to_float(bits_at(codes, i));
      case KvType::bf16:
        return bf16_to_float(bits_at(codes, i));
      case KvType::q8_0:
        return static_cast<int8_t>(codes[i]) * scale(block);
      case KvType::q5_1:
        return (nibble() + 16 * top()) * scale(2 * block) + scale(2 * block + 1);
      case KvType::q5_0:
        return (nibble() + 16 * top() - 16) * scale(block);
      case KvType::q4_1:
        return nibble() * scale(2 * block) + scale(2 * block + 1);
      case KvType::q4_0:
        return (nibble() - 8) * scale(block);
      case KvType::tq3_0:
        return kTq3Levels[field(codes, i / 16 * 32 + place + i / 8 % 2 * 2, 3) + 4 * top()] * scale(i / 128);
    }
    return NAN;
  }
};

double log_sum_exp(const Vector& values) {
  const double peak = *std::ranges::max_element(values);
  double sum = 0;
  for (const double value : values) sum += std::exp(value - peak);
  return peak + std::log(sum);
}

// Storage indices: the history and the row's ancestors, within the window and the chosen pages.
std::vector<int> visible_tokens(const AttentionRig& rig, int row, int kv_head) {
  const std::vector<Row>& rows = rig.host_batch().rows();
  const Span& span = rig.host_batch().spans()[rows[row].span];
  const int window = rig.options.shape.window;
  const int oldest = window > 0 ? std::max(0, rows[row].position - window + 1) : 0;
  std::vector<int> tokens;
  for (int token = oldest; token < span.start; ++token) tokens.push_back(token);
  for (int r = row; r >= 0 && rows[r].position >= oldest; r = rows[r].parent) {
    tokens.push_back(span.start + r - span.first_row);
  }
  if (span.kind != SpanKind::prompt && rig.choice.capacity > 0) {
    const std::vector<int> pages = chosen_pages(rig, row, kv_head);
    std::erase_if(tokens, [&](int token) { return !std::ranges::binary_search(pages, token / kPageTokens); });
  }
  if (span.sparse) {
    const std::vector<uint8_t> kept = kept_chunks(rig, row, kv_head);
    std::erase_if(tokens, [&](int token) { return kept[token / kChunkTokens] == 0; });
  }
  return tokens;
}

// For every page.
Vector page_log_weights(const AttentionRig& rig, int row, int kv_head) {
  Vector log_weights(ceil_div(rig.options.context, kPageTokens));
  if (row >= rig.batch().generated_rows || rig.choice.capacity == 0) return log_weights;
  const std::vector<int> pages = chosen_pages(rig, row, kv_head);
  const std::vector<float> listed = chosen_log_weights(rig, row, kv_head);
  for (size_t i = 0; i < pages.size(); ++i) log_weights[pages[i]] = listed[i];
  return log_weights;
}

// [group][head_size]
std::vector<Vector> attend(const StoredHead& stored, const std::vector<int>& tokens, const Vector& page_log_weights,
                           const float* queries, const AttentionShape& shape) {
  std::vector<Vector> scores(shape.group());
  for (const int token : tokens) {
    const Vector key = stored.key(token);
    for (size_t g = 0; g < scores.size(); ++g) {
      const double score = std::inner_product(key.begin(), key.end(), queries + g * key.size(), 0.0);
      const double cap = shape.score_cap;
      scores[g].push_back((cap > 0 ? cap * std::tanh(score / cap) : score) + page_log_weights[token / kPageTokens]);
    }
  }
  Vector totals;
  for (const Vector& head : scores) totals.push_back(log_sum_exp(head));
  std::vector<Vector> results(shape.group(), Vector(shape.head_size));
  for (size_t t = 0; t < tokens.size(); ++t) {
    const Vector value = stored.value(tokens[t]);
    for (size_t g = 0; g < scores.size(); ++g) {
      const double weight = std::exp(scores[g][t] - totals[g]);
      for (size_t i = 0; i < value.size(); ++i) results[g][i] += weight * value[i];
    }
  }
  if (shape.value_type == KvType::tq3_0) {
    for (Vector& result : results) result = rotated(result, true);
  }
  return results;
}

// Infinite if `got` holds a NaN.
double relative_error(const float* got, const Vector& wanted, const float* gate) {
  double errors = 0;
  double squares = 0;
  for (size_t i = 0; i < wanted.size(); ++i) {
    const double value = gate != nullptr ? wanted[i] / (1 + std::exp(-double{gate[i]})) : wanted[i];
    errors += (got[i] - value) * (got[i] - value);
    squares += value * value;
  }
  return std::isnan(errors + squares) ? std::numeric_limits<double>::infinity() : std::sqrt(errors / squares);
}

}  // namespace

Vector rotated(const Vector& head, bool back) {
  const int size = static_cast<int>(head.size());
  const int run = rotation_size(size);
  Vector before(size);
  Vector after(size);
  for (int i = 0; i < size; ++i) before[i] = (!back && rotation_flips(i) ? -head[i] : head[i]) / std::sqrt(run);
  for (int i = 0; i < size; ++i) {
    for (int j = 0; j < run; ++j) after[i] += (1 - std::popcount<unsigned>(i & j) % 2 * 2) * before[i / run * run + j];
    if (back && rotation_flips(i)) after[i] = -after[i];
  }
  return after;
}

Vector prepare_head(const AttentionRig& rig, const float* head, std::span<const float> norm, int position) {
  const int size = rig.options.shape.head_size;
  Vector x(head, head + size);
  const double rms = std::sqrt(std::inner_product(x.begin(), x.end(), x.begin(), 0.0) / size + AttentionRig::kEpsilon);
  for (size_t i = 0; i < norm.size(); ++i) x[i] *= norm[i] / rms;

  const Rope& rope = rig.options.rope;
  for (size_t j = 0; j < rig.turns.size(); ++j) {
    double& a = x[rope.adjacent ? 2 * j : j];
    double& b = x[rope.adjacent ? 2 * j + 1 : j + rig.turns.size()];
    const double angle = 2 * std::numbers::pi * rig.turns[j] * position;
    const double turned = (a * std::cos(angle) - b * std::sin(angle)) * rope.magnitude;
    b = (a * std::sin(angle) + b * std::cos(angle)) * rope.magnitude;
    a = turned;
  }
  return rotated(x);
}

StoredHead::StoredHead(const AttentionRig& rig, int sequence, int kv_head, int tokens, int first_token)
    : shape_(rig.options.shape), first_token_(first_token / kChunkTokens * kChunkTokens) {
  const size_t page_bytes = static_cast<size_t>(kChunkPages) * shape_.page_bytes();
  const size_t index_bytes = head_index(shape_).bytes();
  const int chunks = ceil_div(tokens - first_token_, kChunkTokens);
  pages_.resize(chunks * page_bytes);
  index_.resize(chunks * index_bytes);
  for (int i = 0; i < chunks; ++i) {
    const int chunk = first_token / kChunkTokens + i;
    const size_t head = static_cast<size_t>(rig.chunk_id(sequence, chunk)) * shape_.kv_heads + kv_head;
    rig.device().copy(&pages_[i * page_bytes], rig.page_backing(sequence, kv_head, chunk * kChunkPages), page_bytes);
    rig.device().copy(&index_[i * index_bytes], rig.kv.index + head * index_bytes, index_bytes);
  }
  rig.device().synchronize();
}

Vector StoredHead::coded_key(int token) const {
  const HeadIndex layout = head_index(shape_);
  const uint8_t* index = &index_[static_cast<size_t>(token - first_token_) / kChunkTokens * layout.bytes()];
  Vector key(layout.code_bits);
  for (const int code : {token % kChunkTokens, 64, 65, 66, 67}) {
    const int byte = index[68 * layout.code_bytes() + code];
    const double scale = std::ldexp(1 + byte % 8 / 8.0, byte / 8 - 16);
    for (int i = 0; i < layout.code_bits; ++i)
      key[i] += (index[code * layout.code_bytes() + i / 8] >> i % 8 & 1) != 0 ? scale : -scale;
  }
  return key;
}

Vector StoredHead::indexed_key(int token) const {
  const Vector planes = coded_key(token);
  Vector key(shape_.head_size);
  for (size_t i = 0; i < planes.size(); ++i) key[i % key.size()] += planes[i] / (1 << i / key.size());
  return key;
}

Vector StoredHead::decode(Plane plane, size_t offset, int token) const {
  const std::byte* data =
      &pages_[static_cast<size_t>(token - first_token_) / kPageTokens * shape_.page_bytes() + offset];
  const size_t within = token % kPageTokens;
  const StoredToken stored{data + within * plane.code_bytes_per_token(),
                           data + plane.tops_offset() + within * plane.top_bytes_per_token(),
                           data + plane.scales_offset() + 2 * within * plane.scales_per_token()};
  Vector values(plane.head_size);
  for (size_t i = 0; i < values.size(); ++i) values[i] = stored.value(plane.type, i);
  return values;
}

std::vector<int> chosen_pages(const AttentionRig& rig, int row, int kv_head) {
  const size_t list = static_cast<size_t>(row) * rig.options.shape.kv_heads + kv_head;
  const int count = download(rig.device(), rig.choice.counts + list, 1)[0];
  return download(rig.device(), rig.choice.pages + list * rig.choice.capacity,
                  std::clamp(count, 0, rig.choice.capacity));
}

std::vector<uint8_t> kept_chunks(const AttentionRig& rig, int row, int kv_head) {
  size_t block = 0;
  for (const Span& span : rig.host_batch().spans()) {
    if (row < span.first_row + span.rows) {
      const size_t list = (block + (row - span.first_row) / kQueryBlockRows) * rig.options.shape.kv_heads + kv_head;
      return download(rig.device(), rig.kept + list * rig.kv.chunks_per_sequence,
                      ceil_div(span.start + span.rows, kChunkTokens));
    }
    block += span.sparse ? ceil_div(span.rows, kQueryBlockRows) : 0;
  }
  return {};
}

std::vector<float> chosen_log_weights(const AttentionRig& rig, int row, int kv_head) {
  const size_t list = static_cast<size_t>(row) * rig.options.shape.kv_heads + kv_head;
  return download(rig.device(), rig.choice.log_weights + list * rig.choice.capacity,
                  chosen_pages(rig, row, kv_head).size());
}

Vector page_ranks(const AttentionRig& rig, int row, int kv_head, int first_page, int end_page) {
  const AttentionShape& shape = rig.options.shape;
  const int sequence = rig.host_batch().spans()[rig.host_batch().rows()[row].span].sequence;
  const StoredHead stored(rig, sequence, kv_head, end_page * kPageTokens);
  std::vector<Vector> shares(end_page - first_page);  // [page][head]
  for (int g = 0; g < shape.group(); ++g) {
    const size_t head = static_cast<size_t>(row) * shape.heads + static_cast<size_t>(kv_head) * shape.group() + g;
    std::vector<float> query = download(rig.device(), rig.queries + head * shape.head_size, shape.head_size);
    for (int i = shape.head_size; i < head_index(shape).code_bits; ++i) query.push_back(query[i - shape.head_size] / 2);
    const float largest = std::abs(std::ranges::max(query, {}, [](float x) { return std::abs(x); }));
    for (float& value : query) value = std::rint(value * (127 / largest));
    Vector masses;
    for (int page = first_page; page < end_page; ++page) {
      Vector scores(kPageTokens);
      for (int t = 0; t < kPageTokens; ++t) {
        const Vector key = stored.coded_key(page * kPageTokens + t);
        scores[t] = std::inner_product(key.begin(), key.end(), query.begin(), 0.0) * largest / 127;
      }
      masses.push_back(log_sum_exp(scores));
    }
    const double total = log_sum_exp(masses);
    for (size_t p = 0; p < masses.size(); ++p) shares[p].push_back(masses[p] - total);
  }
  Vector ranks;
  for (const Vector& page : shares) ranks.push_back(log_sum_exp(page));
  return ranks;
}

double attention_error(const AttentionRig& rig, int stride) {
  const AttentionShape& shape = rig.options.shape;
  const size_t rows = rig.batch().row_count;
  const size_t size = shape.head_size;
  const std::vector<float> queries = download(rig.device(), rig.queries, rows * rig.output_size());
  const std::vector<float> projections = download(rig.device(), rig.projections.data, rows * rig.row_size());
  const std::vector<float> out = output_of(rig);
  double worst = 0;
  for (const Span& span : rig.host_batch().spans()) {
    for (int kv_head = 0; kv_head < shape.kv_heads; ++kv_head) {
      const StoredHead stored(rig, span.sequence, kv_head, span.start + span.rows, shape.first_visible(span.start));
      const size_t first_head = static_cast<size_t>(kv_head) * shape.group();
      for (int row = span.first_row + span.rows - 1; row >= span.first_row; row -= stride) {
        const size_t at = row * rig.output_size() + first_head * size;
        const auto results =
            attend(stored, visible_tokens(rig, row, kv_head), page_log_weights(rig, row, kv_head), &queries[at], shape);
        for (size_t g = 0; g < results.size(); ++g) {
          const float* gate =
              rig.options.gated ? &projections[row * rig.row_size() + (2 * (first_head + g) + 1) * size] : nullptr;
          worst = std::max(worst, relative_error(&out[at + g * size], results[g], gate));
        }
      }
    }
  }
  return worst;
}

std::vector<float> output_of(const AttentionRig& rig) {
  return download(rig.device(), rig.out, rig.batch().row_count * rig.output_size());
}

}  // namespace tidepool::testing
