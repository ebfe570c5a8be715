#pragma once

#include <nlohmann/json.hpp>

#include "base/assert.h"
#include "base/json_parser.h"
#include "text/reply/reply_parser.h"
#include "text/unicode.h"

// What must hold of any reply.
namespace tidepool {

inline const std::vector<Tool> kFuzzedTools = {{"f", "", R"({"required": ["city"], "properties": {
    "city": {"type": "string"}, "days": {"type": "integer"}, "kinds": {"type": "array", "items": {"type": "string"}},
    "boat": {"type": "object", "properties": {"city": {"type": ["string", "null"]}}}}})"}};

struct ParsedReply {
  ReplyPieces pieces;
  bool broken = false;

  bool operator==(const ParsedReply&) const = default;
};

// It must not matter whether the reply comes whole or a character at a time.
inline ParsedReply parse_both_ways(const ReplyParser::Options& options, std::string_view reply, bool stopped) {
  const auto parse = [&](bool whole) {
    ReplyParser parser(options);
    ReplyPieces all;
    const auto take = [&](const ReplyPieces& pieces) {
      for (const auto& [kind, text] : pieces) {
        TIDEPOOL_ASSERT(!text.empty() && is_utf8(text));
        add_piece(all, kind, text);
      }
    };
    for (std::string_view rest = reply; !rest.empty();) {
      const size_t size = whole ? rest.size() : first_character(rest).size;
      take(parser.push(rest.substr(0, size)));
      rest.remove_prefix(size);
    }
    take(parser.finish(stopped));
    return ParsedReply{all, parser.broken()};
  };
  ParsedReply whole = parse(true);
  TIDEPOOL_ASSERT(whole == parse(false));
  return whole;
}

// Two bytes of options, and the reply. Each call has an object as its arguments, unless the reply ends inside it.
inline void parse_reply(std::string_view input) {
  if (input.size() < 2) return;
  const auto dialect = static_cast<uint8_t>(input[0]);
  const auto flags = static_cast<uint8_t>(input[1]);
  const ReplyParser::Options options{.start = static_cast<ReplyParser::Start>(flags % 4),
                                     .syntax = static_cast<CallSyntax>(dialect % 8),
                                     .tools = kFuzzedTools,
                                     .one_call = (flags & 8) != 0,
                                     .stops = {"stop"},
                                     .think = kThinkTags[dialect / 8 % kThinkTags.size()],
                                     .verbatim_answer = (flags & 16) != 0,
                                     .streamed = (flags & 32) == 0};
  const bool stopped = (flags & 4) == 0;
  const auto [pieces, broken] = parse_both_ways(options, repair_utf8(input.substr(2)), stopped);
  TIDEPOOL_ASSERT(!broken || options.streamed);
  using enum ReplyPiece::Kind;
  size_t calls = 0;
  for (size_t i = 0; i < pieces.size(); ++i) {
    if (pieces[i].kind == arguments) TIDEPOOL_ASSERT(i > 0 && pieces[i - 1].kind == call);
    if (pieces[i].kind != call) continue;
    ++calls;
    const bool whole = i + 1 < pieces.size() && nlohmann::json::parse(pieces[i + 1].text, nullptr, false).is_object();
    const bool last = i + 2 >= pieces.size();
    TIDEPOOL_ASSERT(last && broken ? !whole : whole || (last && !stopped));
  }
  TIDEPOOL_ASSERT(calls <= 1 || !options.one_call);
}

// No repair may touch valid JSON: it keeps its meaning, or at worst is no call.
inline void parse_arguments_of_call(std::string_view input) {
  if (input.find('\0') != std::string_view::npos || input.starts_with("\xef")) return;
  const nlohmann::json meant = try_parse_json<nlohmann::json>(input).value_or(nullptr);
  if (!meant.is_object()) return;
  const std::string compact = meant.dump();  // which has no key twice
  for (const std::string_view written : {input, std::string_view(compact)}) {
    const std::string call = R"({"name": "f", "arguments": )" + std::string(written) + '}';
    for (const auto& [syntax, reply] :
         {std::pair(CallSyntax::tagged_json, "<tool_call>" + call + "</tool_call>"),
          std::pair(CallSyntax::named_json, "[TOOL_CALLS]f[ARGS]" + std::string(written))}) {
      const ReplyPieces pieces =
          parse_both_ways({.syntax = syntax, .tools = kFuzzedTools, .streamed = false}, reply, true).pieces;
      const bool called = pieces.front().kind == ReplyPiece::Kind::call;
      TIDEPOOL_ASSERT(called ? pieces.size() == 2 && nlohmann::json::parse(pieces[1].text) == meant
                             : written != compact || compact.size() > Lookahead::kReach);
    }
  }
}

}  // namespace tidepool
