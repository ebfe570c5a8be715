#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "device/testing/uploaded_batch.h"
#include "eval/doctor/check.h"

namespace tidepool::doctor {
namespace {

using testing::RandomTensor;
using testing::UploadedBatch;

constexpr size_t kWidth = 512;
constexpr int kVocabulary = 5000;
constexpr float kEpsilon = 1e-6F;

BatchBuilder one_span(SpanKind kind, int start, int rows) {
  std::vector<Token> tokens(rows);
  for (int i = 0; i < rows; ++i) tokens[i] = 37 * i % 256;
  BatchBuilder builder;
  builder.add(kind, 0, start, tokens);
  return builder;
}

// An embedding and a feed-forward block. It is replayed, as a decode step is.
Values multiply(Device& device, TensorType type, int rows) {
  constexpr int kInner = 256;
  const RandomTensor gate(type, kInner, kWidth, 1), up(type, kInner, kWidth, 2), down(type, kWidth, kInner, 3);
  const std::vector<MatrixSource> sources = {{.parts = {gate.view(), up.view()}, .gated = true}, {{down.view()}}};
  const std::array matrices = {device.load_matrix(sources[0]), device.load_matrix(sources[1])};
  const auto table = device.load_matrix({.parts = {gate.view()}, .lookup_only = true});
  device.reserve({.rows = rows, .generated_rows = rows, .matrices = sources});
  const UploadedBatch batch(device, one_span(SpanKind::prompt, 0, rows));
  Arrays arrays(device);
  float* residual = arrays.zeros(rows * kWidth);
  float* inner = arrays.zeros(static_cast<size_t>(rows) * kInner);
  const float* norm = arrays.random(kWidth, 0.1F, 1);
  device.replay(1, [&] {
    device.embed({.table = table.get(), .batch = batch.batch(), .out = residual});
    device.feed_forward(
        {.matrix = matrices[0].get(), .in = residual, .rows = rows, .norm = norm, .epsilon = kEpsilon, .out = inner},
        {.matrix = matrices[1].get(), .in = inner, .rows = rows, .accumulate = true, .out = residual});
  });
  return download(device, residual, rows * kWidth);
}

Values mix_experts(Device& device, int rows, int slots) {
  constexpr Routing kRouting{.experts = 16, .used = 2, .shared = SharedExpert::gated};
  std::deque<RandomTensor> tensors;
  const auto tensor = [&](TensorType type, int outputs, int inputs) {
    return tensors.emplace_back(type, outputs, inputs, tensors.size()).view();
  };
  ExpertsSource source{.routing = kRouting};
  for (int i = 0; i < kRouting.all_experts(); ++i) {
    source.each.push_back(
        {.gate_up = {.parts = {tensor(TensorType::q4_k, 256, kWidth), tensor(TensorType::q4_k, 256, kWidth)},
                     .gated = true},
         .down = {{tensor(TensorType::q6_k, kWidth, 256)}}});
  }
  const auto experts = device.load_experts(source, {.count = slots});
  device.reserve({.rows = rows, .generated_rows = rows, .experts = {{.source = &source, .slots = slots}}});
  Arrays arrays(device);
  float* out = arrays.zeros(rows * kWidth);
  device.mix_experts({.experts = experts.get(),
                      .logits = arrays.random(static_cast<size_t>(rows) * kRouting.logits()),
                      .in = arrays.random(rows * kWidth),
                      .rows = rows,
                      .norm = arrays.random(kWidth, 0.1F, 1),
                      .epsilon = kEpsilon,
                      .out = out});
  return download(device, out, rows * kWidth);
}

// A prompt, a draft of which some rows are accepted, and a reply: the outputs of the last of `steps` of them.
Values gated_delta(Device& device, int steps) {
  constexpr DeltaShape kShape{.key_heads = 2, .value_heads = 4};
  constexpr int kPrompt = 150, kDraft = 6, kAccepted = 3;
  device.reserve({.rows = kPrompt, .generated_rows = kDraft, .delta = {kShape}});
  Arrays arrays(device);
  DeltaArgs args{.shape = kShape,
                 .in = arrays.random(size_t{kPrompt} * kShape.row_size()),
                 .conv = arrays.random(size_t{DeltaShape::kConvWidth} * kShape.channels(), 0.5F),
                 .decay = arrays.random(kShape.value_heads, 0.02F, -0.1F),
                 .dt_bias = arrays.random(kShape.value_heads),
                 .norm = arrays.random(DeltaShape::kHeadSize, 0.1F, 1),
                 .epsilon = kEpsilon,
                 .state = arrays.zeros(kShape.state_floats()),
                 .out = arrays.zeros(size_t{kPrompt} * kShape.outputs()),
                 .journal = arrays.zeros(kDraft * kShape.journal_floats())};
  const std::array all = {one_span(SpanKind::prompt, 0, kPrompt), one_span(SpanKind::draft, kPrompt, kDraft),
                          one_span(SpanKind::reply, kPrompt + kAccepted, 1)};
  const std::array layers = {AcceptDeltaArgs::Layer{.journal = args.journal, .state = args.state}};
  Values out;
  for (const BatchBuilder& builder : std::span(all).first(steps)) {
    const UploadedBatch batch(device, builder);
    args.batch = batch.batch();
    device.gated_delta(args);
    if (const Span& span = builder.spans().front(); span.kind == SpanKind::draft)
      device.accept_delta({.shape = kShape, .path = {.span = span, .rows = (1 << kAccepted) - 1}, .layers = layers});
    out = download(device, args.out, builder.rows().size() * kShape.outputs());
  }
  return out;
}

// Each op takes the result of the one before it.
Values change_rows(Device& device) {
  constexpr int kRows = 4, kHalf = kWidth / 2;
  device.reserve({.rows = kRows, .generated_rows = kRows});
  const UploadedBatch batch(device, one_span(SpanKind::draft, 9, kRows));
  Arrays arrays(device);
  float* one = arrays.random(kRows * kWidth);
  float* other = arrays.zeros(kRows * kWidth);
  const float* gains = arrays.random(kWidth, 0.3F, 1);
  device.gather(
      {.in = one, .indices = arrays.put<int32_t>({3, 0, 0, 2}), .rows = kRows, .width = kWidth, .out = other});
  device.parent_rows({.batch = batch.batch(),
                      .width = kWidth,
                      .in = other,
                      .carried = gains,
                      .norm = gains,
                      .epsilon = kEpsilon,
                      .out = one});
  device.normalize(
      {.in = one, .rows = kRows, .width = kWidth, .weights = gains, .bias = gains, .epsilon = kEpsilon, .out = other});
  device.gate({.gates = other, .rows = kRows, .width = kWidth, .values = one, .value_stride = kWidth, .out = one});
  device.scale({.values = one, .rows = kRows, .width = kHalf / 2, .stride = kWidth, .factor = 3});
  device.cap({.values = one, .rows = kRows, .width = kWidth, .cap = 2});
  device.resize_rows({.in = one, .rows = kRows, .in_width = kWidth, .out_width = kHalf, .out = other});
  return download(device, other, size_t{kRows} * kHalf);
}

Values sample(Device& device, SampleRow row) {
  device.reserve({.rows = 1, .generated_rows = 1, .sampled_rows = 1, .vocabulary = kVocabulary});
  Arrays arrays(device);
  float* logits = arrays.random(kVocabulary, 3);
  const NextRowArgs next{.row = arrays.zeros<Row>(1),
                         .span = arrays.zeros<Span>(1),
                         .settings = arrays.put(std::vector{row}),
                         .noise_key = 7};
  const uint32_t* allowed = arrays.put(std::vector<uint32_t>(ceil_div(kVocabulary, 32), 0x5a5a5a5a));
  Token* tokens = arrays.zeros<Token>(2);
  device.mask_logits({.logits = logits, .vocabulary = kVocabulary, .allowed = allowed});
  for (Token* out : {tokens, tokens + 1}) {
    device.sample({.logits = logits, .rows = 1, .vocabulary = kVocabulary, .settings = next.settings, .out = out});
    NextRowArgs after = next;
    after.sampled = out;
    device.next_row(after);
  }
  const std::vector<Token> drawn = download(device, tokens, 2);
  return {drawn.begin(), drawn.end()};
}

Values top_tokens(Device& device) {
  device.reserve({.rows = 1, .generated_rows = 1, .sampled_rows = 1, .vocabulary = kVocabulary});
  Arrays arrays(device);
  auto* out = arrays.zeros<DraftCandidate>(kTopTokens);
  device.top_tokens({.logits = arrays.random(kVocabulary, 3), .rows = 1, .vocabulary = kVocabulary, .out = out});
  std::vector<DraftCandidate> found = download(device, out, kTopTokens);
  std::ranges::sort(found, is_likelier);
  Values values;
  for (const auto& [token, logprob] : found) values.push_back(static_cast<float>(token) * logprob);
  return values;
}

}  // namespace

void add_dense_checks(std::vector<Check>& checks) {
  using std::placeholders::_1;
  for (const TypeInfo& type : tensor_types()) {
    for (const int rows : {1, 2, 3, 8, 40, 520})
      checks.push_back(
          {"products", fmt::format("{}, {} rows", type.name, rows), std::bind(multiply, _1, type.type, rows)});
  }
  for (const int slots : {0, 5}) {
    for (const int rows : {1, 3, 20, 200})
      checks.push_back(
          {"experts", fmt::format("{} rows, {} slots", rows, slots), std::bind(mix_experts, _1, rows, slots)});
  }
  for (int steps = 0; const char* kind : {"prefill", "a draft", "decode"})
    checks.push_back({"DeltaNet", kind, std::bind(gated_delta, _1, ++steps)});
  checks.push_back({"rows", "norms, gates and copies", change_rows});
  constexpr double kSameTokens = 1e-5;
  checks.push_back({"sampling", "greedy", std::bind(sample, _1, SampleRow{.top_p = 1}), kSameTokens});
  checks.push_back({"sampling", "top-k and top-p",
                    std::bind(sample, _1, SampleRow{.temperature = 2, .top_k = 200, .top_p = 0.9F}), kSameTokens});
  checks.push_back({"sampling", "the likeliest tokens", top_tokens, 1e-3});
}

}  // namespace tidepool::doctor
