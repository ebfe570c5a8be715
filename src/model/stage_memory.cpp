#include <algorithm>

#include "base/error.h"
#include "device/transfer.h"
#include "model/stage.h"

// What a stage holds: planning it and taking it, side by side so that they agree.
namespace tidepool {
namespace {

template <typename... Cases>
struct Overloaded : Cases... {
  using Cases::operator()...;
};
template <typename... Cases>
Overloaded(Cases...) -> Overloaded<Cases...>;

bool is_last(const Model& model, LayerRange range) {
  return range.end == std::ssize(model.layers) && range.end > range.first;
}

bool shares_embedding(const Model& model, LayerRange range) {
  return range.first == 0 && is_last(model, range) && model.tied();
}

template <typename Self, typename Visit>
void for_each_weight(Self& model, LayerRange range, const Visit& visit) {
  if (model.bridge) Bridge::for_each_weight(*model.bridge, visit);
  if (range.first == 0 && !model.bridge) visit(model.embedding);
  if (auto& inputs = model.token_inputs; inputs && range.first == 0)
    visit_present(visit, inputs->table, inputs->projection, inputs->norm);
  for (int index = range.first; index < range.end; ++index) Layer::for_each_weight(model.layers[index], visit);
  if (!is_last(model, range)) return;
  visit_present(visit, model.output_norm, model.output_norm_bias);
  if (!model.bridge && !shares_embedding(model, range)) visit(model.head);
}

template <typename T>
size_t bytes_of(const Constants<T>& constants) {
  return constants.values.size() * sizeof(T);
}

// What a range's layers keep for each sequence.
struct Holdings {
  Holdings(const Model& model, LayerRange range, const KvConfig& config) {
    const auto add = [&](auto& list, const auto& entry) {
      places.push_back(static_cast<int>(list.size()));
      list.push_back(entry);
    };
    for (int index = range.first; index < range.end; ++index) {
      const AttentionMixer* attention = model.layers[index].attention();
      if (attention == nullptr) {
        add(state_floats, std::get<DeltaMixer>(model.layers[index].mixer).shape.state_floats());
      } else if (attention->kv_layer) {
        places.push_back(places.at(*attention->kv_layer - range.first));
      } else {
        add(model.in_ring(*attention) ? in_ring : in_chunks, attention->shape);
      }
    }
    if (!in_ring.empty()) state_floats.push_back(WindowRing::ring_bytes(in_ring, config) / sizeof(float));
    if (model.bridge && model.bridge->predicts_next()) state_floats.push_back(model.hidden);
  }

  std::vector<AttentionShape> in_chunks;
  std::vector<AttentionShape> in_ring;
  std::vector<size_t> state_floats;  // in the order of Stage::states_
  std::vector<int> places;           // as Stage::state_index_
};

// The longest rows that some layers leave in each of the activations.
struct Widths {
  void add(const Layer& layer, int hidden) {
    const auto outputs = [](const Linear& linear) { return linear.present() ? linear.source.outputs() : 0; };
    projected = std::max({projected, outputs(layer.mixer_in), outputs(layer.gate_up),
                          layer.mixture ? outputs(layer.mixture->router) : 0});
    mixed = std::max(mixed, layer.mixer_out.source.inputs());
    if (layer.output_norms) branch = std::max(branch, hidden);
    if (layer.mixer_norm_bias.present() || (layer.mixture && layer.gate_up.present())) normed = hidden;
    if (const AttentionMixer* attention = layer.attention()) {
      projected = std::max(projected, Projections{.gated = attention->gated}.row_size(attention->shape));
      mixed = std::max(mixed, attention->shape.heads * attention->shape.head_size);
      branch =
          std::max({branch, outputs(attention->output_gate), attention->narrow_head > 0 ? outputs(layer.mixer_in) : 0});
    }
  }

