#include <algorithm>
#include <array>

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

bool is_last(const Model& model, LayerRange range) { return range.end == std::ssize(model.layers); }

bool shares_embedding(const Model& model, LayerRange range) {
  return range.first == 0 && is_last(model, range) && model.tied();
}

template <typename Self, typename Visit>
void for_each_weight(Self& model, LayerRange range, const Visit& visit) {
  if (model.bridge) Bridge::for_each_weight(*model.bridge, visit);
  if (range.first == 0 && !model.bridge) visit(model.embedding);
  for (int index = range.first; index < range.end; ++index) Layer::for_each_weight(model.layers[index], visit);
  if (!is_last(model, range)) return;
  visit(model.output_norm);
  if (!model.bridge && !shares_embedding(model, range)) visit(model.head);
}

template <typename T>
size_t bytes_of(const Constants<T>& constants) {
  return constants.values.size() * sizeof(T);
}

// Per sequence, in the order of Stage::states_.
std::vector<size_t> state_floats(const Model& model, const OpLimits& ops) {
  std::vector<size_t> floats;
  for (const DeltaShape& shape : ops.delta) floats.push_back(shape.state_floats());
  if (model.bridge && model.bridge->predicts_next()) floats.push_back(model.hidden);
  return floats;
}

void check_kernels(DeviceKind device, const OpLimits& ops) {
  if (device == DeviceKind::cuda && ops.experts.width > 0)
    fail("mixtures of experts run only on the CPU; use --device cpu");
  for (const MatrixSource& matrix : ops.matrices) {
    for (const TensorView& part : matrix.parts) {
      if (!has_kernels(device, part.type))
        fail("{} weights run only on the CPU; use --device cpu, or a file such as Q4_K_M", type_info(part.type).name);
    }
  }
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
                             [](const auto& /*constants*/) {}});
  for (int index = range.first; index < range.end; ++index) {
    std::visit(Overloaded{[&](const AttentionMixer& mixer) { limits.attention.push_back(mixer.shape); },
                          [&](const DeltaMixer& mixer) { limits.delta.push_back(mixer.shape); }},
               model.layers[index].mixer);
    if (const std::optional<Mixture>& mixture = model.layers[index].mixture) {
      for (const Expert& expert : mixture->experts)
        limits.experts = {model.hidden, std::max(limits.experts.width, expert.down.source.inputs())};
    }
  }
  return limits;
}

void Stage::load_weights(const Progress& progress) {
  size_t done = 0;
  size_t total = 0;
  for_each_weight(model_, range_,
                  Overloaded{[&](Linear& linear) { total += linear.source.bytes(); }, [](auto& /*constants*/) {}});

  const auto load_constants = [&](auto& constants) { constants.loaded = upload(device_, constants.values); };
  const auto load_linear = [&](Linear& linear) {
    linear.loaded = device_.load_matrix(linear.source);
    load_constants(linear.bias);
    done += linear.source.bytes();
    if (progress) progress(target_ != nullptr ? "loading the drafter" : "loading weights", done, total);
  };
  for_each_weight(model_, range_, Overloaded{load_linear, load_constants});
  if (!model_.bridge && shares_embedding(model_, range_)) model_.head.loaded = model_.embedding.loaded;
}

void Stage::free_weights() {
  device_.forget_replays();
  for_each_weight(model_, range_, [](auto& weight) { weight.loaded = {}; });
  model_.head.loaded = {};
  device_.synchronize();
}

