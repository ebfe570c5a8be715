#include <fmt/core.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <initializer_list>
#include <random>

#include "base/error.h"
#include "text/reply/compiled_form.h"
#include "text/reply/grammar.h"
#include "text/tokenizer_spec.h"

namespace tidepool::schema {
namespace {

using Texts = std::initializer_list<std::string_view>;

constexpr Token kStop = 256;
constexpr Token kTag = 257;

// A token for each byte, one that ends a reply, and <tag>.
Grammars& byte_grammars() {
  static Grammars grammars = [] {
    TokenizerSpec spec{.alphabet = TokenizerSpec::Alphabet::characters, .stops = {kStop}};
    for (int byte = 0; byte < 256; ++byte)
      spec.vocabulary.push_back({fmt::format("<0x{:02X}>", byte), TokenizerSpec::Kind::byte});
    spec.vocabulary.push_back({"<stop>", TokenizerSpec::Kind::control});
    spec.vocabulary.push_back({"<tag>", TokenizerSpec::Kind::user_defined});
    return Grammars(Tokenizer(spec), kTag + 1);
  }();
  return grammars;
}

bool has(const TokenSet& set, Token token) { return (set[token / 32] >> token % 32 & 1) != 0; }

bool takes(GrammarWalk& walk, Token token) {
  TokenSet allowed(kTag / 32 + 1);
  walk.allowed(allowed);
  if (has(allowed, token) && token != kStop) walk.accept(token);
  return has(allowed, token);
}

// A `^` in a text marks the first byte that is refused, or its end if the answer cannot end there.
void expect(const AnswerForm& form, Texts texts) {
  for (const std::string_view marked : texts) {
    GrammarWalk walk = *byte_grammars().walk(form);
    std::string text(marked);
    std::erase(text, '^');
    size_t at = 0;
    while (at < text.size() && takes(walk, static_cast<uint8_t>(text[at]))) ++at;
    if (at < text.size() || !takes(walk, kStop) || (form.schema && !walk.keeps(text, {}))) text.insert(at, "^");
    EXPECT_EQ(text, marked) << form.schema.value_or("");
  }
}

void expect(const char* schema, Texts texts) { expect(AnswerForm{.schema = schema}, texts); }

void expect_refusal(const AnswerForm& form, const char* words) {
  EXPECT_THAT([&] { byte_grammars().walk(form); }, testing::ThrowsMessage<Error>(testing::HasSubstr(words)));
}

TEST(Schema, APatternMatchesAnyPartUnlessItIsAnchored) {
  expect(R"({"pattern": "^https://"})", {R"("https://a/\"é\"")", R"("http^:")", R"("https:\/\/")"});
  expect(R"({"pattern": "\\.txt$"})", {R"("a.txt.txt")", R"("a.txt\n^")"});
  expect(R"({"pattern": "^a|b$"})", {R"("ax")", R"("xb")", R"("xa^")"});
  expect(R"({"pattern": "^[\\w-.]{,3}$"})", {R"("a-.")", R"("abc^d")"});
  expect(R"({"pattern": "^\\p{Lu}[а-я]+$"})", {R"("Ёж")", R"("A\u0436")", R"("Ёж^z")"});
  expect(R"({"pattern": "^[^a]*$"})", {R"("\"\\\n")", "\"^\n\""});
}

TEST(Schema, WhatIsNotRegularIsCheckedWhereTheStringEnds) {
  expect(R"({"pattern": "^(?=.*\\d)[a-z\\d]+$"})", {R"("a1b")", R"("ab^")", R"("a^B1")"});
  expect(R"({"pattern": "^(.)\\1$"})", {R"("aa")", R"("ab^")"});
  expect(R"({"pattern": "(?i)^ebb\\b"})", {R"("EBB tide")", R"("ebbs^")"});
  expect(R"({"pattern": "^\\W$"})", {R"("-")", R"("é^")"});
}

TEST(Schema, LengthsCountCharactersHoweverTheyAreSpelled) {
  expect(R"({"minLength": 2, "maxLength": 2})",
         {R"("\n\"")", R"("é🦑")", R"("\ud83e\udd91\u00e9")", R"("a^")", R"("ab^c")", R"("ab^\n")"});
  expect(R"({"pattern": "^[a-z]+@[a-z]+$", "maxLength": 4})", {R"("ab@c")", R"("ab^c@d")"});
  expect(R"({"pattern": "^(a{1,2}|b+)$", "minLength": 3})", {R"("bbb")", R"("^aa")"});
  expect(R"({"maxLength": 1e30, "minLength": 0})", {R"("ebb")"});
}

TEST(Schema, NoEscapeBeginsWhereOnlyLettersAndDigitsFit) {
  expect(R"({"pattern": "^door-[0-9]$"})", {R"("door\u002d7")", R"("^\u0064oor-7")", R"("door-^\u0037")"});
  expect(R"({"enum": ["a<b"]})", {R"("a\u003cb")", R"("^\u0061<b")"});
}

TEST(Schema, StringsAreSoundJson) {
  expect("{}", {"\"^\x01\"", "\"^\t\"", R"("\^d")", R"("\ud83e^")", R"("\ud^d91")", "\"\xC3^\"", "\"\xED^\xA0\x80\"",
                "\"^\xC0\x80\""});
}

TEST(Schema, FormatsSteer) {
  expect(R"({"format": "date"})", {R"("2024-02-29")", R"("2000-02-29")", R"("2100-02-2^9")", R"("2024-04-3^1")"});
  expect(R"({"format": "date-time", "pattern": "Z$"})", {R"("2024-01-01T10:00:00Z")", R"("2024-01-01T10:00:00^+")"});
  expect(R"({"format": "ipv6"})", {R"("::")", R"("1:2:3:4:5:6:7:8")", R"("::ffff:1.2.3.4")", R"("1::2:^:3")"});
  expect(R"({"format": "email"})", {R"("a.b+c@d-e.org")", R"("a^")"});
  expect(R"({"format": "uri", "pattern": "^/"})", {R"("/a")"});
  expect(R"({"format": "duration"})", {R"("P1DT2.5S")", R"("P^")"});
}

TEST(Schema, NumbersStopAtTheFirstDigitThatCannotFit) {
  expect(R"({"type": "integer", "minimum": -5, "maximum": 120})", {"-5", "120", "12^1", "-^6", "1^.5", "0^1", "-^"});
  expect(R"({"exclusiveMinimum": 0, "exclusiveMaximum": 1})", {"0.001", "0^", "0.0^", "^1", "^-0.5", "0.5e-3"});
  expect(R"({"minimum": 0.3, "maximum": 5, "exclusiveMaximum": true})", {"0.3", "0.^2", "^5"});
  expect(R"({"type": "integer", "maximum": 18446744073709551615})", {"18446744073709551615", "1844674407370955161^6"});
  expect(R"({"minimum": -1.7976931348623157e308, "maximum": 1e20})", {"-1e308", "1e+20", "1e2^1", "123456789012.5"});
  expect(R"({"multipleOf": 0.01, "exclusiveMinimum": 1})", {"19.98", "19.98^1", "1.0^0"});
  expect(R"({"type": "integer", "multipleOf": 5, "maximum": 99, "minimum": 0})", {"95", "9^", "9^1"});
  expect(R"({"enum": [1, 12, 2.5, null]})", {"1", "12", "2.5", "null", "1^3", "^true"});
}

TEST(Schema, AMultipleIsKeptOnlyIfDecimalAndBinaryDivisionAgree) {
  expect(R"({"multipleOf": 0.01})", {"19.98", "19.99^"});
  expect(R"({"type": "number", "not": {"multipleOf": 0.1}})", {"0.35", "0.3^", "0.5^"});
}

TEST(Schema, KeysComeInAnyOrderAndOnce) {
  expect(R"({"properties": {"a": {"type": "integer"}, "ab": {}, "c": false}, "required": ["a"],
             "additionalProperties": false})",
         {R"({"ab": [], "a": 1})", R"({"ab": 1^})", R"({"a": 1, "a^": 2})", R"({"a": 1, "ab": 1^,)", R"({"^c": 1})"});
  expect(R"({"additionalProperties": true})", {R"({"x": 1, "y": 1})", R"({"x": 1, "\u0078^": 1})", R"({"x": 1,^})"});
  expect(R"({"properties": {"a": {}, "b": {}}, "required": ["b"], "maxProperties": 1})", {R"({"b":1})", R"({"^a":1})"});
}

TEST(Schema, UnlistedKeysComeOnlyIfTheSchemaInvitesThem) {
  expect(R"({"properties": {"a": {"type": "null"}}})", {R"({"a": null^, "x": 1})", R"({"^x": 1})", R"({"a": ^1})"});
  for (const char* schema : {R"({"type": "object"})", R"({"properties": {}})", R"({"not": {"required": ["a"]}})"})
    expect(schema, {R"({"x": 1, "y": {"z": 2}})"});
  expect(R"({"anyOf": [{"properties": {"a": {}}}, {"properties": {"b": {}}}]})",
         {R"({"b": 1, "a": 2})", R"({"^x": 1})"});
  expect(R"({"properties": {"a": {}}, "required": ["a"], "additionalProperties": {"type": "null"}})",
         {R"({"x": null, "a": 1})", R"({"x": ^1})"});
  expect(R"({"patternProperties": {"^n_": {"type": "null"}}, "propertyNames": {"maxLength": 3},
             "additionalProperties": false})",
         {R"({"n_a": null})", R"({"n_a^b": null})", R"({"^x": null})"});
}

