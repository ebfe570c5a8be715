#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "text/schema/shapes.h"

namespace tidepool::schema {

// How a value is written. The last two are for the arguments of a call, whose strings are raw and whose other values
// are JSON.
enum class Notation : uint8_t {
  json,
  gemma,     // {key:<|"|>text<|"|>}
  xml,       // <parameter=key>\ntext\n</parameter>, through </function>
  arg_tags,  // <arg_key>key</arg_key><arg_value>text</arg_value>, through </tool_call>
};

// A stretch of an answer, after which one of the `next` comes.
struct Part {
  enum class Kind : uint8_t {
    literal,  // `text`, which may be empty
    run,      // `count` bytes, each one of `text`
    prose,    // anything, through the first `text`. The answer may end before that.
    value,    // one of the `choices`
    end,
  };

  Kind kind = Kind::literal;
  std::string text;
  Counts count;
  const Choices* choices = nullptr;
  Notation notation = Notation::json;
  std::vector<int> next;
};

// The texts that an answer may be. It begins with the first part.
using Layout = std::vector<Part>;

}  // namespace tidepool::schema
