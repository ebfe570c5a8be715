#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

// The markup in a model's replies.
namespace tidepool {

struct Tags {
  std::string_view open;
  std::string_view close;
};

// Around reasoning. The first are the usual ones.
inline constexpr std::array kThinkTags = {Tags{"<think>", "</think>"}, Tags{"<|channel>thought", "<channel|>"},
                                          Tags{"[THINK]", "[/THINK]"}};

enum class CallSyntax : uint8_t {
  tagged_json,  // <tool_call>{"name": "f", "arguments": {...}}</tool_call>
  xml,          // <tool_call><function=f><parameter=key>value</parameter></function></tool_call>
  bare_json,    // {"name": "f", "parameters": {...}}, as the whole reply
  arg_tags,     // <tool_call>f<arg_key>key</arg_key><arg_value>value</arg_value></tool_call>
  gemma,        // <|tool_call>call:f{key:<|"|>text<|"|>,n:1}<tool_call|>
  json_list,    // [TOOL_CALLS][{"name": "f", "arguments": {...}}, ...]
  named_json,   // [TOOL_CALLS]f[ARGS]{...}, perhaps with [CALL_ID]id after the name
  granite,      // <|tool_call|>[{"name": "f", "arguments": {...}}, ...]
};

inline constexpr Tags kCallTags{"<tool_call>", "</tool_call>"};
inline constexpr std::string_view kMistralCalls = "[TOOL_CALLS]";
inline constexpr std::string_view kGraniteCalls = "<|tool_call|>";
inline constexpr std::string_view kFunctionOpen = "<function=";
inline constexpr std::string_view kGemmaCall = "call:";
inline constexpr std::string_view kGemmaQuote = "<|\"|>";

// Whether all the calls of a reply stand in one JSON list.
constexpr bool lists_calls(CallSyntax syntax) {
  return syntax == CallSyntax::json_list || syntax == CallSyntax::granite;
}

constexpr Tags call_tags(CallSyntax syntax) {
  if (syntax == CallSyntax::gemma) return {"<|tool_call>", "<tool_call|>"};
  if (syntax == CallSyntax::json_list) return {kMistralCalls, "]"};
  if (syntax == CallSyntax::granite) return {kGraniteCalls, "]"};
  return syntax == CallSyntax::named_json ? Tags{kMistralCalls, ""} : kCallTags;
}

struct Tool {
  std::string name;
  std::string description;
  std::string parameters;  // the text of a JSON schema, with its keys in the client's order
  bool strict = false;     // whether calls are held to the schema even when they are not forced
};

// Part of a reply, without its markup.
struct ReplyPiece {
  enum class Kind : uint8_t {
    reasoning,
    answer,
    call,       // its name
    arguments,  // of the last call. They join into a JSON object, unless the reply ends inside that call.
  };

  Kind kind;
  std::string text;

  bool operator==(const ReplyPiece&) const = default;
};

using ReplyPieces = std::vector<ReplyPiece>;

// Text joins the last piece if that is of its kind.
inline void add_piece(ReplyPieces& pieces, ReplyPiece::Kind kind, std::string_view text) {
  if (text.empty()) return;
  if (pieces.empty() || pieces.back().kind != kind || kind == ReplyPiece::Kind::call) pieces.push_back({kind});
  pieces.back().text += text;
}

}  // namespace tidepool
