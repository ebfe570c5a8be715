#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace tidepool::jinja {

struct Lexeme {
  // `print` is {{ and `statement` is {%; `close` ends either.
  enum class Type : uint8_t { text, print, statement, close, name, string, integer, real, symbol, end };

  Type type;
  std::string text;  // of a string, with its escapes undone
  int line;
};

// Drops comments and applies white-space control, with trim_blocks and lstrip_blocks on. The last lexeme is `end`.
std::vector<Lexeme> lex(std::string_view source);

}  // namespace tidepool::jinja
