// Times the dense ops of one layer at a real model's shape, with random weights.
#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <functional>
#include <map>
#include <sstream>
#include <string>
#include <vector>

#include "base/arithmetic.h"
#include "base/error.h"
#include "device/backend.h"
#include "device/testing/random_tensor.h"
#include "device/testing/uploaded_batch.h"
#include "device/transfer.h"

namespace tidepool {
namespace {

using testing::Noise;
using testing::RandomTensor;

struct Model {
  int hidden;
  int ffn;
  int queries;  // heads times head size
  int keys;
  int vocabulary;
  DeltaShape delta;  // a model with such layers also gates its attention
  Routing routing;   // in a mixture, `ffn` is the width of an expert
};

const std::map<std::string, Model> kModels = {
    {"qwen3.6-27b", {5120, 17408, 6144, 1024, 248320, {16, 48, true}}},
    {"qwen3.6-35b-a3b", {2048, 512, 4096, 512, 248320, {16, 32, true}, {256, 8, true, SharedExpert::gated}}},
    {"qwen3.5-0.8b", {1024, 3584, 2048, 512, 248320, {16, 16, true}}},
    {"qwen3-0.6b", {1024, 3072, 2048, 1024, 151936, {}}},
    {"llama3.1-8b", {4096, 14336, 4096, 1024, 128256, {}}},
    {"smollm2-360m", {960, 2560, 960, 320, 49152, {}}},
};

struct Options {
  DeviceOptions device;
  Model model{};
  TensorType type{};
  std::vector<int> rows;
  std::string only;
  size_t cycle_bytes = 0;  // read between two visits to the same weights, so that no cache holds them
  int repeats = 0;
};

std::vector<int> numbers_in(const std::string& list) {
  std::vector<int> numbers;
  std::istringstream stream(list);
  for (std::string number; std::getline(stream, number, ',');) numbers.push_back(std::stoi(number));
  return numbers;
}

Options parse_options(int argc, char** argv) {
  std::map<std::string, std::string> flags = {{"--device", "cpu"}, {"--threads", "0"}, {"--shape", "qwen3.5-0.8b"},
                                              {"--type", "q4_k"},  {"--rows", ""},     {"--only", ""},
                                              {"--repeats", "7"},  {"--amx", "1"},     {"--precision", "int8"}};
  for (int i = 1; i < argc; i += 2) {
    if (!flags.contains(argv[i]) || i + 1 == argc)
      fail(
          "usage: dense_bench [--device cpu|cuda] [--threads N] [--shape MODEL] [--type TYPE] [--rows N,...] "
          "[--only OP] [--repeats N] [--amx 0|1] [--precision int8|f16]");
    flags[argv[i]] = argv[i + 1];
  }
  const bool gpu = flags["--device"] == "cuda";
  if (!gpu && flags["--device"] != "cpu") fail("unknown device {}; choose cpu or cuda", flags["--device"]);
  if (!kModels.contains(flags["--shape"])) fail("unknown shape {}; try qwen3.6-27b", flags["--shape"]);
  const auto type = std::ranges::find_if(tensor_types(), [&](const TypeInfo& info) {
    return std::ranges::equal(info.name, flags["--type"], [](char a, char b) { return a == std::toupper(b); });
  });
  if (type == tensor_types().end()) fail("unknown type {}; try q4_k, q8_0 or bf16", flags["--type"]);
  const Model& model = kModels.at(flags["--shape"]);
  if (model.hidden % type->block_values != 0) fail("this shape has no whole blocks of {}; try q8_0", type->name);
  return {.device = {.name = {gpu ? "cuda" : "cpu"},
                     .threads = std::stoi(flags["--threads"]),
                     .max_isa = flags["--amx"] == "0" ? CpuIsa::avx512 : CpuIsa::amx,
                     .precision = flags["--precision"] == "f16" ? Precision::f16 : Precision::int8,
                     .persistent_kernel = false},
          .model = model,
          .type = type->type,
          .rows = flags["--rows"].empty() ? std::vector{1, 8, gpu ? 2048 : 256} : numbers_in(flags["--rows"]),
          .only = flags["--only"],
          .cycle_bytes = size_t{gpu ? 512U : 96U} << 20,
          .repeats = std::max(1, std::stoi(flags["--repeats"]))};
}

// Steps of more rows are prompts: they run eagerly, as in the engine, and sample one row.
constexpr int kMaxGeneratedRows = kMaxDraftRows;

class Bench {
 public:
  explicit Bench(const Options& options) : options_(options), device_(open_device(options.device)) {}