  int projected = 0;
  int mixed = 0;
  int branch = 0;
  int normed = 0;
};

size_t source_bytes(const ExpertWeights& experts) {
  size_t bytes = 0;
  for (const ExpertSource& expert : experts.source.each) bytes += expert.bytes();
  return bytes;
}

}  // namespace

OpLimits Stage::op_limits(const Model& model, LayerRange range, const StepLimits& step) {
  OpLimits limits{.rows = step.kv.step_rows,
                  .generated_rows = step.kv.generated_rows,
                  .sampled_rows = step.output_rows,
                  .context = step.kv.context,
                  .vocabulary = model.vocabulary,
                  .paged = step.kv.paged(),
                  .sparse = step.kv.prefill.approximate()};
  for_each_weight(model, range,
                  Overloaded{[&](const Linear& linear) { limits.matrices.push_back(linear.source); },
                             [&](const ExpertWeights& experts) {
                               limits.experts.push_back({&experts.source, step.offload.expert_slots});
                             },
                             [](const auto& /*constants*/) {}});
  for (int index = range.first; index < range.end; ++index) {
    std::visit(Overloaded{[&](const AttentionMixer& mixer) { limits.attention.push_back(mixer.shape); },
                          [&](const DeltaMixer& mixer) { limits.delta.push_back(mixer.shape); }},
               model.layers[index].mixer);
  }
  return limits;
}

void Stage::load_weights(const Progress& progress) {
  size_t done = 0;
  size_t total = 0;
  for_each_weight(
      model_, range_,
      Overloaded{[&](Linear& linear) { total += linear.source.bytes(); },
                 [&](ExpertWeights& experts) { total += source_bytes(experts); }, [](auto& /*constants*/) {}});
  const auto report = [&](size_t bytes) {
    if (progress) progress(target_ != nullptr ? "loading the drafter" : "loading weights", done += bytes, total);
  };

  if (offload_.streamed > 0)
    stream_.emplace(device_, model_, offload_, [&](const Linear& linear) { report(linear.source.bytes()); });
  if (offload_.embedding) {
    embedding_backing_ = device_.allocate_host(matrix_bytes(device_.kind(), model_.embedding.source));
    if (embedding_backing_.location() == Location::pageable)
      fail(
          "the weights that the GPU cannot hold need pinned memory; raise --pinned-memory, or use --target-devices "
          "cuda:0,cpu");
  }
  const auto load_constants = [&](auto& constants) { constants.loaded = upload(device_, constants.values); };
  const auto load_linear = [&](Linear& linear) {
    load_constants(linear.bias);
    if (linear.loaded) return;  // it is streamed
    linear.loaded =
        device_.load_matrix(linear.source, &linear == &model_.embedding ? embedding_backing_.data() : nullptr);
    report(linear.source.bytes());
  };
  const auto load_experts = [&](ExpertWeights& experts) {
    experts.loaded = device_.load_experts(experts.source, {offload_.expert_slots, experts.heat});
    report(source_bytes(experts));
  };
  for_each_weight(model_, range_, Overloaded{load_linear, load_experts, load_constants});
  if (!model_.bridge && shares_embedding(model_, range_)) model_.head.loaded = model_.embedding.loaded;
  model_.check_files_unchanged();
}

void Stage::free_weights() {
  device_.forget_replays();
  stream_.reset();
  embedding_backing_ = {};
  for_each_weight(model_, range_, [](auto& weight) { weight.loaded = {}; });
  model_.head.loaded = {};
  device_.synchronize();
}

Stage::Activations::Activations(Arena& arena, const Model& model, LayerRange range, const StepLimits& limits) {
  const int token_input_width = model.token_inputs ? model.token_inputs->table.source.inputs() : 0;
  Widths widths{.projected = token_input_width};
  for (int index = range.first; index < range.end; ++index) {
    const Layer& layer = model.layers[index];
    widths.add(layer, model.hidden);
    if (const auto* delta = std::get_if<DeltaMixer>(&layer.mixer))
      journals.push_back(
          arena.take<float>(limits.accepts_drafts ? limits.kv.generated_rows * delta->shape.journal_floats() : 0));
  }
  // Behind a bridge, only drafts pass through the layers.
  const size_t step_rows = limits.kv.step_rows;
  const size_t rows = model.bridge ? limits.kv.generated_rows : step_rows;
  size_t followed = 0;
  for (int index = 0; model.bridge && index < range.end; ++index)
    followed = std::max(followed, step_rows * model.bridge->keys_and_values[index].source.outputs());
  const size_t outputs = is_last(model, range) ? limits.output_rows : 0;
  const size_t per_output = sizeof(int32_t) + sizeof(SampleRow) + kMaxEditsPerRow * sizeof(LogitEdit);
  const size_t moved_rows = limits.moves_text ? step_rows : 0;
  const size_t spans = limits.kv.sequences + moved_rows + kMaxDraftRows;
  input = arena.take<std::byte>((step_rows + kMaxDraftRows) * sizeof(Row) + spans * sizeof(Span) +
                                limits.output_rows * per_output);
  residual = arena.take<float>(rows * model.hidden);
  projected = arena.take<float>(std::max(rows * widths.projected, followed));
  queries = arena.take<float>(rows * widths.mixed);
  mixed = arena.take<float>(rows * widths.mixed);
  branch = arena.take<float>(rows * widths.branch);
  normed = arena.take<float>(rows * widths.normed);
  token_inputs = arena.take<float>(rows * token_input_width);
  selected = arena.take<float>(outputs * model.hidden);
  logits = arena.take<float>(outputs * model.vocabulary);
  samples = arena.take<Token>(outputs);
  mask = arena.take<uint32_t>(ceil_div(model.vocabulary, 32));
  const bool predicts = model.bridge && model.bridge->predicts_next();
  features = arena.take<float>(model.bridge ? step_rows * model.hidden : 0);
  bridged = arena.take<float>(predicts ? step_rows * model.hidden : 0);
  predicted = arena.take<float>(predicts ? static_cast<size_t>(limits.kv.sequences) * model.hidden : 0);
  guesses = arena.take<DraftCandidate>(model.bridge ? outputs * kTopTokens : 0);
  sources = arena.take<int32_t>(moved_rows);
  token_weights = arena.take<float>(limits.moves_text || limits.weighs_tokens ? limits.kv.context : 0);
}

MemoryUse Stage::plan_memory(DeviceKind device, const Model& model, LayerRange range, const StepLimits& limits) {
  const Holdings held(model, range, limits.kv);
  MemoryUse use;
  for_each_weight(model, range,
                  Overloaded{[&](const Linear& linear) {
                               use.weights_bytes += matrix_bytes(device, linear.source) + bytes_of(linear.bias);
                             },
                             [&](const ExpertWeights& experts) {
                               const ExpertsShape shape{&experts.source, limits.offload.expert_slots};
                               use.weights_bytes += experts_bytes(device, shape);
                               use.host_weights_bytes += experts_host_bytes(device, shape);
                             },
                             [&](const auto& constants) { use.weights_bytes += bytes_of(constants); }});
  const LayerStream::Bytes streamed = LayerStream::plan_memory(device, model, limits.offload);
  const size_t moved = streamed.host + (limits.offload.embedding ? matrix_bytes(device, model.embedding.source) : 0);
  use.weights_bytes = use.weights_bytes + streamed.device - moved;
  use.host_weights_bytes += moved;
  if (!held.in_chunks.empty()) KvCache::add_memory(held.in_chunks, limits.kv, use);
  if (!held.in_ring.empty()) WindowRing::add_memory(held.in_ring, limits.kv, use);
  for (const size_t floats : held.state_floats) use.state_bytes += floats * sizeof(float) * limits.kv.sequences;
  use.host_bytes += use.state_bytes / limits.kv.sequences * limits.saved_states;
  use.scratch_bytes += DeviceArrays<Activations>::bytes(model, range, limits);
  return use;
}

Stage::Stage(Device& device, Model& model, LayerRange range, const StepLimits& limits, const Progress& progress,
             Stage* target)
    : device_(device),
      model_(model),
      range_(range),
      offload_(limits.offload),
      target_(target),
      sequences_(limits.kv.sequences),
      activations_(device, model, range, limits) {
  const Holdings held(model, range, limits.kv);
  load_weights(progress);
  if (model.bridge) target->follower_ = this;
  if (!held.in_chunks.empty()) cache_.emplace(device, held.in_chunks, limits.kv);
  for (const size_t floats : held.state_floats) {
    const Buffer& state = states_.emplace_back(device.allocate(floats * sizeof(float) * sequences_));
    device.fill(state.data(), 0, state.bytes());
  }
  if (!states_.empty() && limits.saved_states > 0) saved_states_.emplace(device, limits.saved_states, state_bytes());
  if (!held.in_ring.empty()) ring_.emplace(device, held.in_ring, limits.kv, states_.back().data());
  state_index_ = held.places;
}

}  // namespace tidepool
