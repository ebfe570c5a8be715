#include "text/reply/grammar.h"

#include <xgrammar/xgrammar.h>

#include <algorithm>
#include <mutex>
#include <utility>

#include "base/error.h"
#include "base/printable.h"
#include "text/reply/call_reader.h"
#include "text/reply/gbnf.h"

namespace tidepool {
namespace {

constexpr int kCompilerThreads = 2;
constexpr int64_t kCacheBytes = int64_t{256} << 20;
constexpr size_t kMostFormBytes = 512 << 10;
constexpr int kMostBlanks = 32;  // between two items; a model that may write them for ever sometimes does

// The forms below are XGrammar's structural tags, which are JSON.
std::string schema_form(std::string_view schema, std::string_view style = "json") {
  return fmt::format(R"({{"type": "json_schema", "json_schema": {}, "style": "{}", "max_whitespace_cnt": {}}})", schema,
                     style, style == "json" ? kMostBlanks : 1);
}

std::string after_pattern(std::string_view pattern, const std::string& rest) {
  return fmt::format(R"({{"type": "sequence", "elements": [{{"type": "regex", "pattern": {}}}, {}]}})",
                     as_json_string(pattern), rest);
}

std::string call_form(const Tool& tool, CallSyntax syntax, bool typed) {
  const std::string_view schema =
      typed ? std::string_view(tool.parameters) : R"({"type": "object", "additionalProperties": true})";
  const auto [open, close] = call_tags(syntax);
  const auto tag = [&](const std::string& begin, const std::string& content, std::string_view end) {
    return fmt::format(R"({{"type": "tag", "begin": {}, "content": {}, "end": {}}})", as_json_string(begin), content,
                       as_json_string(end));
  };
  const std::string& name = tool.name;
  switch (syntax) {
    case CallSyntax::xml:
      return tag(fmt::format("{}\n{}{}>\n", open, kFunctionOpen, name), schema_form(schema, "qwen_xml"),
                 fmt::format("\n</function>\n{}", close));
    case CallSyntax::bare_json:
      return tag(fmt::format(R"({{"name": {}, "parameters": )", as_json_string(name)), schema_form(schema), "}");
    case CallSyntax::arg_tags:
      return tag(fmt::format("{}{}", open, name), schema_form(schema, "glm_xml"), close);
    case CallSyntax::gemma:
      return tag(fmt::format("{}{}{}", open, kGemmaCall, name), schema_form(schema, "gemma"), close);
    case CallSyntax::json_list:
    case CallSyntax::granite:
      return tag(fmt::format(R"({}[{{"name": {}, "arguments": )", open, as_json_string(name)), schema_form(schema),
                 "}]");
    case CallSyntax::named_json:
      return tag(fmt::format("{}{}", open, name),
                 after_pattern(R"((\[CALL_ID\][a-zA-Z0-9]{9})?\[ARGS\])", schema_form(schema)), "");
    case CallSyntax::tagged_json:
      break;
  }
  return tag(fmt::format("{}\n{{\"name\": {}, \"arguments\": ", open, as_json_string(name)), schema_form(schema),
             fmt::format("}}\n{}", close));
}

std::optional<std::string> whole_form(const AnswerForm& form) {
  using enum AnswerForm::Calls;
  const bool bare = form.syntax == CallSyntax::bare_json;
  const std::string_view trigger = bare ? R"({"name":)" : call_tags(form.syntax).open;
  const bool one_call = form.one_call || bare || lists_calls(form.syntax);
  const std::string_view between = trigger == kCallTags.open ? "\n" : "";
  const bool may_call = !form.tools.empty() && form.calls != forbidden;
  std::string tags;
  for (const Tool& tool : form.tools)
    tags += (tags.empty() ? "" : ", ") + call_form(tool, form.syntax, tool.strict || form.calls == required);
  const std::string calls = fmt::format(
      R"({{"type": "tags_with_separator", "tags": [{}], "separator": {}, "at_least_one": true, "stop_after_first": {}}})",
      tags, as_json_string(between), one_call);
  const auto after_blanks = [](const std::string& rest) { return after_pattern(R"(\n{0,2})", rest); };

  if (may_call && form.calls == required) return after_blanks(calls);
  if (form.schema && !may_call) return after_blanks(schema_form(*form.schema));
  if (form.schema)
    return after_blanks(fmt::format(R"({{"type": "or", "elements": [{}, {}]}})", calls, schema_form(*form.schema)));
  if (!may_call && !form.tools.empty())
    return fmt::format(R"({{"type": "any_text", "excludes": [{}]}})", as_json_string(trigger));
  if (std::ranges::none_of(form.tools, &Tool::strict)) return {};
  return fmt::format(R"({{"type": "triggered_tags", "triggers": [{}], "tags": [{}], "stop_after_first": {}}})",
                     as_json_string(trigger), tags, one_call);
}

}  // namespace

struct GrammarWalk::Matcher {
  xgrammar::GrammarMatcher matcher;
};

GrammarWalk::GrammarWalk(std::unique_ptr<Matcher> matcher) : matcher_(std::move(matcher)) {}
GrammarWalk::GrammarWalk(const GrammarWalk& other)
    : matcher_(std::make_unique<Matcher>(Matcher{other.matcher_->matcher.Fork()})) {}
GrammarWalk::~GrammarWalk() = default;

void GrammarWalk::allowed(std::span<uint32_t> bits) {
  auto words = static_cast<int64_t>(bits.size());
  DLTensor tensor{bits.data(), {kDLCPU, 0}, 1, xgrammar::GetBitmaskDLType(), &words, nullptr, 0};
  matcher_->matcher.FillNextTokenBitmask(&tensor);
  if (std::ranges::all_of(bits, [](uint32_t word) { return word == 0; }))
    fail("no token can continue the answer under this schema; loosen it");
}

void GrammarWalk::accept(Token token) {
  if (!matcher_->matcher.AcceptToken(token)) fail("the model's logits left no token that the schema allows; try again");
}

struct Grammars::Compiler {
  // Sorting the vocabulary takes a moment, so it waits for the first grammar.
  xgrammar::GrammarCompiler& get() {
    std::call_once(made, [&] {
      std::vector<std::string> pieces;
      std::vector<int32_t> stops;
      for (Token token = 0; token < std::min(logits, tokenizer.size()); ++token) {
        pieces.emplace_back(tokenizer.is_control(token) ? "" : tokenizer.piece(token));
        if (tokenizer.ends_generation(token)) stops.push_back(token);
      }
      compiler.emplace(xgrammar::TokenizerInfo(pieces, xgrammar::VocabType::RAW, logits, stops), kCompilerThreads,
                       /*cache_enabled=*/true, kCacheBytes, /*enable_dynamic_compilation=*/true);
    });
    return *compiler;
  }