  void run() {
    fmt::print("{} reads {:.1f} GB/s. The best of {} runs:\n", device_->name(), device_->measure_read_bandwidth() / 1e9,
               options_.repeats);
    fmt::print("{:<12}{:>6}{:>12}{:>10}{:>10}\n", "op", "rows", "us", "GB/s", "TFLOP/s");
    const Model& model = options_.model;
    const DeltaShape& delta = model.delta;
    const bool hybrid = delta.value_heads > 0;
    matmul("qkv", {hybrid ? 2 * model.queries : model.queries, model.keys, model.keys}, model.hidden, Role::input);
    matmul("attn_out", {model.hidden}, model.queries, Role::residual);
    if (hybrid) {
      matmul("delta_in", {delta.channels(), delta.outputs(), delta.value_heads, delta.value_heads}, model.hidden,
             Role::input);
      gated_delta();
    }
    if (model.routing.experts > 0) {
      experts();
    } else {
      matmul("gate_up", {model.ffn, model.ffn}, model.hidden, Role::gated);
      matmul("down", {model.hidden}, model.ffn, Role::residual);
    }
    matmul("logits", {model.vocabulary}, model.hidden, Role::logits);
    sample("greedy", {0, 0, 1, 0});
    sample("top_k", {0.7F, 20, 0.8F, 0});
    sample("top_p", {0.7F, 0, 0.9F, 0});
  }

 private:
  enum class Role : uint8_t { input, gated, residual, logits };

  bool skips(const std::string& op) const { return !options_.only.empty() && options_.only != op; }
  int copies_of(size_t bytes) const { return static_cast<int>(ceil_div(options_.cycle_bytes, bytes)); }
  Buffer random(size_t count, float deviation = 1, float mean = 0) {
    return upload(*device_, Noise(count).bells(count, deviation, mean));
  }

  // call(i) runs the op on copy i of its weights. Bytes and operations are those of one call.
  void measure(const std::string& op, int rows, int copies, size_t bytes, double operations,
               const std::function<void(int)>& call) {
    const bool prompt = rows > kMaxGeneratedRows;
    const int calls = prompt ? std::min(copies, 4) : copies;
    const auto enqueue = [&] {
      for (int i = 0; i < calls; ++i) call(i);
    };
    ++replay_key_;
    double best = 1e9;
    for (int repeat = 0; repeat <= options_.repeats; ++repeat) {
      const auto start = std::chrono::steady_clock::now();
      prompt ? enqueue() : device_->replay(replay_key_, enqueue);
      device_->synchronize();
      best = std::min(best, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / calls);
    }
    fmt::print("{:<12}{:>6}{:>12.1f}{:>10.1f}{:>10.3f}\n", op, rows, best * 1e6,
               static_cast<double>(bytes) / best / 1e9, operations / best / 1e12);
    std::fflush(stdout);
  }

  void matmul(const std::string& op, const std::vector<int>& part_rows, int columns, Role role) {
    if (skips(op)) return;
    std::vector<RandomTensor> tensors;
    MatrixSource source{.gated = role == Role::gated, .makes_logits = role == Role::logits};
    size_t bytes = 0;
    for (const int rows : part_rows) {
      source.parts.push_back(tensors.emplace_back(options_.type, rows, columns, tensors.size()).view());
      bytes += source.parts.back().bytes();
    }
    std::vector<std::unique_ptr<Matrix>> copies(copies_of(bytes));
    for (auto& copy : copies) copy = device_->load_matrix(source);
    const Buffer norm = random(columns, 0.1F, 1);
    for (const int rows : options_.rows) {
      if (role == Role::logits && rows > kMaxGeneratedRows) continue;
      device_->reserve({.rows = rows, .generated_rows = std::min(rows, kMaxGeneratedRows), .matrices = {source}});
      const Buffer in = random(static_cast<size_t>(rows) * columns);
      const Buffer out = upload(*device_, std::vector<float>(static_cast<size_t>(rows) * source.outputs()));
      measure(op, rows, static_cast<int>(copies.size()), bytes, 2.0 * rows * columns * source.rows(), [&](int copy) {
        device_->matmul({.matrix = copies[copy].get(),
                         .in = in.data<float>(),
                         .rows = rows,
                         .norm = role == Role::residual ? nullptr : norm.data<float>(),
                         .epsilon = 1e-6F,
                         .accumulate = role == Role::residual,
                         .out = out.data<float>()});
      });
    }
  }

