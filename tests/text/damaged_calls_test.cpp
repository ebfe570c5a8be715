// Calls are drawn at random, written in each syntax, damaged as models damage them, and cut anywhere.

#include <map>

#include "text/reply_reading.h"

namespace tidepool {
namespace {

using Arguments = nlohmann::ordered_json;

constexpr int kRounds = 100;

constexpr std::array kEverySyntax = {CallSyntax::tagged_json, CallSyntax::xml,    CallSyntax::bare_json,
                                     CallSyntax::arg_tags,    CallSyntax::gemma,  CallSyntax::json_list,
                                     CallSyntax::named_json,  CallSyntax::granite};

enum class Damage : uint8_t {
  none,
  unclosed_value,
  value_closed_twice,
  unopened_value,
  other_quotes,
  equals_sign,
  unescaped_backslash,
  trailing_comma,
  missing_bracket,
  no_opening_tag,
  no_closing_tag,
  spare_closing_tag,
  shared_wrapper,
  count
};

// Writes a reply as parts, each of which may have a damaged spelling.
class Draft {
 public:
  Draft(CallSyntax syntax, const std::vector<Arguments>& calls) : syntax_(syntax) {
    for (const Arguments& call : calls) add_call(call, &call == &calls.front(), &call == &calls.back());
  }

  // With that damage at one of its places. Empty if it has none.
  std::optional<std::string> text(Damage damage, std::mt19937& random) const {
    std::vector<int> places;
    for (const Part& part : parts_) {
      if (part.damaged.contains(damage)) places.push_back(part.place);
    }
    if (places.empty() && damage != Damage::none) return {};
    const int place = places.empty() ? -1 : places[random() % places.size()];
    std::string text;
    for (const Part& part : parts_)
      text += part.place == place && part.damaged.contains(damage) ? part.damaged.at(damage) : part.text;
    return text;
  }

 private:
  using enum Damage;

  struct Part {
    std::string text;
    std::map<Damage, std::string> damaged;
    int place;
  };

  void add(std::string text, std::map<Damage, std::string> damaged = {}) {
    parts_.push_back({std::move(text), std::move(damaged), static_cast<int>(parts_.size())});
  }

  void add_call(const Arguments& call, bool first, bool last) {
    const bool bare = syntax_ == CallSyntax::bare_json;
    const std::string open(bare ? "" : call_tags(syntax_).open);
    const std::string close(bare ? "" : call_tags(syntax_).close);
    const std::string start = lists_calls(syntax_) ? "[" : "";
    if (first) {
      add(open + start, {{no_opening_tag, start}});
    } else if (bare || lists_calls(syntax_)) {
      add(bare ? "; " : ", ");
    } else {
      add(close + "\n" + open, {{no_opening_tag, close + "\n"}, {no_closing_tag, "\n" + open}});
      if (syntax_ != CallSyntax::arg_tags) parts_.back().damaged[shared_wrapper] = "\n";
    }
    if (syntax_ == CallSyntax::xml || syntax_ == CallSyntax::arg_tags) {
      add_tagged(call);
    } else if (syntax_ == CallSyntax::gemma || syntax_ == CallSyntax::named_json) {
      add(syntax_ == CallSyntax::gemma ? "call:log" : "log[ARGS]");
      add_literal(call);
    } else {
      add(R"({"name": "log", "arguments": )");
      add_literal(call);
      add("}", {{missing_bracket, ""}, {trailing_comma, ",}"}, {spare_closing_tag, "}}"}});
    }
    if (last) add(close, {{no_closing_tag, ""}, {spare_closing_tag, close + close}});
  }

  void add_tagged(const Arguments& call) {
    const bool xml = syntax_ == CallSyntax::xml;
    const std::string close = xml ? "\n</parameter>" : "</arg_value>";
    add(xml ? "\n<function=log>" : "log");
    for (const auto& [key, value] : call.items()) {
      if (xml) {
        add("\n<parameter=" + key + ">\n", {{unopened_value, "\n" + key + ">\n"}});
      } else {
        add("<arg_key>", {{unopened_value, ""}});
        add(key + "</arg_key>");
        add("<arg_value>", {{unopened_value, ""}});
      }
      value.is_string() ? add(value.get<std::string>()) : add_literal(value);
      add(close, {{unclosed_value, ""}, {value_closed_twice, close + close}});
    }
    if (xml) add("\n</function>\n", {{no_closing_tag, "\n"}, {spare_closing_tag, "\n</function>\n</function>\n"}});
  }

