// Gated DeltaNet as the plain recurrence, so that any split of a sequence into steps gives the same bits.
#include <cmath>

#include "device/cpu/dense_kernels.h"
#include "device/cpu/isa/simd.h"

namespace tidepool::cpu::TIDEPOOL_ISA {
namespace {

constexpr size_t kHead = DeltaShape::kHeadSize;
constexpr int kTaps = DeltaShape::kConvWidth;
constexpr size_t kStripVectors = kStripValues / kLanes;
constexpr size_t kHeadStrips = kHead / kStripValues;

float* state_of(const DeltaArgs& args, const Span& span) {
  return args.state + span.sequence * args.shape.state_floats();
}

const float* input_row(const DeltaArgs& args, size_t row) { return args.in + row * args.shape.row_size(); }

// One head's channels of the input `age` tokens before `row`, found among its ancestors or in the state.
float* remembered(const DeltaArgs& args, const Span& span, int head, size_t age) {
  return state_of(args, span) + args.shape.outputs() * kHead + age * args.shape.channels() + head * kHead;
}

const float* earlier_input(const DeltaArgs& args, const Span& span, int head, int row, int age) {
  for (; age > 0 && row >= 0; --age) row = args.batch.rows[row].parent;
  return row >= 0 ? input_row(args, row) + head * kHead : remembered(args, span, head, age);
}

struct Gates {
  float keep;
  float rate;
};

// What a journal holds of one head and row, after the row's inputs.
struct Noted {
  float key[kHead];
  float value[kHead];
  Gates gates;
};
static_assert(sizeof(Noted) <= DeltaShape::kHeadJournal * sizeof(float));

size_t noted_at(const DeltaShape& shape, int row, int head) {
  return row * shape.journal_floats() + shape.channels() + head * DeltaShape::kHeadJournal;
}

Gates gates_of(const DeltaArgs& args, int row, int head) {
  const float* alpha = input_row(args, row) + args.shape.channels() + args.shape.outputs();
  const float step = alpha[head] + args.dt_bias[head];
  const float softplus = step > 20 ? step : std::log1p(std::exp(step));
  return {std::exp(args.decay[head] * softplus), 1 / (1 + std::exp(-alpha[args.shape.value_heads + head]))};
}

// out = the sum over the keys of weights[key] * strip_row(key). Keys take turns on kChains sums, to hide latency.
template <size_t kChains, typename StripRow>
void weighted_sum(const float* weights, Floats* out, StripRow strip_row) {
  Floats sums[kChains][kStripVectors] = {};
  for (size_t key = 0; key < kHead; key += kChains) {
#pragma GCC unroll 4
    for (size_t chain = 0; chain < kChains; ++chain) {
      const Floats weight = broadcast(weights[key + chain]);
      const auto row = strip_row(key + chain);
#pragma GCC unroll 8
      for (size_t v = 0; v < kStripVectors; ++v) sums[chain][v] = fma(row(v), weight, sums[chain][v]);
    }
  }
  for (size_t v = 0; v < kStripVectors; ++v) {
    out[v] = sums[0][v];
    for (size_t chain = 1; chain < kChains; ++chain) out[v] += sums[chain][v];
  }
}

// Takes one strip of a head's state a token on. `from` may be `to`.
void advance_strip(const float* from, float* to, const float* q, const float* k, const float* values, Gates gates,
                   float* out) {
  const auto at = [](size_t key, size_t v) { return key * kStripValues + v * kLanes; };
  Floats change[kStripVectors];
  weighted_sum<kLanes / 4>(k, change,
                           [&](size_t key) { return [&, key](size_t v) { return load(from + at(key, v)); }; });
  for (size_t v = 0; v < kStripVectors; ++v)
    change[v] = (load(values + v * kLanes) - change[v] * gates.keep) * gates.rate;
  Floats read[kStripVectors];
  weighted_sum<(kLanes + 7) / 8>(q, read, [&](size_t key) {
    return [&, key, weight = broadcast(k[key])](size_t v) {
      const Floats state = fma(change[v], weight, load(from + at(key, v)) * gates.keep);
      store(to + at(key, v), state);
      return state;
    };
  });
  for (size_t v = 0; v < kStripVectors; ++v) store(out + v * kLanes, read[v]);
}

void norm_and_gate(const DeltaArgs& args, const float* z, float* out) {
  const float scale = 1 / std::sqrt(sum_of_squares(out, kHead) / kHead + args.epsilon);
  for (size_t i = 0; i < kHead; i += kLanes)
    store(out + i, load(out + i) * scale * load(args.norm + i) * silu(load(z + i)));
}

}  // namespace

void convolve_head(const DeltaArgs& args, int head, float* mixed) {
  constexpr float kLengthEpsilon = 1e-6F;
  constexpr int kRowsAhead = 4;
  const Batch& batch = args.batch;
  alignas(64) float weights[kTaps][kHead];  // by age
  for (size_t i = 0; i < kHead; ++i) {
    for (int age = 0; age < kTaps; ++age) weights[age][i] = args.conv[(head * kHead + i) * kTaps + kTaps - 1 - age];
  }
  float* out = mixed + head * kHead * batch.row_count;
  for (int row = 0; row < batch.row_count; ++row, out += kHead) {
    const Span& span = batch.spans[batch.rows[row].span];
    if (row + kRowsAhead < batch.row_count)
      prefetch(input_row(args, row + kRowsAhead) + head * kHead, sizeof weights[0]);
    const float* inputs[kTaps];
    for (int age = 0; age < kTaps; ++age) inputs[age] = earlier_input(args, span, head, row, age);
    for (size_t i = 0; i < kHead; i += kLanes) {
      Floats sum{};
      for (int age = 0; age < kTaps; ++age) sum = fma(load(inputs[age] + i), load(weights[age] + i), sum);
      store(out + i, silu(sum));
    }
    if (head < 2 * args.shape.key_heads) {
      const float squares = sum_of_squares(out, kHead) + kLengthEpsilon;
      const float scale = 1 / std::sqrt(head < args.shape.key_heads ? squares * kHead : squares);
      for (size_t i = 0; i < kHead; i += kLanes) store(out + i, load(out + i) * scale);
    }
    if (span.kind == SpanKind::draft || row + 1 < span.first_row + span.rows) continue;
    for (int age = kTaps - 2; age >= 0; --age)
      std::memcpy(remembered(args, span, head, age), inputs[age], kHead * sizeof(float));
  }
}

void advance_head(const DeltaArgs& args, const Span& span, int head, const float* mixed, float* branches) {
  const DeltaShape& shape = args.shape;
  const size_t head_floats = args.batch.row_count * kHead;
  const float* q = mixed + shape.key_head(head) * head_floats;
  const float* k = q + shape.key_heads * head_floats;
  const float* v = mixed + (2 * shape.key_heads + head) * head_floats;
  const auto out = [&](size_t row) { return args.out + row * shape.outputs() + head * kHead; };
  // A strip stays in the first-level cache while a run of rows passes over it. A draft is one run.
  for (int first = span.first_row, span_end = first + span.rows; first < span_end; first += kMaxDraftRows) {
    const int end = span_end - first < kMaxDraftRows ? span_end : first + kMaxDraftRows;
    Gates gates[kMaxDraftRows];
    for (int row = first; row < end; ++row) gates[row - first] = gates_of(args, row, head);
    for (size_t strip = 0; strip < kHeadStrips; ++strip) {
      float* stored = state_of(args, span) + (head * kHeadStrips + strip) * kStripFloats;
      const auto state_after = [&](int row) {
        return span.kind == SpanKind::draft && row >= 0 ? branches + (row - first) * kStripFloats : stored;
      };
      for (int row = first; row < end; ++row) {
        advance_strip(state_after(args.batch.rows[row].parent), state_after(row), q + row * kHead, k + row * kHead,
                      v + row * kHead + strip * kStripValues, gates[row - first], out(row) + strip * kStripValues);
      }
    }
    for (int row = first; row < end; ++row)
      norm_and_gate(args, input_row(args, row) + shape.channels() + head * kHead, out(row));
    for (int row = first; row < end && span.kind == SpanKind::draft && args.journal != nullptr; ++row) {
      auto& noted = *reinterpret_cast<Noted*>(args.journal + noted_at(shape, row, head));
      std::memcpy(noted.key, k + row * kHead, sizeof noted.key);
      std::memcpy(noted.value, v + row * kHead, sizeof noted.value);
      noted.gates = gates[row - first];
    }
  }
}

void accept_head(const AcceptDeltaArgs& args, const AcceptDeltaArgs::Layer& layer, int head) {
  const Span& span = args.path.span;
  float unused[kStripValues];
  for (size_t strip = 0; strip < kHeadStrips; ++strip) {
    float* stored =
        layer.state + span.sequence * args.shape.state_floats() + (head * kHeadStrips + strip) * kStripFloats;
    for (int i = 0; i < span.rows; ++i) {
      if ((args.path.rows >> i & 1) == 0) continue;
      const auto& noted =
          *reinterpret_cast<const Noted*>(layer.journal + noted_at(args.shape, span.first_row + i, head));
      advance_strip(stored, stored, noted.key, noted.key, noted.value + strip * kStripValues, noted.gates, unused);
    }
  }
}

}  // namespace tidepool::cpu::TIDEPOOL_ISA
