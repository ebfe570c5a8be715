#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "text/jinja/value.h"

namespace tidepool::jinja {

struct Expression {
  // With the operands of each.
  enum class Type : uint8_t {
    literal,
    variable,
    list,         // items
    tuple,        // items
    dict,         // key, value, key, value, ...
    attribute,    // object
    item,         // object, key
    slice,        // object, start, stop, step
    call,         // function, arguments
    filter,       // subject, arguments
    test,         // subject, arguments
    keyword,      // value: a named argument, or a macro's parameter and its default
    block_text,   // stands for the rendered body of the statement
    negation,     // operand
    conjunction,  // left, right
    disjunction,  // left, right
    arithmetic,   // left, right
    comparison,   // first, then one keyword for each link of a chain such as a < b < c
    conditional,  // condition, value if true, value if false
  };

  Type type = Type::literal;
  std::string name;  // of the variable, attribute, filter, test, keyword or operator
  std::vector<Expression> operands;
  Value value;
  int line = 0;
  int depth = 0;
};

struct Statement;
using Block = std::vector<Statement>;

struct Statement {
  // With the expressions and the blocks of each.
  enum class Type : uint8_t {
    print,   // value; the block behind block_text, if any
    set,     // value, target; likewise
    branch,  // conditions; a block for each, then the else block, if any
    loop,    // items, target, the condition, if any; body, then the else block, if any
    macro,   // name, tuple of parameters; body
    scope,   // body
    break_loop,
    continue_loop,
  };

  Type type;
  std::vector<Expression> expressions;
  std::vector<Block> blocks;
};

}  // namespace tidepool::jinja
