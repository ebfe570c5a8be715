#include "text/reply/reply_parser.h"

#include <gtest/gtest.h>

#include <nlohmann/json.hpp>
#include <random>

#include "text/reply_reading.h"

namespace tidepool {
namespace {

using Start = ReplyParser::Start;

const std::vector<Tool> kTools = {{"f", "", R"({"properties": {"s": {"type": "string"}, "n": {"type": "integer"},
    "t": {"type": "string"}, "l": {"type": "array", "items": {"type": "string"}},
    "b": {"type": "boolean"}, "o": {"$ref": "#/$defs/O"}, "u": {"anyOf": [{"type": "string"}, {"type": "null"}]}},
    "$defs": {"O": {"type": "object"}}})"}};

const ReplyParser::Options kJson{Start::either, CallSyntax::tagged_json, kTools};
const ReplyParser::Options kXml{Start::reasoning, CallSyntax::xml, kTools};
const ReplyParser::Options kBare{Start::answer, CallSyntax::bare_json, kTools};
const ReplyParser::Options kArgTags{Start::answer, CallSyntax::arg_tags, kTools};
const ReplyParser::Options kGemma{.syntax = CallSyntax::gemma, .tools = kTools, .think = kThinkTags[1]};
const ReplyParser::Options kList{Start::answer, CallSyntax::json_list, kTools};
const ReplyParser::Options kGranite{Start::answer, CallSyntax::granite, kTools};
const ReplyParser::Options kNamed{.syntax = CallSyntax::named_json, .tools = kTools, .think = kThinkTags[2]};

std::string parse(const ReplyParser::Options& options, std::string_view text, bool stopped = true) {
  return read_reply(options, text, stopped).shown();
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
  EXPECT_EQ(parse(kGemma, "<|tool_call>call:f{ s: http://x , o:{a:1,<tool_call|>Done."),
            R"(call[f]args[{"s": "http://x", "o": {"a": 1}}]say[Done.])");
}

TEST(ReplyParser, ReadsMistralsCalls) {
  EXPECT_EQ(parse(kList, R"([TOOL_CALLS] [{"name": "f", "arguments": {"n": [1]}, "id": "a1b2c3d4e"}, {"name": "g"}])"),
            R"(call[f]args[{"n": [1]}]call[g]args[{}])");
  EXPECT_EQ(
      parse(kNamed, R"([THINK]Hm.[/THINK]So:[TOOL_CALLS]f[ARGS]{"s": "}"}[TOOL_CALLS]g[CALL_ID]a1b2c3d4e[ARGS]{})"),
      R"(think[Hm.]say[So:]call[f]args[{"s": "}"}]call[g]args[{}])");
  EXPECT_EQ(parse(kNamed, "Write [TOOL_CALLS] and a name."), "say[Write [TOOL_CALLS] and a name.]");
}

// What the arguments of the one call are read as, or "text" if the whole reply goes back as it was written.
std::string arguments(ReplyParser::Options options, const std::string& reply) {
  options.start = Start::answer;
  const ReadReply read = read_reply(options, reply);
  if (read.pieces == ReplyPieces{{ReplyPiece::Kind::answer, reply}}) return "text";
  return read.pieces.size() == 2 && read.pieces[0].text == "f" ? read.pieces[1].text : read.shown();
}

using Readings = std::vector<std::pair<std::string, std::string>>;

