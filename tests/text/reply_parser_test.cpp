#include "text/reply/reply_parser.h"

#include <gtest/gtest.h>

#include <random>

#include "text/unicode.h"

namespace tidepool {
namespace {

using Start = ReplyParser::Start;

const std::vector<Tool> kTools = {{"f", "", R"({"properties": {"s": {"type": "string"}, "n": {"type": "integer"},
    "b": {"type": "boolean"}, "o": {"$ref": "#/$defs/O"}, "u": {"anyOf": [{"type": "string"}, {"type": "null"}]}},
    "$defs": {"O": {"type": "object"}}})"}};

const ReplyParser::Options kJson{Start::either, CallSyntax::tagged_json, kTools};
const ReplyParser::Options kXml{Start::reasoning, CallSyntax::xml, kTools};
const ReplyParser::Options kBare{Start::answer, CallSyntax::bare_json, kTools};

// As kind[text], for pieces of at most `longest` characters.
std::string parse_in_pieces(const ReplyParser::Options& options, std::string_view text, bool stopped, size_t longest) {
  std::mt19937 random(longest);
  ReplyParser parser(options);
  ReplyPieces all;
  const auto take = [&](const ReplyPieces& pieces) {
    for (const ReplyPiece& piece : pieces) {
      EXPECT_TRUE(is_utf8(piece.text));
      add_piece(all, piece.kind, piece.text);
    }
  };
  while (!text.empty()) {
    size_t size = 0;
    for (size_t n = 1 + random() % longest; n > 0 && size < text.size(); --n)
      size += first_character(text.substr(size)).size;
    take(parser.push(text.substr(0, size)));
    text.remove_prefix(size);
  }
  take(parser.finish(stopped));
  std::string shown;
  for (const auto& [kind, piece] : all)
    shown += std::array{"think[", "say[", "call[", "args["}[static_cast<size_t>(kind)] + piece + "]";
  return shown + (parser.stop_string() ? "stop[" + *parser.stop_string() + "]" : "");
}

// Checks that the cuts make no difference.
std::string parse(const ReplyParser::Options& options, std::string_view text, bool stopped = true) {
  std::string whole = parse_in_pieces(options, text, stopped, 1 << 30);
  for (size_t longest = 1; longest < 12; ++longest)
    EXPECT_EQ(parse_in_pieces(options, text, stopped, longest), whole) << text;
  return whole;
}

TEST(ReplyParser, PartsReasoningFromTheAnswer) {
  EXPECT_EQ(parse(kJson, "\n<think>\nHm, a < b.\n</think>\n\nYes: é😀 "), "think[Hm, a < b.]say[Yes: é😀 ]");
  EXPECT_EQ(parse(kXml, "Hm.</think>Yes </think>"), "think[Hm.]say[Yes </think>]");
  EXPECT_EQ(parse(kJson, "<thing> and <think>"), "say[<thing> and <think>]");
  EXPECT_EQ(parse(kXml, "Hm, </thi", false), "think[Hm, </thi]");
  EXPECT_EQ(parse({Start::plain}, " <think>a</think>"), "say[ <think>a</think>]");
}

TEST(ReplyParser, StopsAtTheEarliestStopStringOfTheAnswer) {
  EXPECT_EQ(parse({.stops = {"blue", "en bl"}}, "<think>blue</think>red green blue"),
            "think[blue]say[red gre]stop[en bl]");
  EXPECT_EQ(parse({.stops = {"abcd", "bc"}}, "xabce"), "say[xa]stop[bc]");
  EXPECT_EQ(parse({.stops = {"éx", ""}}, "caféé"), "say[caféé]");
}

TEST(ReplyParser, ReadsCallsInJson) {
  EXPECT_EQ(parse(kJson,
                  "Look.\n<tool_call>\n{\"name\": \"f\", \"arguments\": {\"s\": \"}</tool_call>\\\"\"}}\n</tool_call>\n"
                  "<tool_call>{\"arguments\": {\"n\": [1, {}]}, \"name\": \"g\"}</tool_call>"),
            R"(say[Look.]call[f]args[{"s": "}</tool_call>\""}]call[g]args[{"n": [1, {}]}])");
  EXPECT_EQ(parse(kJson, R"(<tool_call>{"name": "f"}</tool_call> Done.)"), "call[f]args[{}]say[Done.]");
  EXPECT_EQ(parse(kJson, R"(<tool_call>{"name": "f", "arguments": "{\"n\": 1}"}</tool_call>)"),
            R"(call[f]args[{"n": 1}])");
  EXPECT_EQ(parse(kBare, R"( {"name": "f", "parameters": {"n": 1}})"), R"(call[f]args[{"n": 1}])");
  EXPECT_EQ(parse(kBare, R"({"name": "Ada", "age": 36})"), R"(say[{"name": "Ada", "age": 36}])");
}

