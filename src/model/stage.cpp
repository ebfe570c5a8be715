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

}  // namespace

void Stage::forward(const StepInput& input, Stage* previous) {
  if (previous != nullptr) receive(*previous, input.batch.rows().size());
  if (ring_) ring_->open(input.batch.spans());
  const Uploaded step = upload_input(input);
  if (input.takes_sample) take_sample(step);
  const std::optional<int> variant = cache_ ? cache_->replay_variant() : 0;
  if (step.attending.prompts.empty() && variant && !stream_) {
    device_.replay(replay_key(step, *variant), [&] { enqueue(step); });
  } else {
    enqueue(step);
  }
  if (device_.reads_sources()) model_.check_files_unchanged();
  for (const Span& span : input.batch.spans()) {
    if (ring_ && span.kind != SpanKind::draft) ring_->close(span.sequence, span.start + span.rows);
  }
  if (activations_->predicted != nullptr) {
    const size_t width = model_.hidden;
    device_.copy(activations_->predicted + input.batch.spans().front().sequence * width, activations_->residual,
                 width * sizeof(float));
  }
}

// A kernel does this, since a copy between two steps would cost as much as waiting for the host.
void Stage::take_sample(const Uploaded& step) {
  if (taken_sample_.bytes() == 0) taken_sample_ = device_.allocate_host(sizeof(Token));
  const bool pinned = taken_sample_.location() == Location::pinned;
  device_.next_row({const_cast<Row*>(step.batch.rows), const_cast<Span*>(step.batch.spans),
                    const_cast<SampleRow*>(step.samples), step.input.samples.front().noise_key, activations_->samples,
                    pinned ? taken_sample_.data<Token>() : nullptr});
  if (!pinned) device_.copy(taken_sample_.data(), activations_->samples, sizeof(Token));
  device_.mark();
}

void Stage::receive(Stage& previous, size_t rows) {
  const auto take = [&](float* to, const float* from, size_t width) {
    const std::vector<float> values = download(previous.device_, from, rows * width);
    device_.copy(to, values.data(), values.size() * sizeof(float));
  };
  take(activations_->residual, previous.activations_->residual, model_.hidden);
  if (model_.token_inputs)
    take(activations_->token_inputs, previous.activations_->token_inputs, model_.token_inputs->table.source.inputs());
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
  if (!input.takes_sample) device_.copy(activations_->input, packed_input_.data(), packed_input_.size());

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
    if (model_.token_inputs) embed_for_layers(batch);
  }
  for (int index = range_.first; index < range_.end; ++index) {
    if (stream_) stream_->acquire(index);
    mix(index, step);
    if (const auto layers = step.input.weighed_layers) weigh_tokens(index, *layers, batch.prompts.front());
    if (tap != nullptr && std::ranges::binary_search(tap->layers, index)) {
      const AttentionMixer& attention = *model_.layers[index].attention();
      const size_t width = Projections{.gated = attention.gated}.row_size(attention.shape);
      tap->read(index, download(device_, activations_->projected, batch.row_count * width));
      if (index == tap->layers.back()) return;
    }
    const bool last = index + 1 == std::ssize(model_.layers);
    const bool captured = follower_ != nullptr && follower_->captures(index);
    // Those two read more of each row than its residual stream.
    const bool all_rows = !last || captured || model_.layers[index].parallel || model_.layers[index].token_gate;
    if (all_rows) feed_forward(index, activations_->residual, batch.row_count);
    if (captured) follower_->follow(index, batch);
    if (last) finish(step, all_rows);
    if (stream_) stream_->release(index);
  }
}

// After the last mixer, only the rows that yield logits matter.
void Stage::finish(const Uploaded& step, bool fed_forward) {
  if (step.outputs == 0) return;
  float* residual = activations_->residual;
  if (step.outputs < step.batch.row_count) {
    device_.gather({residual, step.output_rows, step.outputs, model_.hidden, activations_->selected});
    residual = activations_->selected;
  }
  if (!fed_forward) feed_forward(range_.end - 1, residual, step.outputs);
  device_.matmul(block_input((model_.bridge ? target_->model_ : model_).head, residual, step.outputs,
                             model_.output_norm, model_.output_norm_bias, activations_->logits));
  if (model_.logit_cap > 0) device_.cap({activations_->logits, step.outputs, model_.vocabulary, model_.logit_cap});
  if (step.input.guesses)
    device_.top_tokens({activations_->logits, step.outputs, model_.vocabulary, activations_->guesses});
  if (step.samples == nullptr) return;
  device_.sample(
      {activations_->logits, step.outputs, model_.vocabulary, step.samples, step.edits, activations_->samples});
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

Token Stage::read_taken_sample() {
  device_.await_mark();
  return *taken_sample_.data<Token>();
}

PagingStats Stage::read_stats() {
  PagingStats stats = cache_ ? cache_->read_stats() : PagingStats{};
  for (const Layer& layer : model_.layers) {
    if (offload_.expert_slots == 0 || !layer.mixture || !layer.mixture->experts.loaded) continue;
    const ExpertUse use = layer.mixture->experts.loaded->read_use();
    stats += {.experts_chosen = use.chosen, .experts_in = use.missed};
  }
  return stats;
}

void Stage::set_recall(const Recall& recall) {
  if (cache_) cache_->set_recall(recall);
}

void Stage::keep(int sequence, int length) {
  if (cache_) cache_->keep(sequence, length);
}

}  // namespace tidepool
