#include "text/text_stream.h"

#include <utility>

#include "text/unicode.h"

namespace tidepool {

TextStream::TextStream(Tokenizer tokenizer, Start start)
    : tokenizer_(std::move(tokenizer)), drop_space_(start == Start::new_text && tokenizer_.adds_leading_space()) {}

std::string TextStream::push(Token token) {
  std::string_view piece = tokenizer_.piece(token);
  if (piece.empty() || tokenizer_.is_control(token)) return {};
  if (std::exchange(drop_space_, false) && piece.starts_with(' ')) piece.remove_prefix(1);
  unfinished_ += piece;

  std::string text;
  std::string_view rest = unfinished_;
  while (!rest.empty()) {
    const Utf8Character character = first_character(rest);
    if (character.state == Utf8Character::State::unfinished) break;
    append_utf8(text, character.code);
    rest.remove_prefix(character.size);
  }
  unfinished_.erase(0, unfinished_.size() - rest.size());
  return text;
}

std::string TextStream::flush() { return repair_utf8(std::exchange(unfinished_, {})); }

}  // namespace tidepool