  // Routing is uniform, and differs from call to call.
  void experts() {
    if (skips("experts")) return;
    constexpr int kRoutings = 32;
    const Model& model = options_.model;
    const Routing& routing = model.routing;
    const RandomTensor up(options_.type, model.ffn, model.hidden, 1);
    const RandomTensor down(options_.type, model.hidden, model.ffn, 2);
    const ExpertSource each{{{up.view(), up.view()}, true}, {{down.view()}}};
    const ExpertsSource source{routing, std::vector(routing.all_experts(), each)};
    const std::unique_ptr<Experts> experts = device_->load_experts(source, {});
    const Buffer norm = random(model.hidden, 0.1F, 1);
    const int shared = routing.all_experts() - routing.experts;
    for (const int rows : options_.rows) {
      device_->reserve({.rows = rows, .generated_rows = std::min(rows, kMaxGeneratedRows), .experts = {{&source}}});
      const size_t logit_count = static_cast<size_t>(rows) * routing.logits();
      const Buffer logits = random(kRoutings * logit_count);
      const Buffer in = random(static_cast<size_t>(rows) * model.hidden);
      const Buffer out = random(static_cast<size_t>(rows) * model.hidden);
      const double untouched = std::pow(1 - static_cast<double>(routing.used) / routing.experts, rows);
      const double bytes = (routing.experts * (1 - untouched) + shared) * static_cast<double>(each.bytes());
      const double operations = 6.0 * rows * (routing.used + shared) * model.hidden * model.ffn;
      measure("experts", rows, kRoutings, static_cast<size_t>(bytes), operations, [&](int call) {
        device_->mix_experts({.experts = experts.get(),
                              .logits = logits.data<float>() + call * logit_count,
                              .in = in.data<float>(),
                              .rows = rows,
                              .norm = norm.data<float>(),
                              .epsilon = 1e-6F,
                              .out = out.data<float>()});
      });
    }
  }

  void gated_delta() {
    if (skips("delta")) return;
    const DeltaShape& shape = options_.model.delta;
    const size_t state_bytes = shape.state_floats() * sizeof(float);
    const int copies = copies_of(state_bytes);
    const Buffer states = upload(*device_, std::vector<float>(copies * shape.state_floats()));
    const Buffer conv = random(static_cast<size_t>(shape.channels()) * DeltaShape::kConvWidth, 0.5F);
    const Buffer decay = random(shape.value_heads, 0.02F, -0.1F);
    const Buffer dt_bias = random(shape.value_heads);
    const Buffer norm = random(DeltaShape::kHeadSize, 0.1F, 1);
    for (const int rows : options_.rows) {
      device_->reserve({.rows = rows, .generated_rows = std::min(rows, kMaxGeneratedRows), .delta = {shape}});
      BatchBuilder builder;
      builder.add(rows > kMaxGeneratedRows ? SpanKind::prompt
                  : rows > 1               ? SpanKind::draft
                                           : SpanKind::reply,
                  0, 0, std::vector<Token>(rows));
      const testing::UploadedBatch batch(*device_, builder);
      const Buffer in = random(static_cast<size_t>(rows) * shape.row_size());
      const Buffer out = device_->allocate(sizeof(float) * rows * shape.outputs());
      // The recurrence takes a product and three multiply-adds for each element of the state.
      measure("delta", rows, copies, 2 * state_bytes, 7.0 * rows * shape.outputs() * DeltaShape::kHeadSize,
              [&](int copy) {
                device_->gated_delta({shape, batch.batch(), in.data<float>(), conv.data<float>(), decay.data<float>(),
                                      dt_bias.data<float>(), norm.data<float>(), 1e-6F,
                                      states.data<float>() + copy * shape.state_floats(), out.data<float>()});
              });
    }
  }

  void sample(const std::string& op, const SampleRow& row) {
    if (skips(op)) return;
    const int vocabulary = options_.model.vocabulary;
    for (const int rows : options_.rows) {
      if (rows > kMaxGeneratedRows) continue;
      device_->reserve({.rows = rows, .generated_rows = rows, .sampled_rows = rows, .vocabulary = vocabulary});
      const Buffer logits = random(static_cast<size_t>(rows) * vocabulary, 3);
      const Buffer settings = upload(*device_, std::vector(rows, row));
      const Buffer out = device_->allocate(sizeof(Token) * rows);
      measure(op, rows, 16, logits.bytes(), 0, [&](int /*copy*/) {
        device_->sample(
            {logits.data<float>(), rows, vocabulary, settings.data<SampleRow>(), nullptr, out.data<Token>()});
      });
    }
  }

  Options options_;
  std::unique_ptr<Device> device_;
  uint64_t replay_key_ = 0;
};

}  // namespace
}  // namespace tidepool

int main(int argc, char** argv) try {
  tidepool::Bench(tidepool::parse_options(argc, argv)).run();
} catch (const std::exception& error) {
  std::fprintf(stderr, "dense_bench: %s\n", error.what());
  return 1;
}
