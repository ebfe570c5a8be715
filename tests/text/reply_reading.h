#pragma once

#include <gtest/gtest.h>

#include <array>
#include <nlohmann/json.hpp>
#include <random>

#include "text/reply/call_reader.h"
#include "text/reply/reply_parser.h"
#include "text/unicode.h"

namespace tidepool {

struct ReadReply {
  ReplyPieces pieces;
  bool broken;
  std::optional<std::string> stop_string;

  bool operator==(const ReadReply&) const = default;

  // As kind[text].
  std::string shown() const {
    std::string text;
    for (const auto& [kind, piece] : pieces)
      text += std::array{"think[", "say[", "call[", "args["}[static_cast<size_t>(kind)] + piece + "]";
    return text + (broken ? "broken" : "") + (stop_string ? "stop[" + *stop_string + "]" : "");
  }
};

// In pieces of at most `longest` characters.
inline ReadReply read_in_pieces(const ReplyParser::Options& options, std::string_view text, bool stopped,
                                size_t longest) {
  std::minstd_rand random(longest + text.size());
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
  return {all, parser.broken(), parser.stop_string()};
}

// Checks that the cuts make no difference, and that arguments parse unless the reply ends inside them.
inline ReadReply read_reply(const ReplyParser::Options& options, std::string_view text, bool stopped = true) {
  ReadReply whole = read_in_pieces(options, text, stopped, 1 << 30);
  for (const size_t longest : {1, 3, 11})
    EXPECT_EQ(read_in_pieces(options, text, stopped, longest).shown(), whole.shown()) << text;
  for (const ReplyPiece& piece : whole.pieces) {
    const bool last = &piece == &whole.pieces.back();
    if (piece.kind != ReplyPiece::Kind::arguments || (last && !stopped)) continue;
    EXPECT_EQ(nlohmann::json::parse(piece.text, nullptr, false).is_object(), !(last && whole.broken)) << text;
  }
  return whole;
}

}  // namespace tidepool
