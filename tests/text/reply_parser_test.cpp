#include "text/reply/reply_parser.h"

#include <gtest/gtest.h>

#include <nlohmann/json.hpp>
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
const ReplyParser::Options kArgTags{Start::answer, CallSyntax::arg_tags, kTools};
const ReplyParser::Options kGemma{.syntax = CallSyntax::gemma, .tools = kTools, .think = kThinkTags[1]};
const ReplyParser::Options kList{Start::answer, CallSyntax::json_list, kTools};
const ReplyParser::Options kNamed{.syntax = CallSyntax::named_json, .tools = kTools, .think = kThinkTags[2]};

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

TEST(ReplyParser, KeepsAStringThatIsSpelledLikeAConstantOfPython) {
  const std::vector<Tool> tools = {
      {"météo", "", R"({"properties": {"e": {"type": "string", "enum": ["None", "Low"]}}})"}};
  EXPECT_EQ(parse({Start::answer, CallSyntax::arg_tags, tools},
                  "<tool_call>météo<arg_key>e</arg_key><arg_value>None</arg_value></tool_call>"),
            R"(call[météo]args[{"e": "None"}])");
}

TEST(ReplyParser, FindsATypeAmongReferencesThatRunInCircles) {
  nlohmann::json schema = {{"properties", {{"x", {{"anyOf", {{{"type", "string"}}}}}}}}};
  for (int i = 0; i < 500; ++i) schema["properties"]["x"]["anyOf"].push_back({{"$ref", "#/properties/x"}});
  const std::vector<Tool> tools = {{"f", "", schema.dump()}};
  EXPECT_EQ(parse({Start::answer, CallSyntax::arg_tags, tools},
                  "<tool_call>f<arg_key>x</arg_key><arg_value>12</arg_value></tool_call>"),
            R"(call[f]args[{"x": "12"}])");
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

TEST(ReplyParser, ReadsLagunasCalls) {
  EXPECT_EQ(parse(kArgTags,
                  "Look.\n<tool_call>f\n<arg_key>s</arg_key>\n<arg_value>\n7</arg_value> x</arg_value>\n"
                  "<arg_key>n</arg_key><arg_value>7</arg_value></tool_call>\n<tool_call>g</tool_call>"),
            R"(say[Look.]call[f]args[{"s": "\n7</arg_value> x", "n": 7}]call[g]args[{}])");
  EXPECT_EQ(parse(kArgTags, "Write <tool_call> and a name."), "say[Write <tool_call> and a name.]");
  EXPECT_EQ(parse({.spelled_end = "</assistant>"}, "Yes.</assistant><user>"), "say[Yes.]");
}

TEST(ReplyParser, ReadsGemmasCalls) {
  EXPECT_EQ(
      parse(kGemma,
            "<|channel>thought\nHm.\n<channel|><|tool_call>call:f{s:<|\"|>a,}\n\"é<|\"|>,n:-1.5,"
            "o:{<|\"|>k k<|\"|>:[true,None,{}],e:[]}}<tool_call|><|tool_call>call:g{}<tool_call|>"),
      R"(think[Hm.]call[f]args[{"s": "a,}\n\"é", "n": -1.5, "o": {"k k": [true, null, {}], "e": []}}]call[g]args[{}])");
  EXPECT_EQ(parse(kGemma, "<|tool_call>call:f{ s: http://x , n:, o:{a:1,<tool_call|>Done."),
            R"(call[f]args[{"s": "http://x", "n": null, "o": {"a": 1}}]say[Done.])");
  EXPECT_EQ(parse(kGemma, "<|tool_call>call:f{s:<|\"|>cu"), R"(call[f]args[{"s": "cu"}])");
}

TEST(ReplyParser, GemmasArgumentsAreJsonWhateverItWrites) {
  constexpr std::array kWords = {"{", "}", "[", "]", ":", ",", "<|\"|>", "a", "1", " ", "\"", "<"};
  std::mt19937 random(2);
  for (int round = 0; round < 1000 && !HasFailure(); ++round) {
    std::string text = "<|tool_call>call:f{";
    for (size_t n = random() % 12; n > 0; --n) text += kWords[random() % kWords.size()];
    parse(kGemma, text);
    ReplyParser parser(kGemma);
    ReplyPieces pieces = parser.push(text);
    for (const ReplyPiece& piece : parser.finish(true)) add_piece(pieces, piece.kind, piece.text);
    EXPECT_TRUE(nlohmann::json::accept(pieces.at(1).text)) << text << " gave " << pieces[1].text;
  }
}

