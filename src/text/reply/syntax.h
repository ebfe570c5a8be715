#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

// The markup in a model's replies.
namespace tidepool {

inline constexpr std::string_view kThinkOpen = "<think>";
inline constexpr std::string_view kThinkClose = "</think>";
inline constexpr std::string_view kCallOpen = "<tool_call>";
inline constexpr std::string_view kCallClose = "</tool_call>";
inline constexpr std::string_view kFunctionOpen = "<function=";

enum class CallSyntax : uint8_t {
  tagged_json,  // <tool_call>{"name": "f", "arguments": {...}}</tool_call>
  xml,          // <tool_call><function=f><parameter=key>value</parameter></function></tool_call>
  bare_json,    // {"name": "f", "parameters": {...}}, as the whole reply
};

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
    arguments,  // of the last call. They join into a JSON object, unless the reply is cut short.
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