TEST(Schema, TuplesInBothSpellings) {
  for (const char* schema : {R"({"items": [{"type": "integer"}, {"type": "string"}], "additionalItems": false})",
                             R"({"prefixItems": [{"type": "integer"}, {"type": "string"}], "items": false})"})
    expect(schema, {R"([4, "m"])", "[4]", "[4, ^4]", R"([4, "m"^, 1])"});
  expect(R"({"minItems": 1, "maxItems": 4294967296, "contains": {"const": 2}})", {"[1, 2]", "[^]", "[1^]"});
}

TEST(Schema, UniqueItems) {
  expect(R"({"uniqueItems": true, "items": {"enum": ["ab", "ac", true]}})",
         {R"(["ac", "ab"])", R"(["ab", "a^b"])", R"([true, ^true])", R"(["ab", "ac", true^,)"});
  expect(R"({"uniqueItems": true})", {"[1, 11]", "[1, 1^]", R"([{"a": 1, "b": 2}, {"b": 2, "a": 1^}])", "[1, 1.0]^"});
}

TEST(Schema, SchemasCombine) {
  expect(
      R"({"allOf": [{"required": ["a"]}, {"properties": {"a": {"minimum": 5}}}, {"properties": {"a": {"maximum": 6}}}]})",
      {R"({"a": 5})", R"({"a": ^7})", "{^}"});
  expect(R"({"type": "string", "maxLength": 2, "anyOf": [{"pattern": "^a"}, {"type": "null"}]})",
         {R"("ab")", R"("ab^c")", "^null"});
  expect(R"({"oneOf": [{"multipleOf": 2}, {"multipleOf": 3}]})", {"4", "9", "6^"});
  expect(R"({"type": "string", "not": {"enum": ["root"]}})", {R"("roots")", R"("root^")"});
  expect(R"({"properties": {"a": {}, "b": {}}, "additionalProperties": false, "not": {"required": ["a", "b"]}})",
         {R"({"b": 1})", R"({"a": 1^, "b": 1})"});
  expect(
      R"({"if": {"properties": {"k": {"const": 1}}, "required": ["k"]}, "then": {"properties": {"v": {"type": "null"}}},
             "additionalProperties": true})",
      {R"({"k": 2, "v": 3})", R"({"k": 1, "v": null})", R"({"k": 1, "v": ^3})"});
  expect(R"({"dependentRequired": {"a": ["b"]}, "additionalProperties": true})", {R"({"b": 1})", R"({"a": 1^})"});
  expect(R"({"allOf": [{"properties": {"a": {}}}], "unevaluatedProperties": false})", {R"({"a": 1})", R"({"a": 1^,)"});
  expect(R"({"const": {"a": [1, "x"], "b": null}})", {R"({"b": null, "a": [1, "x"]})", R"({"a": [1^]})"});
}

