#include "engine/scorer/chunk_scorer.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <utility>

#include "engine/request.h"
#include "kv/prefix/prefix_tree.h"

namespace tidepool {
namespace {

constexpr int kQueries = 16;
constexpr int kPooled = ScorerPlan::kPooledTokens;
constexpr size_t kSegment = ScorerPlan::kSegmentTokens;

// Adds a head to `out`, after its RMS norm if it has one.
void add_head(std::span<const float> head, const Constants<float>& norm, float epsilon, float* out) {
  const float squares = std::inner_product(head.begin(), head.end(), head.begin(), 0.0F);
  const float inverse = 1 / std::sqrt(squares / static_cast<float>(head.size()) + epsilon);
  for (size_t i = 0; i < head.size(); ++i) out[i] += norm.values.empty() ? head[i] : head[i] * inverse * norm.values[i];
}

// Over any distance worth recalling from, the pairs that RoPE turns quickly add only noise, so they are left out.
float weight_of(const AttentionMixer& mixer, size_t dimension) {
  constexpr double kSlowTurns = 1.0 / 2048;
  const std::vector<double>& turns = mixer.rope.turns.values;
  const bool turned = dimension < 2 * turns.size();
  const bool quick = turned && turns[mixer.rope.adjacent ? dimension / 2 : dimension % turns.size()] > kSlowTurns;
  return quick ? 0 : mixer.score_scale / kPooled;
}

using PerQuery = std::array<float, kQueries>;

PerQuery products(const float* key, std::span<const PerQuery> queries) {
  PerQuery sums{};
  for (size_t i = 0; i < queries.size(); ++i) {
#pragma GCC unroll 16
    for (int q = 0; q < kQueries; ++q) sums[q] += key[i] * queries[i][q];
  }
  return sums;
}

// Turns scores into shares, for each query apart.
void softmax(std::span<PerQuery> scores) {
  for (int q = 0; q < kQueries; ++q) {
    float peak = -INFINITY;
    for (const PerQuery& score : scores) peak = std::max(peak, score[q]);
    float sum = 0;
    for (PerQuery& score : scores) sum += score[q] = std::exp(score[q] - peak);
    for (PerQuery& score : scores) score[q] /= sum;
  }
}

}  // namespace

ChunkScorer::ChunkScorer(Scorer& scorer, Tokenizer target_tokenizer, int threads)
    : scorer_(scorer),
      plan_(scorer.plan()),
      target_tokenizer_(std::move(target_tokenizer)),
      tokenizer_(scorer.model().checkpoint),
      threads_(threads),
      open_(plan_.policy_sequences) {}

const AttentionMixer& ChunkScorer::mixer(size_t tapped) const {
  return std::get<AttentionMixer>(scorer_.model().layers[plan_.layers[tapped]].mixer);
}

std::vector<float> ChunkScorer::score(int sequence, const Digest& owner, std::span<const Token> tokens) {
  ++clock_;
  std::vector<const Segment*> segments;
  for (size_t begin = 0; begin < tokens.size(); begin += kSegment) {
    const std::span<const Token> own = tokens.subspan(begin, std::min(kSegment, tokens.size() - begin));
    const Digest name = chunk_name(owner, own);
    if (!done_.contains(name)) scorer_.with_runner([&](Runner& runner) { prefill(runner, sequence, owner, own); });
    if (own.size() < kSegment) {
      segments.push_back(&open_[sequence].segment);
      break;
    }
    Segment& segment = done_.try_emplace(name, open_[sequence].segment).first->second;
    segment.used_at = clock_;
    segments.push_back(&segment);
  }

  const std::vector<float> shares = attention_to_groups(segments);
  std::vector<float> scores(tokens.size() / kChunkTokens);
  for (size_t i = 0, group = 0; i < segments.size(); ++i) {
    // What a group points to often follows it, so it speaks for the chunk of its later neighbours as well.
    const std::vector<int>& chunks = segments[i]->chunks;
    for (size_t token = kPooled; token < chunks.size(); token += kPooled, ++group) {
      const size_t chunk = i * kSegment / kChunkTokens + chunks[token];
      const bool near_end = token + kQueries >= chunks.size() || chunks[token + kQueries] != chunks[token];
      for (size_t c = chunk; c <= chunk + (near_end ? 1 : 0) && c < scores.size(); ++c)
        scores[c] = std::max(scores[c], shares[group]);
    }
  }
  while (done_.size() > plan_.kept_segments)
    done_.erase(std::ranges::min_element(done_, {}, [](const auto& entry) { return entry.second.used_at; }));
  return scores;
}

// Token ids mean nothing in another vocabulary, so they cross as text and are matched up by their bytes.
ChunkScorer::Segment ChunkScorer::translate(std::span<const Token> target_tokens) const {
  std::string text;
  std::vector<size_t> chunk_ends;
  for (size_t i = 0; i < target_tokens.size(); ++i) {
    text += target_tokenizer_.is_control(target_tokens[i]) ? "\n" : target_tokenizer_.piece(target_tokens[i]);
    if ((i + 1) % kChunkTokens == 0) chunk_ends.push_back(text.size());
  }
  const std::vector<Token> tokens = tokenizer_.encode(text, Specials::as_text);
  // A model parks its idle attention on its first tokens, so a segment opens with a group that stands for nothing.
  Segment segment{
      std::vector(kPooled, tokenizer_.bos_to_add().value_or(tokenizer_.encode("\n", Specials::as_text).back())),
      std::vector(kPooled, 0)};
  segment.tokens.insert(segment.tokens.end(), tokens.begin(), tokens.end());
  // Normalisation may change the number of bytes a little.
  size_t bytes = 0;
  for (const Token token : tokens) bytes += tokenizer_.piece(token).size();
  size_t at = 0;
  for (const Token token : tokens) {
    const size_t size = tokenizer_.piece(token).size();
    const size_t middle = (at + size / 2) * text.size() / std::max<size_t>(bytes, 1);
    segment.chunks.push_back(static_cast<int>(std::ranges::upper_bound(chunk_ends, middle) - chunk_ends.begin()));
    at += size;
  }
  const size_t kept = std::min<size_t>(segment.tokens.size(), ScorerPlan::kSegmentRoom);
  segment.tokens.resize(kept);
  segment.chunks.resize(kept);
  return segment;
}

// Goes on with the open segment. Only the last group of tokens, which longer text may cut otherwise, is prefilled
// again.
void ChunkScorer::prefill(Runner& runner, int sequence, const Digest& owner, std::span<const Token> target_tokens) {
  Open& open = open_[sequence];
  Segment next = translate(target_tokens);
  const auto total = static_cast<int>(next.tokens.size());
  int computed = open.owner == owner ? shared_prefix(open.segment.tokens, next.tokens) : 0;
  if (computed < std::ssize(open.segment.tokens))
    computed = runner.stateful() ? 0 : std::max(0, std::min(computed, total - kQueries)) / kPooled * kPooled;
  next.layers = std::move(open.segment.layers);
  next.layers.resize(plan_.layers.size());
  for (size_t i = 0; i < next.layers.size(); ++i) {
    const AttentionShape& shape = mixer(i).shape;
    next.layers[i].keys.resize(static_cast<size_t>(ceil_div(computed, kPooled)) * shape.kv_heads * shape.head_size);
    if (computed < std::ssize(open.segment.tokens)) next.layers[i].queries.clear();
  }
  if (computed < runner.length(sequence)) runner.rewind(sequence, {computed});
  open = {owner, std::move(next)};

  while (computed < total) {
    const int rows = std::min(plan_.limits.kv.step_rows, total - computed);
    const SequenceInput step{.sequence = sequence, .tokens = std::span(open.segment.tokens).subspan(computed, rows)};
    const Tap tap{plan_.layers,
                  [&](int layer, std::span<const float> data) { keep_rows(layer, data, computed, open.segment); }};
    runner.forward({&step, 1}, {}, {}, &tap);
    computed += rows;
  }
}

void ChunkScorer::keep_rows(int layer, std::span<const float> projections, int first_token, Segment& segment) const {
  const size_t tapped = std::ranges::find(plan_.layers, layer) - plan_.layers.begin();
  const AttentionMixer& attention = mixer(tapped);
  const AttentionShape& shape = attention.shape;
  const Projections layout{.gated = attention.gated};
  const size_t size = shape.head_size;
  const size_t row_size = layout.row_size(shape);
  const float epsilon = scorer_.model().epsilon;
  auto& [keys, queries] = segment.layers[tapped];
  const size_t rows = projections.size() / row_size;
  for (size_t r = 0; r < rows; ++r) {
    const std::span<const float> row = projections.subspan(r * row_size, row_size);
    const size_t group = (first_token + r) / kPooled * shape.kv_heads * size;
    keys.resize(group + shape.kv_heads * size);
    for (size_t at = 0; at < shape.kv_heads * size; at += size)
      add_head(row.subspan(layout.keys_offset(shape) + at, size), attention.key_norm, epsilon, &keys[group + at]);
    for (size_t head = 0; r + kQueries >= rows && head < static_cast<size_t>(shape.heads); ++head) {
      queries.resize(queries.size() + size);
      add_head(row.subspan(head * layout.query_stride(shape), size), attention.query_norm, epsilon,
               &queries[queries.size() - size]);
    }
  }
  const size_t kept = std::min(queries.size(), kQueries * size * shape.heads);
  queries.erase(queries.begin(), queries.end() - static_cast<ptrdiff_t>(kept));
}

// For each group of tokens: the sum, over the newest queries, of the largest share that any head gives it.
std::vector<float> ChunkScorer::attention_to_groups(std::span<const Segment* const> segments) {
  size_t groups = 0;
  for (const Segment* segment : segments) groups += ceil_div<size_t>(segment->tokens.size(), kPooled) - 1;
  // The queries' own tokens would draw most of the attention.
  const size_t older = groups - std::min<size_t>(groups, 2 * kQueries / kPooled);
  std::vector best(threads_.size(), std::vector<PerQuery>(older));
  for (size_t tapped = 0; tapped < plan_.layers.size(); ++tapped) {
    const AttentionShape& shape = mixer(tapped).shape;
    const size_t size = shape.head_size;
    const size_t row = shape.heads * size;
    std::vector<float> newest;
    for (auto segment = segments.rbegin(); segment != segments.rend() && newest.size() < kQueries * row; ++segment) {
      const std::vector<float>& queries = (*segment)->layers[tapped].queries;
      newest.insert(newest.begin(), queries.begin(), queries.end());
    }
    threads_.for_each(shape.heads, [&](int head, int thread) {
      std::vector<PerQuery> queries(size);
      for (size_t q = 0; q < kQueries && (q + 1) * row <= newest.size(); ++q) {
        const float* query = &newest[newest.size() - (q + 1) * row + head * size];
        for (size_t i = 0; i < size; ++i) queries[i][q] = query[i] * weight_of(mixer(tapped), i);
      }
      std::vector<PerQuery> scores;
      for (const Segment* segment : segments) {
        const std::vector<float>& keys = segment->layers[tapped].keys;
        for (size_t at = (shape.kv_heads + head / shape.group()) * size; at < keys.size() && scores.size() < older;
             at += shape.kv_heads * size)
          scores.push_back(products(&keys[at], queries));
      }
      softmax(scores);
      for (size_t group = 0; group < older; ++group) {
        for (int q = 0; q < kQueries; ++q) best[thread][group][q] = std::max(best[thread][group][q], scores[group][q]);
      }
    });
  }
  std::vector<float> shares(groups);
  for (size_t group = 0; group < older; ++group) {
    for (int q = 0; q < kQueries; ++q) {
      float largest = 0;
      for (const std::vector<PerQuery>& own : best) largest = std::max(largest, own[group][q]);
      shares[group] += largest;
    }
  }
  return shares;
}

}  // namespace tidepool