TEST(ReplyParser, ReadsMistralsCalls) {
  EXPECT_EQ(parse(kList, R"([TOOL_CALLS] [{"name": "f", "arguments": {"n": [1]}, "id": "a1b2c3d4e"}, {"name": "g"}])"),
            R"(call[f]args[{"n": [1]}]call[g]args[{}])");
  EXPECT_EQ(
      parse(kNamed, R"([THINK]Hm.[/THINK]So:[TOOL_CALLS]f[ARGS]{"s": "}"}[TOOL_CALLS]g[CALL_ID]a1b2c3d4e[ARGS]{})"),
      R"(think[Hm.]say[So:]call[f]args[{"s": "}"}]call[g]args[{}])");
  EXPECT_EQ(parse(kNamed, "Write [TOOL_CALLS] and a name."), "say[Write [TOOL_CALLS] and a name.]");
}

TEST(ReplyParser, ACallInTheReasoningCountsOnlyIfTheModelStopsThere) {
  const std::string call = "<tool_call>\n<function=f>\n</function>\n</tool_call>";
  EXPECT_EQ(parse(kXml, "I could write " + call + " but no.</think>No."),
            "think[I could write " + call + " but no.]say[No.]");
  EXPECT_EQ(parse(kXml, "So: " + call + "\n"), "think[So:]call[f]args[{}]");
  EXPECT_EQ(parse(kXml, "So: " + call, false), "think[So: " + call + "]");
}

TEST(ReplyParser, LongTextsThatAreHeldBackReadLikeShortOnes) {
  const std::string value(3000, 'v');
  const std::string blanks(3000, ' ');
  const std::string call = "<tool_call><function=f><parameter=s>" + value + "</parameter></function></tool_call>";
  const std::string read = R"(call[f]args[{"s": ")" + value + "\"}]";
  EXPECT_EQ(parse(kXml, call + blanks + call), read + read);
  EXPECT_EQ(parse(kXml, call + call + "</think>No."), "think[" + call + call + "]say[No.]");
  EXPECT_EQ(parse(kXml, call.substr(0, 2000) + "</think>No."), "think[" + call.substr(0, 2000) + "]say[No.]");
  EXPECT_EQ(parse(kJson, blanks + "<think>a</think>b"), "think[a]say[b]");
  std::string nameless;
  while (nameless.size() < 3000) nameless += R"(<tool_call>{\")";
  EXPECT_EQ(parse(kJson, nameless), "say[" + nameless + "]");
}

TEST(ReplyParser, AnyJumbleOfMarkupIsParsedAlikeHoweverItIsCut) {
  using Words = std::vector<std::string>;
  const Words common = {"\n", " ", "{", "}", "\"", "\\", "é", "7", "<", "st", "op"};
  const Words json = {"<think>", "</think>", "<tool_call>", "</tool_call>", R"({"name": "f")", R"(, "arguments": {)"};
  const std::vector<std::pair<ReplyParser::Options, Words>> dialects = {
      {kJson, json},
      {kBare, json},
      {kXml,
       {"</think>", "<tool_call>", "</tool_call>", "<function=f>", "</function>", "<parameter=s>", "<parameter=n>",
        "</parameter>"}},
      {kArgTags,
       {"</think>", "<tool_call>f\n", "</tool_call>", "<arg_key>s</arg_key>", "<arg_key>", "<arg_value>",
        "</arg_value>"}},
      {kGemma,
       {"<|channel>thought", "<channel|>", "<|tool_call>", "<|tool_call>call:f{", "<tool_call|>", "<|\"|>", ":", ","}},
      {kList, {"[TOOL_CALLS]", "[TOOL_CALLS][", "]", ",", R"({"name": "f")", R"(, "arguments": {)"}},
      {kNamed, {"[THINK]", "[/THINK]", "[TOOL_CALLS]", "[TOOL_CALLS]f", "[CALL_ID]", "[ARGS]", "[ARGS]{"}}};
  std::mt19937 random(1);
  for (size_t round = 0; round < 4000 && !HasFailure(); ++round) {
    auto [options, markup] = dialects[round % dialects.size()];
    std::string text;
    for (size_t n = random() % 14; n > 0; --n) {
      const Words& words = random() % 2 == 0 ? common : markup;
      text += words[random() % words.size()];
    }
    options.start = static_cast<Start>(1 + random() % 3);
    options.stops = {"stop"};
    parse(options, text, random() % 2 == 0);
  }
}

}  // namespace
}  // namespace tidepool
