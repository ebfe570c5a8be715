#pragma once

#include <cstdint>
#include <string>

#include "text/tokenizer.h"

namespace tidepool {

// Turns tokens into text as they arrive. The text is always whole UTF-8: bytes that cannot become a character turn
// into U+FFFD. Control tokens yield nothing.
class TextStream {
 public:
  // A new text, such as a reply, loses the space that SentencePiece puts first. A continuation keeps it.
  enum class Start : uint8_t { new_text, continuation };

  explicit TextStream(Tokenizer tokenizer, Start start = Start::new_text);

  std::string push(Token token);
  // Ends the text, giving U+FFFD if it stops inside a character.
  std::string flush();

 private:
  Tokenizer tokenizer_;
  bool drop_space_;
  std::string unfinished_;
};

}  // namespace tidepool
