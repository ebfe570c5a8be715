// engine_probe MODEL TOKENS.i32 LOGITS.f32 --prompt N [flags of tidepool inspect]
// Feeds the first N tokens as a prompt and the rest one by one as a reply, and writes every token's logits.

#include <fmt/core.h>

#include <algorithm>
#include <fstream>

#include "base/error.h"
#include "cli/commands.h"

namespace tidepool {
namespace {

constexpr int kDefaultStep = 256;

std::vector<Token> read_tokens(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  std::vector<Token> tokens;
  for (Token token = 0; file.read(reinterpret_cast<char*>(&token), sizeof token);) tokens.push_back(token);
  return tokens;
}

void probe(const std::vector<std::string>& words) {
  if (words.size() < 5 || words[3] != "--prompt") fail("usage: engine_probe MODEL TOKENS LOGITS --prompt N [flags]");
  std::vector<std::string> command = {"inspect", words[0]};
  command.insert(command.end(), words.begin() + 5, words.end());
  Settings settings = cli::parse_arguments(command).value().settings;
  const std::vector<Token> tokens = read_tokens(words[1]);
  const size_t prompt = std::min(std::stoul(words[4]), tokens.size());
  settings.output_rows = settings.step_tokens.value_or(kDefaultStep);
  settings.step_tokens = settings.output_rows;

  auto [model, plan] = service::plan_model(Checkpoint::open(words[0]), settings);
  const std::unique_ptr<Device> device = open_device(plan.device);
  const Runner::Placement placement{device.get(), static_cast<int>(model.layers.size())};
  Runner runner(std::move(model), {&placement, 1}, plan.limits);

  std::ofstream out(words[2], std::ios::binary);
  for (size_t done = 0; done < tokens.size();) {
    const size_t count = done < prompt ? std::min<size_t>(plan.limits.output_rows, prompt - done) : 1;
    const SequenceInput step{.kind = done < prompt ? SpanKind::prompt : SpanKind::reply,
                             .tokens = std::span(tokens).subspan(done, count),
                             .outputs = static_cast<int>(count)};
    runner.forward({&step, 1});
    const std::vector<float> logits = runner.read_logits();
    out.write(reinterpret_cast<const char*>(logits.data()),
              static_cast<std::streamsize>(logits.size() * sizeof(float)));
    done += count;
  }
}

}  // namespace
}  // namespace tidepool

int main(int argc, char** argv) try {
  tidepool::probe({argv + 1, argv + argc});
  return 0;
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
