// Times the reply parser and the cache's lookups on an input, and on ten times as much.
#include <fmt/core.h>
#include <malloc.h>

#include <algorithm>
#include <functional>
#include <numeric>
#include <string>
#include <vector>

#include "base/stopwatch.h"
#include "device/testing/random_tensor.h"
#include "kv/prefix/text_finder.h"
#include "text/reply/reply_parser.h"

namespace tidepool {
namespace {

struct Cost {
  double seconds;
  size_t bytes;  // the most that were seen on the heap
};

size_t heap_bytes() { return mallinfo2().uordblks + mallinfo2().hblkhd; }

void report(std::string_view name, int size, const std::function<Cost(int)>& run) {
  const auto best = [&](int of_size) {
    std::vector<Cost> costs(7);
    for (Cost& cost : costs) cost = run(of_size);
    return std::ranges::min(costs, {}, &Cost::seconds);
  };
  const Cost small = best(size);
  const Cost large = best(10 * size);
  fmt::print("{:<40}{:>9.2f} ms{:>7.1f} times{:>9} to {} KiB\n", name, 1000 * large.seconds,
             large.seconds / small.seconds, small.bytes >> 10, large.bytes >> 10);
}

// A reply is `head`, then `unit` over and over, then `tail`.
struct Reply {
  std::string name;
  CallSyntax syntax;
  std::string head, unit, tail;
};

std::vector<Reply> replies() {
  using enum CallSyntax;
  const std::string json = R"({"name": "f", "arguments": {"s": ")";
  const std::string xml_value = "<tool_call>\n<function=f>\n<parameter=s>\n";
  const std::string xml_end = "\n</parameter>\n</function>\n</tool_call>";
  const std::string line = "if (a < b) return <p>c</p>; ";
  return {{"prose", xml, "", "The tide came in. ", ""},
          {"a long JSON argument", tagged_json, "<tool_call>" + json, line, "\"}}</tool_call>"},
          {"a long bare JSON argument", bare_json, json, line, "\"}}"},
          {"a long XML argument", xml, xml_value, line, xml_end},
          {"a long tagged argument", arg_tags, "<tool_call>f<arg_key>s</arg_key><arg_value>", line, "</arg_value>"},
          {"a long Gemma argument", gemma, "<|tool_call>call:f{s:<|\"|>", line, "<|\"|>}<tool_call|>"},
          {"one long word", gemma, "<|tool_call>call:f{s:", "tide", "}<tool_call|>"},
          {"many calls", xml, "", xml_value + "a" + xml_end, ""},
          {"a long call while reasoning", xml, "<think>" + xml_value, line, xml_end},
          {"many calls while reasoning", xml, "<think>", xml_value + "a" + xml_end, ""},
          {"the same, and then an answer", xml, "<think>", xml_value + "a" + xml_end, "</think>a"},
          {"spaces first", xml, "", " ", "a"},
          {"spaces between tags", xml, xml_value + "a</parameter>", " ", "</function>"},
          {"calls that never get a name", tagged_json, "", R"(<tool_call>{\")", ""}};
}

Cost parse(const Reply& reply, size_t bytes) {
  constexpr size_t kTokenBytes = 4;
  std::string text = reply.head;
  while (text.size() < bytes) text += reply.unit;
  text += reply.tail;
  const size_t before = heap_bytes();
  const Stopwatch watch;
  ReplyParser parser({.syntax = reply.syntax, .tools = {{"f", "", R"({"properties": {"s": {"type": "string"}}})"}}});
  for (size_t at = 0; at < text.size(); at += kTokenBytes) parser.push(std::string_view(text).substr(at, kTokenBytes));
  const ReplyPieces last = parser.finish(true);
  return {watch.seconds(), std::max(heap_bytes(), before) - before};
}

// Enters a text, and then finds it: as a prefix, and with its halves swapped.
Cost look_up(int count, int vocabulary) {
  testing::Noise noise(1);
  std::vector<Token> tokens(count);
  for (Token& token : tokens) token = static_cast<Token>(noise.bits() % vocabulary);
  std::vector<int32_t> chunks(count / kChunkTokens + 1);
  std::iota(chunks.begin(), chunks.end(), 0);
  const size_t before = heap_bytes();
  const Stopwatch watch;
  PrefixTree tree;
  TextFinder finder;
  std::vector<int> added;
  PrefixTree::Freed freed;
  for (const PrefixNode* node : tree.insert({}, tokens, chunks, {count}, added, freed).path) finder.add(*node, {});
  const PrefixTree::Match match = tree.find({}, tokens, false);
  std::rotate(tokens.begin(), tokens.begin() + count / 2, tokens.end());
  const std::vector<KnownToken> known = finder.find({}, tokens);
  return {watch.seconds(), std::max(heap_bytes(), before) - before};
}

}  // namespace
}  // namespace tidepool

int main() {
  using namespace tidepool;
  // Otherwise only the larger input would pay for fresh pages in each run.
  constexpr int kKeptBytes = 32 << 20;
  mallopt(M_MMAP_THRESHOLD, kKeptBytes);
  mallopt(M_TRIM_THRESHOLD, kKeptBytes);
  for (const Reply& reply : replies()) report(reply.name, 30'000, [&](int bytes) { return parse(reply, bytes); });
  report("cache lookup", 26'000, [](int tokens) { return look_up(tokens, 50'000); });
  report("cache lookup, one token over and over", 26'000, [](int tokens) { return look_up(tokens, 1); });
}