Stage::Activations::Activations(Carver& carver, const Model& model, LayerRange range, const StepLimits& limits) {
  int projected_width = 0;
  int mixed_width = 0;
  for (int index = range.first; index < range.end; ++index) {
    const Layer& layer = model.layers[index];
    const Linear& first_of_ffn = layer.mixture ? layer.mixture->router : layer.gate_up;
    projected_width = std::max({projected_width, layer.mixer_in.source.outputs(), first_of_ffn.source.outputs()});
    mixed_width = std::max(mixed_width, layer.mixer_out.source.inputs());
    if (const auto* delta = std::get_if<DeltaMixer>(&layer.mixer))
      journals.push_back(
          carver.take<float>(limits.accepts_drafts ? limits.kv.generated_rows * delta->shape.journal_floats() : 0));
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
  input = carver.take<std::byte>((step_rows + kMaxDraftRows) * sizeof(Row) + spans * sizeof(Span) +
                                 limits.output_rows * per_output);
  residual = carver.take<float>(rows * model.hidden);
  projected = carver.take<float>(std::max(rows * projected_width, followed));
  queries = carver.take<float>(rows * mixed_width);
  mixed = carver.take<float>(rows * mixed_width);
  selected = carver.take<float>(outputs * model.hidden);
  logits = carver.take<float>(outputs * model.vocabulary);
  samples = carver.take<Token>(outputs);
  mask = carver.take<uint32_t>(ceil_div(model.vocabulary, 32));
  const bool predicts = model.bridge && model.bridge->predicts_next();
  features = carver.take<float>(model.bridge ? step_rows * model.hidden : 0);
  bridged = carver.take<float>(predicts ? step_rows * model.hidden : 0);
  predicted = carver.take<float>(predicts ? static_cast<size_t>(limits.kv.sequences) * model.hidden : 0);
  guesses = carver.take<Guess>(model.bridge ? outputs * kTopTokens : 0);
  sources = carver.take<int32_t>(moved_rows);
  token_weights = carver.take<float>(limits.moves_text || limits.weighs_tokens ? limits.kv.context : 0);
}

MemoryUse Stage::plan_memory(DeviceKind device, const Model& model, LayerRange range, const StepLimits& limits) {
  const OpLimits ops = op_limits(model, range, limits);
  check_kernels(device, ops);
  MemoryUse use;
  for_each_weight(model, range,
                  Overloaded{[&](const Linear& linear) {
                               use.weights_bytes += matrix_bytes(device, linear.source) + bytes_of(linear.bias);
                             },
                             [&](const auto& constants) { use.weights_bytes += bytes_of(constants); }});
  if (!ops.attention.empty()) KvCache::add_memory(ops.attention, limits.kv, use);
  for (const size_t floats : state_floats(model, ops)) use.state_bytes += floats * sizeof(float) * limits.kv.sequences;
  use.host_bytes += use.state_bytes / limits.kv.sequences * limits.saved_states;
  use.scratch_bytes += Carved<Activations>::bytes(model, range, limits);
  return use;
}

Stage::Stage(Device& device, Model& model, LayerRange range, const StepLimits& limits, const Progress& progress,
             Stage* target)
    : device_(device),
      model_(model),
      range_(range),
      target_(target),
      sequences_(limits.kv.sequences),
      activations_(device, model, range, limits) {
  const OpLimits ops = op_limits(model, range, limits);
  load_weights(progress);
  if (model.bridge) target->follower_ = this;
  if (!ops.attention.empty()) cache_.emplace(device, ops.attention, limits.kv);
  for (const size_t floats : state_floats(model, ops)) {
    const Buffer& state = states_.emplace_back(device.allocate(floats * sizeof(float) * sequences_));
    device.fill(state.data(), 0, state.bytes());
  }
  if (!states_.empty() && limits.saved_states > 0) saved_states_.emplace(device, limits.saved_states, state_bytes());
  std::array<int, std::variant_size_v<decltype(Layer::mixer)>> seen{};
  for (int index = range.first; index < range.end; ++index)
    state_index_.push_back(seen[model.layers[index].mixer.index()]++);
}

std::vector<float> Stage::save_state(int sequence) {
  std::vector<float> saved;
  for (const Buffer& state : states_) {
    const size_t floats = state.bytes() / sizeof(float) / sequences_;
    const std::vector<float> part = download(device_, state.data<float>() + sequence * floats, floats);
    saved.insert(saved.end(), part.begin(), part.end());
  }
  return saved;
}

void Stage::restore_state(int sequence, std::span<const float> saved) {
  for (const Buffer& state : states_) {
    const size_t bytes = state.bytes() / sequences_;
    if (saved.empty()) {
      device_.fill(state.data() + sequence * bytes, 0, bytes);
    } else {
      device_.copy(state.data() + sequence * bytes, saved.data(), bytes);
      saved = saved.subspan(bytes / sizeof(float));
    }
  }
}

size_t Stage::state_bytes() const {
  size_t bytes = 0;
  for (const Buffer& state : states_) bytes += state.bytes() / sequences_;
  return bytes;
}

std::span<std::byte> Stage::slot_bytes(int slot) {
  return saved_states_ ? std::span(saved_states_->home(slot).data, state_bytes()) : std::span<std::byte>();
}

void Stage::save_to_slot(int sequence, int slot) {
  std::byte* next = slot_bytes(slot).data();
  for (const Buffer& state : states_) {
    const size_t bytes = state.bytes() / sequences_;
    device_.copy(next, state.data() + sequence * bytes, bytes);
    next += bytes;
  }
}

void Stage::restore_from_slot(int sequence, int slot) {
  const std::span<std::byte> saved = slot_bytes(slot);
  restore_state(sequence, {reinterpret_cast<const float*>(saved.data()), saved.size() / sizeof(float)});
}

}  // namespace tidepool
