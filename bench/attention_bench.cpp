// Times the ops of an attention layer at a real model's shape, with random keys.
#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <functional>
#include <map>
#include <string>
#include <utility>

#include "base/error.h"
#include "device/backend.h"
#include "device/testing/attention_rig.h"
#include "plan/settings.h"

namespace tidepool {
namespace {

using testing::AttentionRig;
using testing::RigOptions;

const std::map<std::string, RigOptions> kModels = {
    {"qwen3.6-27b", {.shape = {24, 4, 256}, .gated = true, .norms = true, .rope = {.dimensions = 64}}},
    {"qwen3.5-0.8b", {.shape = {8, 2, 256}, .gated = true, .norms = true, .rope = {.dimensions = 64}}},
    {"qwen3-0.6b", {.shape = {16, 8, 128}, .norms = true, .rope = {.dimensions = 128}}},
    {"llama3.1-8b", {.shape = {32, 8, 128}, .rope = {.dimensions = 128}}},
    {"smollm2-360m", {.shape = {15, 5, 64}, .rope = {.dimensions = 64}}},
};

constexpr int kRecentPages = 16;
constexpr int kRounds = 8;  // of all layers in one replay

struct Options {
  DeviceOptions device;
  RigOptions layer;
  int depth = 0;
  int rows = 0;    // of a draft or batch
  int layers = 0;  // taken in turn, so that no cache holds one
  int repeats = 0;
};

Options parse_options(int argc, char** argv) {
  std::map<std::string, std::string> flags = {{"--device", "cpu"}, {"--threads", "0"},  {"--shape", "qwen3.6-27b"},
                                              {"--type", "q8_0"},  {"--depth", "8192"}, {"--context", "0"},
                                              {"--pool", "4096"},  {"--prompt", "256"}, {"--rows", "1"},
                                              {"--layers", "4"},   {"--repeats", "7"},  {"--density", "0"}};
  for (int i = 1; i < argc; i += 2) {
    if (!flags.contains(argv[i]) || i + 1 == argc)
      fail(
          "usage: attention_bench [--device cpu|cuda] [--shape MODEL] [--type TYPE] "
          "[--threads|--depth|--context|--pool|--prompt|--rows|--layers|--repeats N]... [--density PERCENT]");
    flags[argv[i]] = argv[i + 1];
  }
  const bool gpu = flags["--device"] == "cuda";
  if (!gpu && flags["--device"] != "cpu") fail("unknown device {}; choose cpu or cuda", flags["--device"]);
  if (!kModels.contains(flags["--shape"])) fail("unknown shape {}; try qwen3.6-27b", flags["--shape"]);
  const auto type = std::ranges::find(kKvTypeNames, flags["--type"]) - kKvTypeNames.begin();
  if (type == kKvTypes) fail("unknown type {}; try q8_0", flags["--type"]);
  const auto number = [&](const std::string& flag, int least, int most = 1 << 24) {
    const int value = std::atoi(flags[flag].c_str());
    if (value < least || value > most) fail("{} is {}; choose {} to {}", flag, flags[flag], least, most);
    return value;
  };
  Options options{.device = {.name = {gpu ? "cuda" : "cpu"}, .threads = number("--threads", 0)},
                  .layer = kModels.at(flags["--shape"]),
                  .depth = number("--depth", 0),
                  .rows = number("--rows", 1, kMaxDraftRows),
                  .layers = number("--layers", 1),
                  .repeats = number("--repeats", 1)};
  RigOptions& layer = options.layer;
  const int pool = number("--pool", 1024);
  layer.shape.key_type = layer.shape.value_type = static_cast<KvType>(type);
  layer.rows = number("--prompt", options.rows);
  layer.context = std::max(number("--context", 0), options.depth + layer.rows);
  layer.slots = pool / kPageTokens;
  layer.recall = {pool, kRecentPages, layer.slots / 2 - kChunkPages - kRecentPages};
  layer.capacity = layer.slots;
  layer.shuffled = false;
  if (const int percent = number("--density", 0, 100))
    layer.sparsity = {kRecentPages / kChunkPages, 0, static_cast<float>(percent) / 100};
  return options;
}

class Bench {
 public:
  explicit Bench(const Options& options) : options_(options), device_(open_device(options.device)) {
    for (int i = 0; i < options.layers; ++i)
      layers_.emplace_back(*device_, options.layer).write_history(0, options.depth);
  }

  void run() {
    fmt::print("{}, after {} tokens. The median of {} runs, per layer:\n", device_->name(), options_.depth,
               options_.repeats);
    dense_decode();
    prefill("prompt, backings on the device");
    for (AttentionRig& layer : layers_) layer.move_to_host(0, options_.depth);
    prefill("prompt, backings on the host");
    paged_decode("decode, repeated queries", false);
    paged_decode("decode, fresh queries", true);
  }

