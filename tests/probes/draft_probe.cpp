// draft_probe MODEL PROMPT_TOKENS TOKEN,TOKEN,... [flags of tidepool inspect]
// Reads the first tokens as a prompt and all others but the last as branches of drafts. Then prints the drafter's
// candidates for what follows the last: a token to a line, and from a block drafter its log probability too.
#include <fmt/core.h>

#include <sstream>

#include "base/error.h"
#include "cli/commands.h"
#include "model/draft/block_model.h"

namespace tidepool {
namespace {

void probe(const std::vector<std::string>& words) {
  if (words.size() < 3) fail("usage: draft_probe MODEL PROMPT_TOKENS TOKENS [flags]");
  std::vector<std::string> command = {"inspect", words[0]};
  command.insert(command.end(), words.begin() + 3, words.end());
  auto [model, plan] = service::plan_model(Checkpoint::open(words[0]), cli::parse_arguments(command).value().settings);
  const std::unique_ptr<Device> device = open_device(plan.device);
  const Runner::Placement placement{device.get(), static_cast<int>(model.layers.size())};
  Runner runner(std::move(model), {&placement, 1}, plan.limits);

  std::vector<Token> tokens;
  std::istringstream list(words[2]);
  for (std::string token; std::getline(list, token, ',');) tokens.push_back(std::stoi(token));
  const SequenceInput prompt{.tokens = std::span(tokens).first(std::stoul(words[1]))};
  runner.forward({&prompt, 1});
  const int length = static_cast<int>(tokens.size()) - 1;
  for (int at = runner.length(0); at < length; at = runner.length(0)) {
    const std::vector<Token> tree = {tokens[at], 1, tokens[at + 1], 2};
    const std::vector<int> parents = {-1, 0, 0, 2};
    const SequenceInput draft{.kind = SpanKind::draft, .tokens = tree, .parents = parents};
    runner.forward({&draft, 1});
    runner.accept(0, at + 1 < length ? 0b101 : 0b1);
  }

  if (auto* block = dynamic_cast<BlockDraftModel*>(runner.drafter())) {
    for (const auto& [token, logprob] : block->draft_block(0, length, tokens.back()))
      fmt::print("{} {}\n", token, logprob);
  } else {
    const std::vector<SampleRow> greedy(plan.draft.width);
    for (const Token token :
         dynamic_cast<ChainDraftModel&>(*runner.drafter()).draft_chain(0, length, tokens.back(), greedy))
      fmt::print("{}\n", token);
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
