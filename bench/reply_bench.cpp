// Parses replies of two lengths in pieces of four bytes. If parsing is linear, a byte takes as long in both.

#include <fmt/core.h>

#include <ctime>

#include "text/reply/reply_parser.h"

namespace tidepool {
namespace {

struct Pattern {
  const char* name;
  CallSyntax syntax;
  std::string_view start;
  std::string_view repeated;
};

constexpr std::string_view kJsonValue = R"(<tool_call>{"name": "f", "arguments": {"s": ")";
constexpr std::string_view kXmlValue = "<tool_call><function=f><parameter=s>\n";

// The first three are usual. The others make the parser look as far ahead as it can, again and again.
constexpr std::array kPatterns = {
    Pattern{"prose", CallSyntax::xml, "", "The tide turns at noon, so we wait.\n"},
    Pattern{"code in JSON", CallSyntax::tagged_json, kJsonValue, R"(if (a[i] < b) { f(a, \"b\"); }\n)"},
    Pattern{"code in XML", CallSyntax::xml, kXmlValue, "if (a[i] < b) { f(a, \"b\"); }\n"},
    Pattern{"opening tags", CallSyntax::tagged_json, "", R"(<tool_call>{")"},
    Pattern{"calls in a thought", CallSyntax::xml, "<think>", "<tool_call><function=f></function></tool_call>."},
    Pattern{"blanks after a value", CallSyntax::xml, "<tool_call><function=f><parameter=s>a</parameter>", " "},
    Pattern{"closing tags in a value", CallSyntax::xml, kXmlValue, "<parameter=k></parameter></function>x"},
    Pattern{"keys in a string", CallSyntax::gemma, "<|tool_call>call:f{s:<|\"|>", ",n:"},
    Pattern{"braces in a string", CallSyntax::tagged_json, kJsonValue, "}"},
};

double nanoseconds_a_byte(const Pattern& pattern, size_t bytes) {
  constexpr size_t kPiece = 4;
  std::string reply(pattern.start);
  while (reply.size() < bytes) reply += pattern.repeated;
  const std::clock_t start = std::clock();
  ReplyParser parser({.syntax = pattern.syntax,
                      .tools = {{"f", "", R"({"properties": {"s": {"type": "string"}, "n": {"type": "integer"}}})"}}});
  for (size_t at = 0; at < reply.size(); at += kPiece) parser.push(std::string_view(reply).substr(at, kPiece));
  parser.finish(true);
  return 1e9 * static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC / static_cast<double>(reply.size());
}

}  // namespace
}  // namespace tidepool

int main() {
  using namespace tidepool;
  fmt::print("{:26}{:>10}{:>10}\n", "CPU ns a byte", "32 KiB", "512 KiB");
  for (const Pattern& pattern : kPatterns) {
    fmt::print("{:26}{:10.0f}{:10.0f}\n", pattern.name, nanoseconds_a_byte(pattern, 32 << 10),
               nanoseconds_a_byte(pattern, 512 << 10));
  }
}
