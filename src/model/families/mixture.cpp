#include <fmt/core.h>

#include <array>

#include "model/families/blocks.h"

// Files keep a layer's experts one by one, or stacked in a tensor for each projection, or with gate and up in one.
namespace tidepool {
namespace {

constexpr int kMaxExperts = 4096;

// What a family's Hugging Face files call them. GGUF has one set of names.
struct Spelling {
  std::string_view router;
  std::string_view stacked_gate_up;
  std::string_view stacked_down;
  std::array<std::string_view, 3> single;  // gate, up and down, with the expert's number to fill in
};

constexpr std::array kSpellings = {
    Spelling{"mlp.gate",
             "mlp.experts.gate_up_proj",
             "mlp.experts.down_proj",
             {"mlp.experts.{}.gate_proj", "mlp.experts.{}.up_proj", "mlp.experts.{}.down_proj"}},
    Spelling{"block_sparse_moe.gate",
             "",
             "",
             {"block_sparse_moe.experts.{}.w1", "block_sparse_moe.experts.{}.w3", "block_sparse_moe.experts.{}.w2"}},
    Spelling{"block_sparse_moe.router.layer", "block_sparse_moe.input_linear.weight",
             "block_sparse_moe.output_linear.weight"},
    Spelling{"router.proj", "experts.gate_up_proj", "experts.down_proj"},
};

MatrixSource unbiased(const Reader& reader, const Linear& linear) {
  if (linear.bias.present()) reader.refuse("experts with biases are not supported");
  return linear.source;
}

class ExpertReader {
 public:
  ExpertReader(const Reader& reader, const Spelling& spelling, int hidden, int count)
      : reader_(reader),
        spelling_(spelling),
        hidden_(hidden),
        count_(count),
        width_(reader.find_count({"expert_feed_forward_length", "moe_intermediate_size"}).value_or(0)) {
    if (width_ == 0) width_ = reader.positive_count({"feed_forward_length", "intermediate_size"});
  }

  ExpertSource read(int index) const {
    const Name down{"ffn_down_exps.weight", spelling_.stacked_down};
    if (!reader_.is_gguf() && !reader_.has_tensor(down) && !spelling_.single[0].empty()) return read_single(index);
    const Name both{"ffn_gate_up_exps.weight", spelling_.stacked_gate_up};
    const std::vector<TensorView> gate_up =
        reader_.has_tensor(both) || !reader_.is_gguf()
            ? std::vector{slice(both, 2 * count_, 2 * index, width_, hidden_),
                          slice(both, 2 * count_, 2 * index + 1, width_, hidden_)}
            : std::vector{slice({"ffn_gate_exps.weight", ""}, count_, index, width_, hidden_),
                          slice({"ffn_up_exps.weight", ""}, count_, index, width_, hidden_)};
    return {{gate_up}, {{slice(down, count_, index, hidden_, width_)}}};
  }

 private:
  ExpertSource read_single(int index) const {
    const auto name = [&](size_t which) { return fmt::format(fmt::runtime(spelling_.single[which]), index); };
    return {unbiased(reader_, reader_.linear(hidden_, {{{"", name(0)}, width_}, {{"", name(1)}, width_}})),
            unbiased(reader_, reader_.linear(width_, {{{"", name(2)}, hidden_}}))};
  }

  // One of `count` matrices that lie one after another.
  TensorView slice(Name name, int count, int index, int rows, int columns) const {
    const TensorView& all = reader_.tensor(name);
    if (all.rows != int64_t{count} * rows || all.columns != columns || columns % kMatrixColumnMultiple != 0) {
      reader_.refuse(
          fmt::format("its experts' {} is {} by {}, where its settings call for {} by {}, the latter a multiple of {}",
                      reader_.is_gguf() ? name.gguf : name.huggingface, all.rows, all.columns, int64_t{count} * rows,
                      columns, kMatrixColumnMultiple));
    }
    return all.slice(index * rows, rows);
  }

  const Reader& reader_;
  const Spelling& spelling_;
  int hidden_;
  int count_;
  int width_;
};

void add_shared_expert(const Reader& reader, int hidden, Mixture& mixture) {
  const std::string module =
      reader.has_module({"", "mlp.shared_experts.up_proj"}) ? "mlp.shared_experts" : "mlp.shared_expert";
  const std::string gate = module + ".gate_proj";
  if (!reader.has_module({"ffn_gate_shexp", gate})) return;
  const int width = reader.weight({"ffn_gate_shexp", gate}).rows;
  const Linear gate_up =
      reader.linear(hidden, {{{"ffn_gate_shexp", gate}, width}, {{"ffn_up_shexp", module + ".up_proj"}, width}});
  const Linear down = reader.linear(width, {{{"ffn_down_shexp", module + ".down_proj"}, hidden}});
  mixture.experts.source.each.push_back({unbiased(reader, gate_up), unbiased(reader, down)});
  mixture.routing().shared = SharedExpert::whole;
  if (const Name logit{"ffn_gate_inp_shexp", "mlp.shared_expert_gate"}; reader.has_module(logit)) {
    mixture.router.source.parts.push_back(reader.linear(hidden, {{logit, 1}}).source.parts.front());
    mixture.routing().shared = SharedExpert::gated;
  }
}

Mixture read_spelled(const Reader& reader, int hidden, Activation activation, const Spelling& spelling, int count) {
  Mixture mixture;
  mixture.routing() = {.experts = count,
                       .used = reader.positive_count({"expert_used_count", "num_experts_per_tok"},
                                                     reader.find_count({"", "top_k_experts"})),
                       .normalized = reader.find_count({"", "norm_topk_prob"}) != 0};
  if (count > kMaxExperts || mixture.routing().used > count)
    reader.refuse(fmt::format("it uses {} of {} experts, which is out of range", mixture.routing().used, count));
  if (reader.has_tensor({"", "shared_mlp.input_linear.weight"}))
    reader.refuse("Granite's shared expert is not supported");
  mixture.router.source = unbiased(reader, reader.linear(hidden, {{{"ffn_gate_inp", spelling.router}, count}}));
  mixture.router.source.makes_logits = true;
  const ExpertReader experts(reader, spelling, hidden, count);
  for (int index = 0; index < count; ++index) mixture.experts.source.each.push_back(experts.read(index));
  add_shared_expert(reader, hidden, mixture);
  for (ExpertSource& expert : mixture.experts.source.each) {
    expert.gate_up.gated = true;
    expert.gate_up.activation = activation;
  }
  return mixture;
}

}  // namespace

std::optional<Mixture> read_mixture(const Reader& reader, int hidden, Activation activation) {
  for (const Spelling& spelling : kSpellings) {
    if (const Name router{"ffn_gate_inp", spelling.router}; reader.has_module(router))
      return read_spelled(reader, hidden, activation, spelling, reader.weight(router).rows);
  }
  return {};
}

}  // namespace tidepool