  void add_literal(const Arguments& value) {
    if (value.is_string()) return add_string(value.get<std::string>());
    if (value.is_boolean()) return add(value.dump(), {{other_quotes, value.get<bool>() ? "True" : "False"}});
    if (value.is_number()) return add(value.dump());
    const bool gemma = syntax_ == CallSyntax::gemma;
    const std::string close = value.is_object() ? "}" : "]";
    add(value.is_object() ? "{" : "[", {{unopened_value, ""}});
    for (auto item = value.begin(); item != value.end(); ++item) {
      if (item != value.begin()) add(gemma ? "," : ", ");
      if (value.is_object()) {
        const std::string key = gemma ? item.key() : '"' + item.key() + '"';
        add(key + (gemma ? ":" : ": "), {{equals_sign, key + "="}, {other_quotes, "'" + item.key() + "': "}});
      }
      add_literal(*item);
    }
    add(close, {{missing_bracket, ""}, {value_closed_twice, close + close}});
    if (!value.empty()) parts_.back().damaged[trailing_comma] = "," + close;
  }

  void add_string(const std::string& text) {
    const bool gemma = syntax_ == CallSyntax::gemma;
    const std::string quote(gemma ? kGemmaQuote : "\"");
    const std::string escaped = escaped_for_json(text);
    const std::string inside = gemma ? text : escaped;
    const std::string python = "'" + replace_all(replace_all(escaped, "\\\"", "\""), "'", "\\'") + "'";
    add(quote + inside + quote, {{unclosed_value, quote + inside},
                                 {value_closed_twice, quote + inside + quote + quote},
                                 {unopened_value, inside + quote},
                                 {other_quotes, gemma && text.size() % 2 == 0 ? '"' + escaped + '"' : python}});
    if (!gemma && text.find("\\d") != std::string::npos)
      parts_.back().damaged[unescaped_backslash] = quote + replace_all(inside, "\\\\d", "\\d") + quote;
  }

  CallSyntax syntax_;
  std::vector<Part> parts_;
};

class DamagedCalls : public testing::TestWithParam<CallSyntax> {
 protected:
  template <typename List>
  auto pick(const List& list) {
    return list[random_() % list.size()];
  }

  // It begins with a word or an indent, and ends with a word: one blank or a quote beside a missing mark could belong
  // to either side of it.
  std::string draw_text() {
    constexpr std::array kWords = {"reef", "é😀", "42", "true", "x_1"};
    constexpr std::array kBetween = {" ",    " ",     ", ", ": ",  "\n",   "\\d+", " \"so\" ",       "'",
                                     " {} ", " [1] ", "(",  " < ", " } ",  "=",    " </parameter> ", " </tool_call> ",
                                     "<b>",  ". ",    "\t", ";",   "\"\"", "/",    " <tool_call> ",  " </arg_value> "};
    std::string text = std::string(random_() % 8 == 0 ? pick(std::array{"    ", "\t"}) : "") + pick(kWords);
    for (size_t n = random_() % 4; n > 0; --n) text.append(pick(kBetween)).append(pick(kWords));
    return random_() % 40 == 0 ? text + std::string(600, 'v') : text;
  }

  Arguments draw_call() {
    std::vector<std::pair<std::string, Arguments>> all = {{"place", draw_text()},
                                                          {"note", draw_text()},
                                                          {"depth", static_cast<int>(random_() % 200) - 50},
                                                          {"calm", random_() % 2 == 0},
                                                          {"kinds", Arguments::array({draw_text(), draw_text()})},
                                                          {"boat", {{"flag", draw_text()}, {"crew", random_() % 9}}}};
    std::ranges::shuffle(all, random_);
    all.resize(1 + random_() % 4);
    Arguments call;
    for (const auto& [key, value] : all) call[key] = value;
    return call;
  }