TEST(ReplyParser, RepairsJsonThatHasOnePlainReading) {
  const Readings readings = {
      {R"({"s": "a", "l": ["b",],})", R"({"s": "a", "l": ["b"]})"},
      {R"({'s': 'it\'s "so"', 'l': ('b', 'c'), 'b': True, 'u': None})",
       R"({"s": "it's \"so\"", "l": ["b", "c"], "b": true, "u": null})"},
      {R"({s: “a”, n = 1})", R"({"s": "a", "n": 1})"},
      {R"({"s": "\d+\.x\n\u00e9\u12\ud83d\ude00\ud83d"})", R"({"s": "\\d+\\.x\n\u00e9\\u12\ud83d\ude00\\ud83d"})"},
      {R"({"s": "C:\new\dir\"})", R"({"s": "C:\\new\\dir\\"})"},
      {R"({"s": "A:\nyes"})", R"({"s": "A:\nyes"})"},
      {R"({"s": "say "hi" now", "t": "x = {"k": "v"};"})", R"({"s": "say \"hi\" now", "t": "x = {\"k\": \"v\"};"})"},
      {R"({'s': 'it's'})", R"({"s": "it's"})"},
      {R"({"s": "a, "n": 1})", R"({"s": "a", "n": 1})"},
      {R"({"n": 1, "s": "f() {}})", R"({"n": 1, "s": "f() {}"})"},
      {R"({"l": ["a, "b"]})", R"({"l": ["a", "b"]})"},
      {R"({"s": a, b", "n": 1})", R"({"s": "a, b", "n": 1})"},
      {R"({"s": "a"", "n": 1})", R"({"s": "a", "n": 1})"},
      {R"({"s": "a', "n": 1})", R"({"s": "a", "n": 1})"},
      {R"({"s": "a" "n": 1})", R"({"s": "a", "n": 1})"},
      {R"({"l": ["a"]], "o": {"k": 1}}, "n": 1})", R"({"l": ["a"], "o": {"k": 1}, "n": 1})"},
      {R"({"l": ["a"})", R"({"l": ["a"]})"},
      {R"("{'n': 1,}")", R"({"n": 1})"},
      {R"({"s": 1, "n": "1", "other": [null, ", "]})", R"({"s": 1, "n": "1", "other": [null, ", "]})"},
      {R"({"s": "5" tall", "n": 1})", "text"},
      {R"({"s": "a" + "b"})", "text"},
      {R"({"s": "a, "other": 1})", "text"},
      {R"({"s": "a", "s": "b"})", "text"},
      {R"({"n": four})", "text"},
      {R"({"n": 1e999})", "text"},
      {R"({"n": , "s": "a"})", "text"},
      {R"({"o": {"k": 1, "n": 2})", "text"},
      {R"(["a"])", "text"},
      {R"("north")", "text"},
      {R"({"o": )" + std::string(64, '[') + std::string(64, ']') + "}", "text"}};
  for (const auto& [written, meant] : readings) {
    const std::string call = R"({"name": "f", "arguments": )" + written + "}";
    EXPECT_EQ(arguments(kJson, "<tool_call>\n" + call + "\n</tool_call>"), meant) << written;
    EXPECT_EQ(arguments(kJson, call), meant) << written;
    EXPECT_EQ(arguments(kBare, call), meant) << written;
    EXPECT_EQ(arguments(kList, "[TOOL_CALLS][" + call + "]"), meant) << written;
    EXPECT_EQ(arguments(kGranite, "<|tool_call|>[" + call + "]"), meant) << written;
    EXPECT_EQ(arguments(kNamed, "[TOOL_CALLS]f[ARGS]" + written), meant) << written;
  }
}

TEST(ReplyParser, ArgumentsAreFoundWhereverTheyStandAndNeverLost) {
  const Readings readings = {
      {R"({"name": "f", "s": "a", "n": 1})", R"({"s": "a", "n": 1})"},
      {R"({"name": "functions.f", "args": {"n": 1}, "why": [1]})", R"({"n": 1})"},
      {R"({"type": "function", "function": {"name": "f", "arguments": {"n": 1}}})", R"({"n": 1})"},
      {"```json\n{\"name\": \"f\", \"arguments\": null}\n```", "{}"},
      {"<function=f><parameter=n>1</parameter></function>", R"({"n": 1})"},
      {"f\n{\"n\": 1}", R"({"n": 1})"},
      {R"({"name": "f", "argumnets": {"n": 1}})", "text"},
      {R"({"arguments": {"n": 1}})", "text"}};
  for (const auto& [written, meant] : readings)
    EXPECT_EQ(arguments(kJson, "<tool_call>" + written + "</tool_call>"), meant) << written;
}