  Tokenizer tokenizer;
  int logits;
  std::once_flag made;
  std::optional<xgrammar::GrammarCompiler> compiler;
};

Grammars::Grammars(Tokenizer tokenizer, int logits) : compiler_(new Compiler{std::move(tokenizer), logits}) {}
Grammars::~Grammars() = default;

std::optional<GrammarWalk> Grammars::walk(const AnswerForm& form) {
  if (form.grammar) {
    if (form.schema || (!form.tools.empty() && form.calls != AnswerForm::Calls::forbidden))
      fail("a grammar describes the whole answer; send it without a schema or tools");
    if (form.grammar->size() > kMostFormBytes)
      fail("the grammar has over {} KiB; make it smaller", kMostFormBytes >> 10);
    try {
      const std::string ebnf = gbnf_to_ebnf(*form.grammar, compiler_->tokenizer);
      return GrammarWalk(std::make_unique<GrammarWalk::Matcher>(
          GrammarWalk::Matcher{xgrammar::GrammarMatcher(compiler_->get().CompileGrammar(ebnf))}));
    } catch (const std::exception& error) {
      fail("the grammar cannot be enforced: {}", printable(error.what(), 300));
    }
  }
  const std::optional<std::string> format = whole_form(form);
  if (!format) return {};
  if (format->size() > kMostFormBytes)
    fail("the schemas to enforce have over {} KiB together; make them smaller, or fewer tools strict",
         kMostFormBytes >> 10);
  try {
    const std::string tag = fmt::format(R"({{"type": "structural_tag", "format": {}}})", *format);
    return GrammarWalk(std::make_unique<GrammarWalk::Matcher>(
        GrammarWalk::Matcher{xgrammar::GrammarMatcher(compiler_->get().CompileStructuralTag(tag))}));
  } catch (const std::exception& error) {
    fail("the schema cannot be enforced: {}", printable(error.what(), 300));
  }
}

}  // namespace tidepool
