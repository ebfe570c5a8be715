#pragma once

#include <memory>
#include <span>

#include "text/reply/lookahead.h"
#include "text/reply/syntax.h"
#include "text/reply/value_writer.h"

namespace tidepool {

// Where a call stands. The tools must outlive its reader.
struct CallSetting {
  CallSyntax syntax;
  std::span<const Tool> tools;
  bool wrapped = false;  // in an opening tag. Without one, only the exact form and an offered tool make a call.
  bool listed = false;   // in a JSON list

  // Also by a name that the model has put in a namespace of its own. Null if there is none.
  const Tool* find(std::string_view name) const;
};

// Reads one tool call, without the tags that wrap it.
class CallReader {
 public:
  virtual ~CallReader() = default;

  // As Lookahead describes. Once it is done, the arguments are a whole object.
  virtual Outcome step(Unread& unread) = 0;

  const std::string& name() const { return name_; }  // empty until it is known
  const ValueWriter& arguments() const { return writer_; }

 protected:
  explicit CallReader(const CallSetting& setting) : setting_(setting) {}

  void set_name(std::string_view name);

  CallSetting setting_;
  ValueWriter writer_;

 private:
  std::string name_;
};

// Takes the start of a call, and goes by that and not by the template, since models mix the syntaxes. Null if no call
// starts here.
std::unique_ptr<CallReader> begin_call(Lookahead& ahead, const CallSetting& setting);

// What that chooses from. The first reads {"name": ...} if it is given no name, and otherwise only the arguments.
std::unique_ptr<CallReader> read_json_call(const CallSetting& setting, std::string_view name = {});
std::unique_ptr<CallReader> read_xml_call(const CallSetting& setting, std::string_view name);
std::unique_ptr<CallReader> read_arg_tags_call(const CallSetting& setting, std::string_view name);

inline constexpr size_t kLongestName = 512;  // a namespace and a tool's name fit
// The size of the name that stands without quotes at the start of `text`.
size_t name_size(std::string_view text);
std::string as_json_string(std::string_view text);
std::string escaped_for_json(std::string_view text);  // without the quotes

}  // namespace tidepool
