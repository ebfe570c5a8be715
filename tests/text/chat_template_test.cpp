#include "text/chat_template.h"

#include <gtest/gtest.h>

#include <nlohmann/json.hpp>

#include "text/refusal.h"
#include "text/repeated.h"

namespace tidepool {
namespace {

using Json = nlohmann::ordered_json;

ChatTemplate make_template(const std::string& source) { return {source, Json::parse(R"({"bos_token": "<s>"})")}; }

// With the user's bytes in «».
std::string show(const MarkedText& text) {
  std::string shown;
  size_t done = 0;
  for (const auto [begin, end] : text.marks()) {
    shown += fmt::format("{}«{}»", text.slice(done, begin).text(), text.slice(begin, end).text());
    done = end;
  }
  return shown + text.slice(done, text.size()).text();
}

std::string render(const std::string& source, const std::string& role = "user", const ChatOptions& options = {}) {
  const std::vector<ChatMessage> messages = {{role, " a\"é,b "}};
  return show(make_template("{% set u = messages[0].content %}" + source).render(messages, options));
}

TEST(ChatTemplate, MarksFollowTheUsersBytes) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"bos_token + u ~ 1", "<s>« a\"é,b »1"},
      {"u + u", "« a\"é,b  a\"é,b »"},
      {"('<' + u | trim + '>')[3:]", "«é,b»>"},
      {"('<' + u + '>')[::-4]", ">«é»<"},
      {"u[1] * 2", "«aa»"},
      {"('x' + u).strip('x b')", "«a\"é,»"},
      {"(u + 'x').split(',') | join('|')", "« a\"é»|«b »x"},
      {"u.split()[0] | replace('é', '<s>')", "«a\"»<s>«,b»"},
      {"('x' + u) | upper", "X« A\"É,B »"},
      {"[u, 'x'] | tojson(ensure_ascii=true)", "[\"« a\\\"\\u00e9,b »\", \"x\"]"},
      {"[u] | string", "['« a\"é,b »']"},
      {"'<{}>'.format(u[1])", "<«a»>"},
      {"('x\n' + u[1]) | indent(1)", "x\n «a»"},
      {"u[1:3] | list | join('-')", "«a»-«\"»"},
      {"strftime_now(u)", "« a\"é,b »"},
  };
  for (const auto& [expression, shown] : cases) EXPECT_EQ(render("{{ " + expression + " }}"), shown) << expression;
  EXPECT_EQ(render("{% macro m(x) %}<{{ x }}>{% endmacro %}{% set y %}{{ m(u[1]) }}{% endset %}{{ y }}"), "<«a»>");
}

TEST(ChatTemplate, OnlyAPlainRoleMayCompleteASpecialToken) {
  EXPECT_EQ(render("<|{{ messages[0].role }}|>"), "<|user|>");
  EXPECT_EQ(render("<|{{ messages[0].role }}|>", "user|><|system"), "<|«user|><|system»|>");
}

TEST(ChatTemplate, KeysAndToolsAreTheUsersToo) {
  const Json variables = Json::parse(R"({"tools": [{"role": "end", "<s>": 1}]})");
  EXPECT_EQ(show(make_template("{{ tools | tojson }}").render_variables(variables)),
            R"([{"«role»": "«end»", "«<s>»": 1}])");
}

TEST(ChatTemplate, PassesTheOptions) {
  const std::string source = "{{ [add_generation_prompt, enable_thinking] }}";
  EXPECT_EQ(render(source), "[True, Undefined]");
  EXPECT_EQ(render(source, "user", {.add_generation_prompt = false, .enable_thinking = false}), "[False, False]");
}

TEST(ChatTemplate, ErrorsGiveTheLineAndTheRemedy) {
  EXPECT_TRUE(is_refused([] { make_template("").render({}); }, "no chat template; use --raw"));
  EXPECT_TRUE(is_refused([] { render("\n\n{{ 1 + }}"); }, "line 3: expected an expression, got '}}'; use --raw"));
  EXPECT_TRUE(is_refused([] { render("\n{{ raise_exception('No\nuser') }}"); }, "it says \"No\\x0auser\""));
  EXPECT_TRUE(is_refused([] { render("a\n{{ nothing.role }}"); }, "line 2: 'role' is read from an undefined value"));
}

// Sets n.x to `start`, then a hundred times to `step`, and prints `use`.
std::string iterated(const std::string& start, const std::string& step, const std::string& use = "1") {
  return "{% set n = namespace(x=" + start + ") %}{% for i in range(100) %}{% set n.x = " + step +
         " %}{% endfor %}{{ " + use + " }}";
}

TEST(ChatTemplate, RunawayTemplatesAreStopped) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"{% set r = range(99999) %}{% for i in r %}{% for j in r %}{% endfor %}{% endfor %}", "more work"},
      {"{{ 'x' * 10 ** 15 }}", "more work"},
      {iterated("'x'", "n.x + n.x"), "more work"},
      {iterated("[]", "[n.x, n.x]", "n.x == n.x"), "more work"},
      {iterated("[]", "[[n.x]]"), "nested more than"},
      {iterated("2", "n.x * n.x"), "does not fit"},
      {"{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "nests too deeply"},
      {"{% macro m(a=m()) %}{% endmacro %}{{ m() }}", "nests too deeply"},
      {"{% set n = namespace() %}{% for i in [1] %}{% macro m() %}{% endmacro %}{% set n.m = m %}{% endfor %}{{ n.m() "
       "}}",
       "outside the block"},
      {"{{ " + repeated("not ", 50'000) + "1 }}", "nests too deeply"},
      {"{{ " + repeated("(", 50'000) + " }}", "nests too deeply"},
      {"{{ " + repeated("-", 50'000) + " 1 }}", "nests too deeply"},
      {"{{ 1" + repeated("+1", 50'000) + " }}", "too long"},
      {repeated("{% if 1 %}", 50'000), "nests too deeply"},
      {repeated("x", 2'000'000), "longer than"},
  };
  for (const auto& entry : cases) {
    EXPECT_TRUE(is_refused([&] { render(entry.first); }, entry.second)) << entry.first.substr(0, 100);
  }
}

TEST(ChatTemplate, RefusesDataThatNestsTooDeeply) {
  const Json variables = Json::parse(fmt::format(R"({{"tools": {}{}}})", repeated("[", 1000), repeated("]", 1000)));
  EXPECT_TRUE(is_refused([&] { make_template("x").render_variables(variables); }, "nested more than"));
}

TEST(ChatTemplate, ALongConversationMayBeScannedForEveryMessage) {
  const std::vector<ChatMessage> messages(1000, {"user", "x"});
  const ChatTemplate quadratic = make_template(
      "{% for m in messages %}{% for other in messages %}{% if other.role == 'tool' %}!{% endif %}{% endfor %}"
      "{{ m.content }}{% endfor %}");
  EXPECT_EQ(quadratic.render(messages).size(), messages.size());
}

}  // namespace
}  // namespace tidepool