TEST(ReplyParser, RepairsGemmasQuotes) {
  const Readings readings = {{R"(s:^a^,t="b, n: 1",n=1)", R"({"s": "a", "t": "b, n: 1", "n": 1})"},
                             {R"(l:["a",'b',^c^,],o:{"k": "v"})", R"({"l": ["a", "b", "c"], "o": {"k": "v"}})"},
                             {"s:Paris, France^,n:5", R"({"s": "Paris, France", "n": 5})"},
                             {"s:1, t: 2 or 3^", R"({"s": "1, t: 2 or 3"})"},
                             {"s:^a,n:4,t:^b^", R"({"s": "a", "n": 4, "t": "b"})"},
                             {"s:^a,n:4,t:^", R"({"s": "a,n:4,t:"})"},
                             {"s:^cold, wind: west", R"({"s": "cold, wind: west"})"},
                             {R"(s:^a",t:^b")", R"({"s": "a", "t": "b"})"},
                             {R"(s:^say "hi")", R"({"s": "say \"hi\""})"},
                             {"s:^a^^,t:^^", R"({"s": "a", "t": ""})"},
                             {"s:^a^n:1", R"({"s": "a", "n": 1})"},
                             {"s:42,t:02134,l:[a, b]", R"({"s": "42", "t": "02134", "l": ["a", "b"]})"},
                             {R"(s:^}<tool_call|> \n^)", R"({"s": "}<tool_call|> \\n"})"},
                             {"s:[1] (a)^,l:[(b)^]", R"x({"s": "[1] (a)", "l": ["(b)"]})x"},
                             {"s:^a,other:4", "text"},
                             {"s:^a^ b^", "text"},
                             {"n:,s:^a^", "text"}};
  for (const auto& [written, meant] : readings) {
    const std::string call = "<|tool_call>call:f{" + replace_all(written, "^", kGemmaQuote) + "}<tool_call|>";
    EXPECT_EQ(arguments(kGemma, call), meant) << written;
  }
  EXPECT_EQ(arguments(kGemma, "<|tool_call>call:mcp:f(s: 'a')<tool_call|>"), R"({"s": "a"})");
}

TEST(ReplyParser, RepairsTheTagsAroundValues) {
  const Readings xml = {
      {"<parameter=s>\na\n", R"({"s": "a"})"},
      {"<parameter=s>\na\n<parameter=n>\n1\n", R"({"s": "a", "n": 1})"},
      {"<parameter=s>\na\n</parameter>\n</parameter>\n<parameter=n>1</parameter></parameter>", R"({"s": "a", "n": 1})"},
      {"<parameter=s>\na\n</parameter1>\n<parameter=n>\n1\n</n>\n", R"({"s": "a", "n": 1})"},
      {"<parameter name=\"s\">a</parameter>\n<parameter=n=1</parameter>\n", R"({"s": "a", "n": 1})"},
      {"<parameter=s>a</parameter></function><parameter=n>1</parameter>", R"({"s": "a", "n": 1})"},
      {"<parameter=l>\n['a', \"b\",]\n</parameter>\n", R"({"l": ["a", "b"]})"},
      {"<parameter=o>\n{'k': True, 'p': '\\d'\n</parameter>\n", R"({"o": {"k": true, "p": "\\d"}})"},
      {"<parameter=s>\n['a']\n</parameter>\n", R"({"s": "['a']"})"},
      {"{\"n\": 1}\n", R"({"n": 1})"},
      {"<parameter=l>\n['a' 'b']\n</parameter>\n", "text"},
      {"<parameter=s>\na\n</parameter>\nand so on\n", "text"},
      {"<parameter=s>\na\n<function=f>\n<parameter=s>\nb\n</parameter>\n", "text"},
      {"<parameter=n>\n1\n<parameter=other>\n2\n</parameter>\n", "text"},
      {"<parameter=s>a ", "text"},
      {"a\n</parameter>\n", "text"}};
  for (const auto& [written, meant] : xml)
    EXPECT_EQ(arguments(kXml, "<tool_call>\n<function=f>\n" + written + "</function>\n</tool_call>"), meant) << written;
  const Readings pairs = {
      {"<arg_key>s</arg_key>a</arg_value>", R"({"s": "a"})"},
      {"s</arg_key><arg_value>a</arg_value>n</arg_key><arg_value>1", R"({"s": "a", "n": 1})"},
      {"<arg_key>s</arg_key><arg_value>a<arg_key>n<arg_value>1</arg_value>", R"({"s": "a", "n": 1})"},
      {"<arg_key>s</arg_key></arg_key><arg_value>a</arg_value></arg_value>", R"({"s": "a"})"},
      {"<arg_key>s</arg_key>", "text"},
      {"<arg_value>a</arg_value>", "text"}};
  for (const auto& [written, meant] : pairs)
    EXPECT_EQ(arguments(kArgTags, "<tool_call>f" + written + "</tool_call>"), meant) << written;
}