 private:
  double median_seconds(const std::function<void()>& enqueue) {
    std::vector<double> times;
    for (int repeat = 0; repeat <= options_.repeats; ++repeat) {
      device_->synchronize();
      const auto start = std::chrono::steady_clock::now();
      enqueue();
      device_->synchronize();
      if (repeat > 0) times.push_back(std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    }
    std::ranges::sort(times);
    return times[times.size() / 2];
  }

  double replayed_microseconds(bool fresh_queries, const std::function<void(AttentionRig&)>& ops) {
    for (AttentionRig& layer : layers_) layer.set_span(SpanKind::reply, 0, options_.depth, options_.rows);
    const auto record = [&] {
      for (int round = 0; round < kRounds; ++round) {
        for (AttentionRig& layer : layers_) {
          layer.draw_projections(fresh_queries ? round + 1 : 1);
          ops(layer);
        }
      }
    };
    ++replay_key_;
    return 1e6 * median_seconds([&] { device_->replay(replay_key_, record); }) / kRounds / options_.layers;
  }

  void dense_decode() {
    const auto set_capacity = [&](int capacity) {
      for (AttentionRig& layer : layers_) layer.choice.capacity = capacity;
    };
    set_capacity(0);
    const double time = replayed_microseconds(true, &AttentionRig::step);
    set_capacity(options_.layer.capacity);
    const double bytes = static_cast<double>(options_.layer.shape.chunk_bytes()) * options_.depth / kChunkTokens;
    fmt::print("{:<30}{:>10.1f} us, {:.0f} GB/s\n", "decode, every page", time, bytes / time / 1e3);
  }

  // Kernels overlap, so an op's time is what it adds to those before it.
  void paged_decode(const char* name, bool fresh_queries) {
    constexpr std::array kOps = {&AttentionRig::append, &AttentionRig::choose_pages, &AttentionRig::fetch_pages,
                                 &AttentionRig::attend};
    std::array<double, kOps.size()> times{};
    PoolCounters before{};
    for (size_t last = 0; last < kOps.size(); ++last) {
      before = layers_[0].counters();
      times[last] = replayed_microseconds(fresh_queries, [&](AttentionRig& layer) {
        // Without attention, fetching does its own copying.
        std::byte** slots = last + 1 < kOps.size() ? std::exchange(layer.choice.slots, nullptr) : layer.choice.slots;
        for (size_t op = 0; op <= last; ++op) (layer.*kOps[op])();
        layer.choice.slots = slots;
      });
    }
    const PoolCounters after = layers_[0].counters();
    fmt::print(
        "{:<30}{:>10.1f} us: append {:.1f}, choose {:.1f}, fetch {:.1f}, attend {:.1f}; {:.0f} % missed\n", name,
        times[3], times[0], times[1] - times[0], times[2] - times[1], times[3] - times[2],
        100.0 * static_cast<double>(after.missed - before.missed) / static_cast<double>(after.chosen - before.chosen));
  }

  void prefill(const char* name) {
    AttentionRig& layer = layers_[0];
    const int rows = options_.layer.rows;
    layer.set_span(SpanKind::prompt, 0, options_.depth, rows);
    const double seconds = median_seconds([&] { layer.step(); });
    const double operations =
        4.0 * rows * (options_.depth + (rows + 1) / 2.0) * static_cast<double>(layer.output_size());
    fmt::print("{:<30}{:>10.1f} us, {:.3f} TFLOP/s\n", name, seconds * 1e6, operations / seconds / 1e12);
    if (!options_.layer.sparsity) return;

    layer.set_span(SpanKind::prompt, 0, options_.depth, rows, true);
    const double sparse = median_seconds([&] { layer.step(); });
    const double choosing = median_seconds([&] { layer.choose_blocks(); });
    const auto [visible, kept] = download(*device_, layer.block_counters, 1)[0];
    fmt::print("{:<30}{:>10.1f} us, {:.1f} of it choosing: {:.3f} of that time at density {:.3f}\n", "  sparse",
               sparse * 1e6, choosing * 1e6, sparse / seconds,
               static_cast<double>(kept) / static_cast<double>(visible));
  }

  Options options_;
  std::unique_ptr<Device> device_;
  std::deque<AttentionRig> layers_;
  uint64_t replay_key_ = 0;
};

}  // namespace
}  // namespace tidepool

int main(int argc, char** argv) {
  try {
    tidepool::Bench(tidepool::parse_options(argc, argv)).run();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
