#pragma once

#include <string>
#include <string_view>

#include "text/tokenizer.h"

namespace tidepool {

// Respells a grammar in llama.cpp's GBNF in XGrammar's EBNF, line for line. The two differ in `.`, \x, empty
// alternatives, tokens and the names that a rule may have. Throws Error if it names a token that the model lacks.
std::string gbnf_to_ebnf(std::string_view gbnf, const Tokenizer& tokenizer);

}  // namespace tidepool
