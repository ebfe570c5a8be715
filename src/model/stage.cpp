#include "model/stage.h"

#include <algorithm>

#include "device/transfer.h"

namespace tidepool {
namespace {

// Each row as if it were the span's last, so that it attends to them all.
BatchBuilder as_seeing_one_another(const Span& span) {
  BatchBuilder builder;
  const Token any = 0;
  for (int row = 0; row < span.rows; ++row)
    builder.add(SpanKind::reply, span.sequence, span.start + span.rows - 1, {&any, 1});
  return builder;
}

MatmulArgs added_projection(const Linear& linear, const float* in, int rows, float* residual) {
  return {.matrix = linear.loaded.get(),
          .in = in,
          .rows = rows,
          .bias = linear.bias.data(),
          .accumulate = true,
          .out = residual};
}

}  // namespace

void Stage::forward(const StepInput& input, Stage* previous) {
  if (previous != nullptr) {
    const size_t floats = input.batch.rows().size() * model_.hidden;
    const std::vector<float> residual = download(previous->device_, previous->activations_->residual, floats);
    device_.copy(activations_->residual, residual.data(), floats * sizeof(float));
  }
  const Uploaded step = upload_input(input);
  const std::optional<int> variant = cache_ ? cache_->replay_variant() : 0;
  if (step.attending.prompts.empty() && variant) {
    device_.replay(replay_key(step, *variant), [&] { enqueue(step); });
  } else {
    enqueue(step);
  }
  if (activations_->predicted != nullptr) {
    const size_t width = model_.hidden;
    device_.copy(activations_->predicted + input.batch.spans().front().sequence * width, activations_->residual,
                 width * sizeof(float));
  }
}

// These settle the address of every input and the size of every op.
uint64_t Stage::replay_key(const Uploaded& step, int variant) const {
  constexpr uint64_t kMixer = 1'000'003;
  const Batch& batch = step.batch;
  uint64_t key = 0;
  for (const int field :
       {variant, batch.row_count, batch.generated_spans, batch.draft_rows, batch.draft_spans, step.outputs})
    key = key * kMixer + field;
  for (const bool flag : {step.samples != nullptr, step.input.continues, target_ != nullptr})
    key = 2 * key + (flag ? 1 : 0);
  return key;
}

// One copy carries it all. The edits, whose number varies between replays, come last.
Stage::Uploaded Stage::upload_input(const StepInput& input) {
  packed_input_.clear();
  const auto pack = [&]<typename Values>(const Values& values) {
    const std::byte* address = activations_->input + packed_input_.size();
    const auto bytes = std::as_bytes(std::span(values));
    packed_input_.insert(packed_input_.end(), bytes.begin(), bytes.end());
    return reinterpret_cast<const typename Values::value_type*>(address);
  };
  const BatchBuilder block = input.guesses ? as_seeing_one_another(input.batch.spans().front()) : BatchBuilder();
  // The types that need 8-byte alignment go first.
  const Row* rows = pack(input.batch.rows());
  const Row* block_rows = pack(block.rows());
  const SampleRow* samples = pack(input.samples);
  const Span* spans = pack(input.batch.spans());
  const Span* block_spans = pack(block.spans());
  const int32_t* output_rows = pack(input.output_rows);
  const LogitEdit* edits = pack(input.edits);
  device_.copy(activations_->input, packed_input_.data(), packed_input_.size());

  const Batch batch = input.batch.batch(rows, spans);
  const bool streams = target_ == nullptr && cache_ && cache_->streams_drafts(input.batch.rows(), input.batch.spans());
  return {batch,
          output_rows,
          static_cast<int>(input.output_rows.size()),
          input.samples.empty() ? nullptr : samples,
          edits,
          input,
          streams ? Batch{.rows = rows, .spans = spans, .row_count = batch.row_count, .prompts = input.batch.spans()}
                  : batch,
          {block_rows, block_spans, batch.row_count, batch.row_count, batch.row_count}};
}

void Stage::enqueue(const Uploaded& step) {
  const Batch& batch = step.batch;
  const Tap* tap = step.input.tap;
  if (model_.bridge && model_.bridge->predicts_next()) {
    const bool continues = step.input.continues;
    join_token_and_parent(batch, continues ? activations_->predicted : states_.back().data<float>(),
                          (continues ? model_ : target_->model_).output_norm.data(), activations_->residual);
  } else if (range_.first == 0) {
    embed(batch, activations_->residual);
  }
  for (int index = range_.first; index < range_.end; ++index) {
    mix(index, step);
    if (const auto layers = step.input.weighed_layers) weigh_tokens(index, *layers, batch.prompts.front());
    if (tap != nullptr && std::ranges::binary_search(tap->layers, index)) {
      const size_t width = model_.layers[index].mixer_in.source.outputs();
      tap->read(index, download(device_, activations_->projected, batch.row_count * width));
      if (index == tap->layers.back()) return;
    }
    const bool last = index + 1 == std::ssize(model_.layers);
    const bool captured = follower_ != nullptr && follower_->captures(index);
    if (!last || captured) feed_forward(model_.layers[index], activations_->residual, batch.row_count);
    if (captured) follower_->follow(index, batch);
    if (last) finish(step, captured);
  }
}

void Stage::embed(const Batch& batch, float* out) {
  device_.embed(
      {(model_.bridge ? target_->model_ : model_).embedding.loaded.get(), batch, out, model_.embedding_scale});
}

AppendArgs Stage::append_args(const AttentionMixer& attention, const Batch& batch) const {
  const RopeSpec& rope = attention.rope;
  return {.batch = batch,
          .projections = {activations_->projected, attention.gated},
          .query_norm = attention.query_norm.data(),
          .key_norm = attention.key_norm.data(),
          .epsilon = model_.epsilon,
          .rope = {rope.turns.data(), 2 * static_cast<int>(rope.turns.values.size()), rope.adjacent, rope.magnitude},
          .key_offset = attention.key_offset.data(),
          .score_scale = attention.score_scale,
          .queries = activations_->queries};
}

void Stage::mix(int index, const Uploaded& step) {
  const Batch& batch = step.batch;
  const Layer& layer = model_.layers[index];
  const int state = state_index_[index - range_.first];
  project(layer.mixer_in, activations_->residual, batch.row_count, layer.mixer_norm, activations_->projected);
  if (const auto* attention = std::get_if<AttentionMixer>(&layer.mixer)) {
    AppendArgs append = append_args(*attention, batch);
    cache_->store_rows(state, append);
    append.batch = attention->sees_block ? step.block : step.attending;
    cache_->attend(index, state, append, activations_->mixed);
  } else {
    const auto& delta = std::get<DeltaMixer>(layer.mixer);
    device_.gated_delta({.shape = delta.shape,
                         .batch = batch,
                         .in = activations_->projected,
                         .conv = delta.conv.data(),
                         .decay = delta.decay.data(),
                         .dt_bias = delta.dt_bias.data(),
                         .norm = delta.norm.data(),
                         .epsilon = model_.epsilon,
                         .state = states_[state].data<float>(),
                         .out = activations_->mixed,
                         .journal = activations_->journals[state]});
  }
  device_.matmul(added_projection(layer.mixer_out, activations_->mixed, batch.row_count, activations_->residual));
}

void Stage::feed_forward(const Layer& layer, float* residual, int rows) {
  if (const std::optional<Mixture>& mixture = layer.mixture) {
    std::vector<ExpertMatrices> experts;
    for (const Expert& expert : mixture->experts)
      experts.push_back({expert.gate_up.loaded.get(), expert.down.loaded.get()});
    project(mixture->router, residual, rows, layer.ffn_norm, activations_->projected);
    return device_.mix_experts(
        {mixture->routing, experts, activations_->projected, rows, layer.ffn_norm.data(), model_.epsilon, residual});
  }
  device_.feed_forward(projection(layer.gate_up, residual, rows, layer.ffn_norm, activations_->projected),
                       added_projection(layer.down, activations_->projected, rows, residual));
}

// After the last mixer, only the rows that yield logits matter.
void Stage::finish(const Uploaded& step, bool fed_forward) {
  if (step.outputs == 0) return;
  float* residual = activations_->residual;
  if (step.outputs < step.batch.row_count) {
    device_.gather({residual, step.output_rows, step.outputs, model_.hidden, activations_->selected});
    residual = activations_->selected;
  }
  if (!fed_forward) feed_forward(model_.layers.back(), residual, step.outputs);
  project((model_.bridge ? target_->model_ : model_).head, residual, step.outputs, model_.output_norm,
          activations_->logits);
  if (step.input.guesses)
    device_.top_tokens({activations_->logits, step.outputs, model_.vocabulary, activations_->guesses});
  if (step.samples == nullptr) return;
  device_.sample(
      {activations_->logits, step.outputs, model_.vocabulary, step.samples, step.edits, activations_->samples});
}

MatmulArgs Stage::projection(const Linear& linear, const float* in, int rows, const Constants<float>& norm,
                             float* out) const {
  return {linear.loaded.get(), in, rows, norm.data(), model_.epsilon, linear.bias.data(), false, out};
}

void Stage::project(const Linear& linear, const float* in, int rows, const Constants<float>& norm, float* out) {
  device_.matmul(projection(linear, in, rows, norm, out));
}

void Stage::sample(int first_row, std::span<const SampleRow> samples, std::span<const LogitEdit> edits,
                   std::span<const RowMask> masks) {
  const size_t width = model_.vocabulary;
  float* logits = activations_->logits + first_row * width;
  for (const RowMask& mask : masks) {
    device_.copy(activations_->mask, mask.allowed.data(), mask.allowed.size_bytes());
    device_.mask_logits({logits + mask.row * width, model_.vocabulary, activations_->mask});
  }
  const StepInput input{.samples = samples, .edits = edits};
  const Uploaded step = upload_input(input);
  device_.sample(
      {logits, static_cast<int>(samples.size()), model_.vocabulary, step.samples, step.edits, activations_->samples});
}

std::vector<float> Stage::read_logits(int rows, int first_row) {
  const size_t width = model_.vocabulary;
  return download(device_, activations_->logits + first_row * width, rows * width);
}

std::vector<Token> Stage::read_samples(int rows) { return download(device_, activations_->samples, rows); }

void Stage::set_recall(const Recall& recall) {
  if (cache_) cache_->set_recall(recall);
}

void Stage::keep(int sequence, int length) {
  if (cache_) cache_->keep(sequence, length);
}

}  // namespace tidepool