  static ReplyParser::Options options_for(const Arguments& required) {
    Arguments schema = Arguments::parse(R"({"properties": {"place": {"type": "string"}, "note": {"type": "string"},
        "depth": {"type": "integer"}, "calm": {"type": "boolean"},
        "kinds": {"type": "array", "items": {"type": "string"}},
        "boat": {"type": "object", "properties": {"flag": {"type": "string"}, "crew": {"type": "integer"}}}}})");
    for (const auto& item : required.items()) schema["required"].push_back(item.key());
    return {ReplyParser::Start::answer, GetParam(), {{"log", "", schema.dump()}}};
  }

  // Checks that each call which is presented as good is one of `calls`, in their order, and counts them.
  static size_t good_calls(const ReadReply& read, const std::vector<Arguments>& calls, const std::string& text) {
    auto next = calls.begin();
    size_t found = 0;
    for (const ReplyPiece& piece : read.pieces) {
      EXPECT_TRUE(piece.kind != ReplyPiece::Kind::call || piece.text == "log") << text;
      if (piece.kind != ReplyPiece::Kind::arguments || (read.broken && &piece == &read.pieces.back())) continue;
      next = std::find(next, calls.end(), Arguments::parse(piece.text, nullptr, false));
      if (next == calls.end()) {
        ADD_FAILURE() << text << "\ngave " << read.shown();
        break;
      }
      ++next;
      ++found;
    }
    return found;
  }

  std::mt19937 random_{static_cast<uint32_t>(GetParam()) + 1};
};

TEST_P(DamagedCalls, GiveTheOriginalOrTextAndNeverAnotherCall) {
  const ReplyParser::Options options = options_for(Arguments::object());
  int damaged = 0;
  int repaired = 0;
  for (int round = 0; round < kRounds && !HasFailure(); ++round) {
    std::vector<Arguments> calls(1 + random_() % 2);
    for (Arguments& call : calls) call = draw_call();
    const Draft draft(GetParam(), calls);
    for (int kind = 0; kind < static_cast<int>(Damage::count); ++kind) {
      const std::optional<std::string> text = draft.text(static_cast<Damage>(kind), random_);
      if (!text) continue;
      const ReadReply read = read_reply(options, *text);
      const bool whole = good_calls(read, calls, *text) == calls.size();
      const bool has_text = std::ranges::count(read.pieces, ReplyPiece::Kind::answer, &ReplyPiece::kind) > 0;
      EXPECT_EQ(whole, !has_text && !read.broken) << *text << "\ngave " << read.shown();
      EXPECT_TRUE(whole || kind != 0) << *text;
      damaged += kind != 0 ? 1 : 0;
      repaired += kind != 0 && whole ? 1 : 0;
    }
  }
  RecordProperty("damaged", damaged);
  RecordProperty("repaired", repaired);
  EXPECT_GT(repaired, damaged * 9 / 10);
}

TEST_P(DamagedCalls, AReplyThatStopsAnywhereGivesNoOtherCall) {
  for (int round = 0; round < kRounds / 10 && !HasFailure(); ++round) {
    const std::vector<Arguments> calls = {draw_call()};
    const ReplyParser::Options options = options_for(calls.front());
    const std::string text = *Draft(GetParam(), calls).text(Damage::none, random_);
    const std::string whole = read_reply(options, text).pieces.at(1).text;
    for (size_t size = 0; size < text.size(); size += first_character(text.substr(size)).size) {
      const std::string part = text.substr(0, size);
      good_calls(read_in_pieces(options, part, true, 5), calls, part);
      const ReplyPieces cut = read_in_pieces(options, part, false, 5).pieces;
      EXPECT_TRUE(cut.size() < 2 || whole.starts_with(cut[1].text)) << part;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(EachSyntax, DamagedCalls, testing::ValuesIn(kEverySyntax));

}  // namespace
}  // namespace tidepool
