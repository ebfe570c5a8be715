#pragma once

#include <memory>
#include <span>

#include "text/reply/syntax.h"

namespace tidepool {

// Reads one tool call as it is written, from just after its opening tag.
class CallReader {
 public:
  enum class Result : uint8_t {
    more,       // it goes on
    done,       // what is left of the text comes after it
    not_a_call  // only before it has yielded a name
  };

  virtual ~CallReader() = default;

  // Takes what it can from the front of `text`. The caller brings the rest again, with more.
  virtual Result read(std::string_view& text, ReplyPieces& out) = 0;
  // The model has stopped of its own accord, so the arguments are closed where they stand.
  virtual void close(std::string_view rest, ReplyPieces& out) = 0;
  virtual bool named() const = 0;
};

// The tools must outlive the reader. Bare JSON is a call only if it names one of them.
std::unique_ptr<CallReader> read_call(CallSyntax syntax, std::span<const Tool> tools);

// What that chooses from.
std::unique_ptr<CallReader> read_json_call(CallSyntax syntax, std::span<const Tool> tools);
std::unique_ptr<CallReader> read_xml_call(std::span<const Tool> tools);
std::unique_ptr<CallReader> read_arg_tags_call(std::span<const Tool> tools);
std::unique_ptr<CallReader> read_gemma_call();

// What the readers share.
inline constexpr size_t kLongestName = 512;  // a namespace and a tool's name fit
// The size of the name that stands without quotes at the start of `text`.
size_t name_size(std::string_view text);
std::string as_json_string(std::string_view text);
std::string escaped_for_json(std::string_view text);  // without the quotes
// A value without quotes, as JSON spells it. Templates print earlier calls' values as Python does, and models follow
// them.
std::string_view plain_value(std::string_view text);

}  // namespace tidepool
