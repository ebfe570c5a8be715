#pragma once

#include <span>

#include "text/reply/grammar.h"
#include "text/schema/layout.h"

namespace tidepool {

// The markup that a form allows around its values, as each syntax spells it. `answer` is null if the form has no
// schema, and `arguments` has an entry for each tool that may be called. A form's GBNF is no part of it.
schema::Layout lay_out(const AnswerForm& form, const schema::Choices* answer,
                       std::span<const schema::Choices* const> arguments);

}  // namespace tidepool