TEST(ReplyParser, MendsSmallSlipsAndLeavesOtherTextAlone) {
  EXPECT_EQ(parse(kJson, "<tool_call>{\"name\": \"f\", \"arguments\": {\"s\": \"a\nb\"</tool_call>"),
            R"(call[f]args[{"s": "a\nb"}])");
  EXPECT_EQ(parse(kJson, "Write <tool_call> and then JSON."), "say[Write <tool_call> and then JSON.]");
  EXPECT_EQ(parse(kJson, R"(<tool_call>{"name": "f", "arguments": {"s": "cu)", false), R"(call[f]args[{"s": "cu])");
  EXPECT_EQ(parse({}, R"(<tool_call>{"name": "f"}</tool_call>)"), R"(say[<tool_call>{"name": "f"}</tool_call>])");
}

TEST(ReplyParser, TypesXmlValuesByTheSchema) {
  const auto value = [](const std::string& key, const std::string& text) {
    return parse(kXml, "</think><tool_call>\n<function=f>\n<parameter=" + key + ">\n" + text +
                           "\n</parameter>\n</function>\n</tool_call>");
  };
  EXPECT_EQ(value("s", "02134"), R"(call[f]args[{"s": "02134"}])");
  EXPECT_EQ(value("s", "\n  \"é\"</parameter> x\n"), R"(call[f]args[{"s": "\n  \"é\"</parameter> x\n"}])");
  EXPECT_EQ(value("s", ""), R"(call[f]args[{"s": ""}])");
  EXPECT_EQ(value("n", "42"), R"(call[f]args[{"n": 42}])");
  EXPECT_EQ(value("b", "True"), R"(call[f]args[{"b": true}])");
  EXPECT_EQ(value("o", R"({"a": [1]})"), R"(call[f]args[{"o": {"a": [1]}}])");
  EXPECT_EQ(value("u", "null"), R"(call[f]args[{"u": null}])");
  EXPECT_EQ(value("u", "7"), R"(call[f]args[{"u": "7"}])");
  EXPECT_EQ(value("n", "many"), R"(call[f]args[{"n": "many"}])");
}

TEST(ReplyParser, ACallInTheReasoningCountsOnlyIfTheModelStopsThere) {
  const std::string call = "<tool_call>\n<function=f>\n</function>\n</tool_call>";
  EXPECT_EQ(parse(kXml, "I could write " + call + " but no.</think>No."),
            "think[I could write " + call + " but no.]say[No.]");
  EXPECT_EQ(parse(kXml, "So: " + call + "\n"), "think[So:]call[f]args[{}]");
  EXPECT_EQ(parse(kXml, "So: " + call, false), "think[So: " + call + "]");
}

TEST(ReplyParser, AnyJumbleOfMarkupIsParsedAlikeHoweverItIsCut) {
  constexpr std::array kWords = {"<think>",
                                 "</think>",
                                 "<tool_call>",
                                 "</tool_call>",
                                 "<function=f>",
                                 "</function>",
                                 "<parameter=s>",
                                 "<parameter=n>",
                                 "</parameter>",
                                 "\n",
                                 " ",
                                 "{",
                                 "}",
                                 "\"",
                                 "\\",
                                 "é",
                                 "7",
                                 "<",
                                 "st",
                                 "op",
                                 R"({"name": "f")",
                                 R"(, "arguments": {)"};
  std::mt19937 random(1);
  for (int round = 0; round < 3000 && !HasFailure(); ++round) {
    std::string text;
    for (size_t n = random() % 14; n > 0; --n) text += kWords[random() % kWords.size()];
    ReplyParser::Options options = std::array{kJson, kXml, kBare}[round % 3];
    options.start = static_cast<Start>(1 + random() % 3);
    options.stops = {"stop"};
    parse(options, text, random() % 2 == 0);
  }
}

}  // namespace
}  // namespace tidepool