TEST(ReplyParser, AValueMayQuoteTags) {
  const std::string call =
      "<tool_call>\n<function=f>\n<parameter=s>\na\n</parameter>\n<parameter=n>\n1\n</parameter>\n"
      "</function>\n</tool_call>";
  for (const std::string& value : std::vector<std::string>{
           "End with </parameter>", "End with </function>", "</function>\n</tool_call>\ncome last", "<s>\na\n</s>",
           "Open with <parameter=n> first", "Open with\n<parameter=KEY>\nfirst", "a\n<parameter=n>\n1\n</parameter>\nb",
           "Then </parameter></function></tool_call> ends it", call, call + "\n" + call + "\nLike so.",
           call + std::string(2000, '.'), "Write\n<parameter=n>\nand a number",
           "<tool_call>\n{}\n</tool_call>\n<tool_call>\n{}\n</tool_call>",
           "<parameters>\n<parameter name=\"t\">a</parameter>\n<parameter name=\"n\">1</parameter>\n" +
               std::string(2000, '.'),
           "</think>"}) {
    EXPECT_EQ(arguments(kXml, "<tool_call>\n<function=f>\n<parameter=s>\n" + value +
                                  "\n</parameter>\n<parameter=b>\ntrue\n</parameter>\n</function>\n</tool_call>"),
              R"({"s": )" + as_json_string(value) + R"(, "b": true})");
  }
}

TEST(ReplyParser, FindsCallsThatLackTheirWrapper) {
  const std::string function = "<function=f>\n<parameter=n>\n1\n</parameter>\n</function>\n";
  const std::string object = R"({"name": "f", "arguments": {"n": 1}})";
  const std::string call = R"(call[f]args[{"n": 1}])";
  EXPECT_EQ(parse(kXml, "</think>Wait.\n\n" + function + "</tool_call>"), "say[Wait.]" + call);
  EXPECT_EQ(parse(kXml, "</think><tool_call>" + function + function + "</tool_call>Done."), call + call + "say[Done.]");
  EXPECT_EQ(parse(kXml, "</think>" + function + "<tool_call>" + function + "</tool_call>Done."),
            call + call + "say[Done.]");
  EXPECT_EQ(parse(kJson, "<tool_call>" + object + "\n" + object + "</tool_call>"), call + call);
  EXPECT_EQ(parse(kJson, "Wait.\n" + object + "\n</tool_call>"), "say[Wait.]" + call);
  EXPECT_EQ(parse(kGemma, "Wait.\ncall:f{n:1}<tool_call|>"), "say[Wait.]" + call);
  EXPECT_EQ(parse(kGemma, "<|tool_call>call:f{n:1}call:f{n:1}<tool_call|>"), call + call);
  EXPECT_EQ(parse(kArgTags, "Wait.\nf\n<arg_key>n</arg_key><arg_value>1</arg_value></tool_call>"), "say[Wait.]" + call);
  EXPECT_EQ(parse(kNamed, R"(Wait.f[ARGS]{"n": 1})"), "say[Wait.]" + call);
  EXPECT_EQ(parse(kGranite, "<|tool_call|>[" + object + ", " + object + "]"), call + call);
  for (const std::string separator : {"; ", "\n", ", ", ""})
    EXPECT_EQ(parse(kBare, object + separator + object), call + call);
  for (ReplyParser::Options options : {kJson, kXml, kBare, kArgTags, kGemma, kList, kNamed, kGranite}) {
    options.start = Start::either;
    for (const std::string& reply : {object, "\n```json\n" + object + "\n```\n", "[" + object + "]"})
      EXPECT_EQ(parse(options, reply), call) << reply;
    options.one_call = true;
    EXPECT_EQ(parse(options, object + object), call);
  }
}

TEST(ReplyParser, ProseAboutTheSyntaxStaysText) {
  const std::string function = "<function=f>\n<parameter=n>\n1\n</parameter>\n</function>";
  const std::string object = R"({"name": "f", "arguments": {"n": 1}})";
  for (const std::string& reply :
       std::vector<std::string>{"Write <function=f> and then the values.",
                                "Like so:\n" + function + "\nThat is all.",
                                "Like so:\n```\n" + function + "\n```",
                                "Like so:\n```\n<tool_call>" + function + "</tool_call>\n```",
                                "Write `<tool_call>" + object + "</tool_call>`.",
                                "Write <tool_call>" + object + "</tool_call> to call.",
                                "<function=other>\n</function>",
                                "Like so:\n" + object,
                                "Like so:\n```json\n" + object + "\n```",
                                object + " is a call.",
                                R"({"name": "other", "arguments": {}})",
                                R"({"name": "f"})",
                                R"({"name": "f", "description": "", "parameters": {}})",
                                "</think> ends a thought.",
                                "It ends with </tool_call>",
                                "```\n</think>\n```",
                                "<function>\nmain\n</function>",
                                "Use <think>\nthis\n</think>",
                                "[1, 2]",
                                "```\nf\n```"}) {
    EXPECT_EQ(arguments(kXml, reply), "text");
    EXPECT_EQ(arguments(kJson, reply), "text");
  }
  EXPECT_EQ(arguments(kGemma, "A thought ends with <channel|>, and `<|channel>` opens it."), "text");
}