TEST(Schema, References) {
  expect(R"({"type": "array", "items": {"$ref": "#"}})", {"[[], [[]]]", "[[^1]]"});
  expect(R"({"$ref": "#/$defs/a%20b~1c", "minimum": 2, "$defs": {"a b/c": {"maximum": 3}}})", {"2", "^1", "^4"});
  expect(
      R"({"$schema": "http://json-schema.org/draft-07/schema#", "$id": "http://x/a", "items": {"$ref": "b", "minimum": 2},
             "definitions": {"b": {"$id": "b", "maximum": 3}}})",
      {"[1]", "[^4]"});
  expect(R"({"$ref": "#"})", {"1^"});
}

// With commas between them. {0} in `item` stands for its index.
std::string many(int count, std::string_view item) {
  std::string list;
  for (int i = 0; i < count; ++i) list += (i > 0 ? "," : "") + fmt::format(fmt::runtime(item), i);
  return list;
}

TEST(Schema, BadSchemasAreRefusedWithTheReason) {
  expect_refusal({.schema = R"({"pattern": "a)(b"})"}, "does not compile");
  const Tool bulky{"f", "", R"({"properties": {"a": {"pattern": "(ab){1,3000}"}}})", true};
  expect_refusal({.tools = std::vector(1000, bulky)}, "patterns compile to over");
  expect_refusal({.schema = R"({"$ref": "http://127.0.0.1/a.json"})"}, "names nothing");
  expect_refusal({.schema = R"({"pattern": "("})"}, "does not compile");
  expect_refusal({.schema = R"({"maxItems": -1})"}, "maxItems must be 0 or more");
  expect_refusal({.schema = R"({"minLength": "1"})"}, "minLength must be a number");
  expect_refusal({.schema = R"({"type": "integer", "minimum": 1.2, "maximum": 1.8})"}, "no value follows");
  expect_refusal({.tools = {{"f", "", R"({"type": "string"})", true}}}, "of 'f'");
}

TEST(Schema, CostlySchemasStayBounded) {
  expect(R"({"pattern": "a.{40}b$"})", {R"("ab^")"});
  expect(R"({"pattern": "^(a+)+(?=b)b"})", {R"("aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa^")"});
  expect(R"({"pattern": "^(a{200}b{200}){200}$"})", {R"("a^")"});
  std::string doubling;
  for (int i = 0; i < 60; ++i)
    doubling += fmt::format(R"("{0}": {{"allOf": [{{"$ref": "#/$defs/{1}"}}, {{"$ref": "#/$defs/{1}"}}]}},)", i, i + 1);
  expect(fmt::format(R"({{"$ref": "#/$defs/0", "$defs": {{{} "60": {{}}}}}})", doubling).c_str(), {"[1]^"});
}

TEST(Schema, APatternThatIsTooLargeStillSteersWithoutItsCounts) {
  expect(R"({"pattern": "^(\\w+[ ,.]*){1,200}$"})", {R"("Ebb, then flow.")", R"("Ebb^!")"});
}

TEST(Schema, ASearchPaysForItsStartsAndItsGroups) {
  const Regex regex("[ab]*[ac]*[de]");
  int64_t steps = 1000;
  EXPECT_EQ(regex.search("xxabe", steps), true);
  EXPECT_EQ(regex.search(std::string(300, 'a'), steps), std::nullopt);
  EXPECT_LT(steps, 0);
  steps = 1000;
  EXPECT_EQ(Regex(many(3000, "(a)")).search("b", steps), std::nullopt);
}

TEST(Schema, WhatIsTooLargeToExpandIsCheckedWhereItEnds) {
  expect(fmt::format(R"({{"enum": [{}]}})", many(20'000, "[{0}]")).c_str(), {"[19999]", "[20000^]"});
  const std::string product =
      fmt::format(R"({{"type": "object", "properties": {{{}}}, "anyOf": [{}]}})",
                  many(5000, R"("k{0}": {{"type": "null"}})"), many(1000, R"({{"minProperties": 1}})"));
  expect(product.c_str(), {R"({"k1": null})", R"({"k1": 1^})", "^1"});
}

TEST(Schema, RecursiveAlternativesAreValidatedOnce) {
  expect(R"({"type": "array", "anyOf": [{"items": {"$ref": "#"}}, {"items": {"$ref": "#"}, "maxItems": 9}]})",
         {std::string(30, '[') + std::string(30, ']')});
  expect(R"({"anyOf": [{"properties": {"a": {}}}, {"properties": {"b": {}}}], "unevaluatedProperties": false})",
         {R"({"a": 1, "b": 2})"});
}

TEST(Schema, AnAnswerWithNoWayOnEndsAndIsNotKept) {
  GrammarWalk walk = *byte_grammars().walk({.schema = R"({"pattern": "^(?!a)[ab]$"})"});
  ASSERT_TRUE(takes(walk, '"') && takes(walk, 'a'));
  EXPECT_TRUE(takes(walk, kStop));
  EXPECT_FALSE(walk.keeps(R"("b")", {}));
}

const Tool kLog{"log", "",
                R"({"properties": {"place": {"type": "string", "minLength": 1}, "depth": {"type": "integer"}},
                               "required": ["place"]})",
                true};

TEST(Schema, ForcedCallsBetweenTags) {
  AnswerForm form{.tools = {kLog}, .calls = AnswerForm::Calls::required, .syntax = CallSyntax::xml};
  expect(form,
         {"<tool_call>\n<function=log>\n<parameter=depth>\n4\n</parameter>\n<parameter=place>\n<b>\n\n</parameter>\n"
          "</function>\n</tool_call>\n"});
  expect(form, {"<tool_call>\n<function=log>\n<^/function>", "<tool_call>\n<function=log>\n<parameter=^x>",
                "<tool_call>\n<function=log>\n<parameter=place>\n</parameter>^\n",
                "<tool_call><function=log><parameter=place>Use </parameter> here</parameter></function></tool_call>",
                "<tool_call><function=log><parameter=place>a</parameter>\n^here"});
  form.syntax = CallSyntax::gemma;
  expect(form,
         {R"(<|tool_call>call:log{depth:4,place:<|"|>a,"b"<|"|>}<tool_call|>)", "<|tool_call>call:log{depth:4^}"});
}

TEST(Schema, ProseIsFreeUntilACallOpens) {
  AnswerForm form{.tools = {kLog}, .syntax = CallSyntax::named_json};
  expect(form, {"[TOOL] \xFF", R"(So[TOOL_CALLS]log[ARGS]{"place": "a"} and)", "[[TOOL_CALLS]^map", "[TOOL_CALLS]^"});
  form.calls = AnswerForm::Calls::forbidden;
  expect(form, {"[TOOL_CALLS^]"});
  form = {.tools = {{"log", "", R"({"required": ["place"]})"}}, .syntax = CallSyntax::granite};
  EXPECT_FALSE(byte_grammars().walk(form));
  form.only_these_tools = true;
  expect(form, {R"(<|tool_call|>[{"name": "log", "arguments": {}}, {"name": "log", "arguments": {"x": 1}}])",
                R"(<|tool_call|>[{"name": "^map")"});
}

TEST(Schema, CallsThatTheParserMendedAreValidatedToo) {
  const GrammarWalk walk = *byte_grammars().walk({.tools = {kLog}});
  const auto keeps = [&](GrammarWalk::Call call) { return walk.keeps("", {&call, 1}); };
  EXPECT_TRUE(keeps({"log", R"({"place": "a"})"}));
  EXPECT_FALSE(keeps({"log", R"({"place": ""})"}));
  EXPECT_FALSE(keeps({"map", "{}"}));
}

TEST(Gbnf, IsReadAsLlamaCppReadsIt) {
  expect({.grammar = "root ::= true | 2nd # \"\ntrue ::= \"\\x41B\" [\\]a-c]{2}\n2nd ::= \"[\" . (\"x\" | )"},
         {"AB]c", "[é", "[\nx", "AB^d", "[^"});
  expect({.grammar = "root ::= \"a\" rest\nrest ::=\n"}, {"a", "a^b"});
  GrammarWalk walk = *byte_grammars().walk({.grammar = "root ::= <tag> !<[257]>"});
  EXPECT_FALSE(takes(walk, '<'));
  EXPECT_TRUE(takes(walk, kTag));
  EXPECT_FALSE(takes(walk, kTag));
  EXPECT_TRUE(takes(walk, 'a'));
  expect_refusal({.grammar = "root ::= missing"}, "missing");
  expect_refusal({.grammar = "root ::= <nothing>"}, "not one token");
}

TEST(Gbnf, LeavesRoomForACall) {
  expect({.grammar = R"(root ::= "ebb")", .tools = {kLog}, .syntax = CallSyntax::bare_json},
         {"ebb", R"({"name": "log", "parameters": {"place": "a"}})", "e^{", "^flow"});
}

// The masker's short cuts must not show, whatever the tokens straddle.
TEST(Masker, AgreesWithTryingEveryToken) {
  const std::vector<std::string> atoms = {"\"",          "\"",          "a",
                                          "b",           "ab",          "é",
                                          "\xC3",        "\xA9",        "\\",
                                          "\\n",         "\n",          " ",
                                          ",",           ":",           "{",
                                          "}",           "[",           "]",
                                          "1",           "<",           ">",
                                          "</",          "<|\"|>",      "</parameter>",
                                          "<parameter=", "</function>", "</arg_value>",
                                          "</arg_key>",  "<tool_call>", "aaaaaaaaaaaaaaaaa"};
  std::mt19937 random(1);
  std::vector<std::string> pieces;
  for (int byte = 0; byte < 256; ++byte) pieces.emplace_back(1, static_cast<char>(byte));
  pieces.emplace_back();
  while (pieces.size() < 640) {
    pieces.emplace_back();
    for (size_t size = 1 + random() % 4; size > 0; --size) pieces.back() += atoms[random() % atoms.size()];
  }
  const auto vocabulary = std::make_shared<Vocabulary>(pieces, std::vector{kStop});
  const std::string schema = R"({"additionalProperties": {"type": "string", "minLength": 2}, "properties": {
      "a": {"maxLength": 20, "pattern": "^[^b]*b$"}, "b": {"type": "array", "uniqueItems": true},
      "ab": {"type": "string", "maxLength": 24, "not": {"const": "a"}}, "é": {"minLength": 2, "pattern": "^(a|b+)$"}},
      "required": ["a", "b", "ab", "é"]})";
  for (const CallSyntax syntax : {CallSyntax::tagged_json, CallSyntax::xml, CallSyntax::arg_tags, CallSyntax::gemma}) {
    for (const auto calls : {AnswerForm::Calls::required, AnswerForm::Calls::optional}) {
      CompiledForm form({.tools = {{"f", "", schema, true}}, .calls = calls, .syntax = syntax}, vocabulary);
      Matcher matcher = form.start();
      std::string text;
      for (int step = 0; step < 250; ++step) {
        TokenSet allowed(pieces.size() / 32);
        form.add_allowed(matcher, allowed);
        std::vector<Token> options;
        for (Token token = 0; token < std::ssize(pieces); ++token) {
          if (token == kStop) continue;
          ASSERT_EQ(has(allowed, token), Matcher(matcher).accept(pieces[token])) << text << "^" << pieces[token];
          if (has(allowed, token)) options.push_back(token);
        }
        if (options.empty()) break;
        const Token token = options[random() % options.size()];
        form.accept(matcher, token);
        text += pieces[token];
      }
    }
  }
}

}  // namespace
}  // namespace tidepool::schema