TEST(ReplyParser, DropsMarkupThatClosesNothing) {
  ReplyParser::Options off = kXml;
  off.start = Start::answer;
  EXPECT_EQ(parse(off, "<think>\n\n</think>\n\nYes."), "say[Yes.]");
  EXPECT_EQ(parse(off, "<think>Hm.</think>Yes."), "think[Hm.]say[Yes.]");
  EXPECT_EQ(parse({Start::answer}, "\n</think>\n\nYes.</think>"), "say[Yes.]");
  EXPECT_EQ(parse(kXml, "<think>\nHm.</think></think>\nYes.\n</think>\n\nNo.\n</function>\n</tool_call>\n"),
            "think[Hm.]say[Yes.\nNo.]");
  EXPECT_EQ(parse(off, "<tool_call><function=f></function></function></function_call></tool_call></tool_call>"),
            "call[f]args[{}]");
  EXPECT_EQ(parse(kGemma, "<|channel>thought\nHm.<channel|><channel|>Yes<channel|> or no.<|channel>"),
            "think[Hm.]say[Yes or no.]");
  EXPECT_EQ(parse(kGemma, "Yes.<|channel>thought\n<channel|> No. <|channel>thought\nHm.<channel|>Yes."),
            "say[Yes. No. ]think[Hm.]say[Yes.]");
  EXPECT_EQ(parse(kGemma, "<|channel><|channel>thought\n<channel|>**\"Yes\"**<|channel>thought\n<channel|><channel|>"),
            R"(say[**"Yes"**])");
  EXPECT_EQ(parse(kGranite, "<think>Hm.</think>\n<response>Yes.</response>"), "think[Hm.]say[Yes.]");
  EXPECT_EQ(parse(kNamed, "[THINK]Hm.[/THINK][/THINK]Yes.[/THINK]"), "think[Hm.]say[Yes.]");
}

TEST(ReplyParser, AnAnswerThatAGrammarHoldsHasNoMarkup) {
  ReplyParser::Options options = kJson;
  options.verbatim_answer = true;
  const std::string object = R"({"name": "f", "arguments": {"n": 1}})";
  EXPECT_EQ(arguments(options, object), "text");
  EXPECT_EQ(arguments(options, "a\n</think>\n<tool_call>" + object + "</tool_call>"), "text");
  EXPECT_EQ(arguments(options, "<tool_call>" + object + "</tool_call>"), R"({"n": 1})");
}

TEST(ReplyParser, ALongCallStreamsAndEndsTheReplyIfItThenFails) {
  const std::string value(3000, 'v');
  const std::vector<std::pair<ReplyParser::Options, std::string>> starts = {
      {kJson, R"(<tool_call>{"name": "f", "arguments": {"s": ")"},
      {kBare, R"({"name": "f", "parameters": {"s": ")"},
      {kXml, "<tool_call><function=f><parameter=s>"},
      {kArgTags, "<tool_call>f<arg_key>s</arg_key><arg_value>"},
      {kGemma, "<|tool_call>call:f{s:<|\"|>"},
      {kNamed, R"([TOOL_CALLS]f[ARGS]{"s": ")"}};
  for (auto [options, start] : starts) {
    options.start = Start::answer;
    EXPECT_EQ(ReplyParser(options).push(start + value).front().text, "f");
    EXPECT_EQ(parse(options, start + value), R"(call[f]args[{"s": ")" + value + "]broken");
    EXPECT_EQ(arguments(options, start + "short"), "text");
    options.streamed = false;
    EXPECT_EQ(arguments(options, start + value), "text");
  }
}

TEST(ReplyParser, ACallThatAFailedOneQuotesIsNotMade) {
  EXPECT_EQ(arguments(kXml, "<tool_call><function=f>oops\n<tool_call><function=f></function></tool_call>\nand more"),
            "text");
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
       {"<|channel>thought", "<channel|>", "<|tool_call>", "<|tool_call>call:f{", "<tool_call|>", "<|\"|>", "s:", ",",
        "["}},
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
