#include <nlohmann/json.hpp>

#include "text/reply/call_reader.h"
#include "text/reply/literal_reader.h"

namespace tidepool {
namespace {

// A call whose arguments are one literal: inside an object beside its name, or right after the name.
class JsonCall final : public CallReader {
 public:
  JsonCall(const CallSetting& setting, std::string_view name)
      : CallReader(setting), enveloped_(name.empty()), state_(enveloped_ ? State::opening : State::arguments) {
    if (!enveloped_) set_name(name);
  }

  Outcome step(Unread& unread) override {
    if (literal_) {
      const Outcome outcome = literal_->step(unread);
      return outcome == Outcome::done ? end_literal() : outcome;
    }
    Lookahead ahead(unread);
    if (ahead.skip_blanks()) return ahead.pass();
    return state_ == State::arguments ? begin_arguments(ahead) : read_member(ahead);
  }

 private:
  enum class State : uint8_t { opening, members, arguments };
  enum class Reading : uint8_t {
    arguments,
    unopened_arguments,
    arguments_in_a_string,
    arguments_beside_the_name,
    something_else
  };

  bool has_arguments() const { return !writer_.json().empty(); }

  Outcome read_member(Lookahead ahead) {
    if (ahead.take(state_ == State::opening ? "{" : ",")) {
      if (ahead.commit()) state_ = State::members;
      return Outcome::more;
    }
    if (ahead.sees_one_of("}]") || at_call_border(ahead) || ahead.sees(kFence)) return end_members(ahead);
    Lookahead value = ahead;
    const std::optional<LiteralKey> found = take_literal_key(value);
    if (!found) return Outcome::failed;
    const std::string& key = found->text;
    value.skip_blanks();
    if (key == "function" && name().empty() && value.take("{")) return value.pass();  // a wrapper around the call
    if ((key == "name" || key == "function") && name().empty()) return read_name(value);
    const bool listed = writer_.schema().lists(key);
    if (key == "arguments" || key == "parameters" || ((key == "args" || key == "input") && !listed)) {
      if (has_arguments()) return Outcome::failed;
      if (value.commit()) state_ = State::arguments;
      return Outcome::more;
    }
    const bool usual = (key == "id" || key == "type") && (has_arguments() || !listed || value.sees("\"function\""));
    if (!usual && (!setting_.wrapped || (listed && has_arguments()))) return Outcome::failed;
    if (!usual && listed) return begin_literal(ahead, Reading::arguments_beside_the_name);
    if (!value.starved()) has_other_keys_ |= !usual;
    return begin_literal(value, Reading::something_else);
  }

  Outcome read_name(Lookahead ahead) {
    std::optional<std::string> name = take_quoted(ahead);
    const bool quoted = name.has_value();
    if (!quoted) {
      ahead.take("\"");
      name = take_name(ahead);
      ahead.take("\"");
    }
    if (name->empty() || (!(quoted && setting_.wrapped) && setting_.find(*name) == nullptr)) return Outcome::failed;
    if (ahead.commit()) set_name(*name);
    return Outcome::more;
  }

  Outcome begin_arguments(Lookahead ahead) {
    if (ahead.sees_one_of("{(")) return begin_literal(ahead, Reading::arguments);
    if (Lookahead past = ahead; const std::optional<LiteralKey> key = take_literal_key(past)) {
      if (writer_.schema().lists(key->text)) return begin_literal(ahead, Reading::unopened_arguments);
    }
    if (ahead.sees_one_of("\"'")) return begin_literal(ahead, Reading::arguments_in_a_string);
    if (!ahead.take("null") && !ahead.take("None") && !ahead.take("[]")) return Outcome::failed;
    if (!ahead.commit()) return Outcome::more;
    writer_.value("{}");
    return end_arguments();
  }

  Outcome begin_literal(Lookahead ahead, Reading reading) {
    if (!ahead.commit()) return Outcome::more;
    reading_ = reading;
    other_ = ValueWriter();
    const bool flat = reading == Reading::arguments_beside_the_name;
    if (flat || reading == Reading::unopened_arguments) writer_.open(ValueWriter::Container::object);
    const bool aside = reading == Reading::arguments_in_a_string || reading == Reading::something_else;
    const std::string_view closers = setting_.listed ? "}]" : "}";
    const bool tagged = setting_.wrapped && call_tags(setting_.syntax).close.starts_with('<');
    literal_.emplace(aside ? other_ : writer_,
                     LiteralStyle{.gemma = setting_.syntax == CallSyntax::gemma && !enveloped_,
                                  .closers = closers.substr(flat || !enveloped_ ? 1 : 0),
                                  .tagged = tagged});
    return Outcome::more;
  }

  Outcome end_literal() {
    literal_.reset();
    if (reading_ == Reading::something_else) return Outcome::more;
    if (reading_ == Reading::arguments_beside_the_name) return Outcome::done;
    if (reading_ == Reading::arguments_in_a_string) {
      const auto text = nlohmann::json::parse(other_.json()).get<std::string>();
      const std::string_view object = after_blanks(text).empty() ? "{}" : after_blanks(text);
      if (!object.starts_with('{') || !read_literal(object, writer_)) return Outcome::failed;
    }
    return end_arguments();
  }

  Outcome end_arguments() {
    state_ = State::members;
    return enveloped_ ? Outcome::more : Outcome::done;
  }

  // Arguments may be left out, but then nothing may look as if it had held them.
  Outcome end_members(Lookahead ahead) {
    const bool closed = ahead.take("}");
    const bool may_omit = setting_.wrapped || setting_.syntax == CallSyntax::bare_json;
    if (name().empty() || (!closed && writer_.has_stray_key())) return Outcome::failed;
    if (!has_arguments() && (!may_omit || has_other_keys_ || (!closed && ahead.at_end()))) return Outcome::failed;
    if (!ahead.commit()) return Outcome::more;
    if (!has_arguments()) writer_.value("{}");
    return Outcome::done;
  }

  bool enveloped_;
  State state_;
  std::optional<LiteralReader> literal_;
  Reading reading_ = Reading::arguments;  // what that reads
  ValueWriter other_;
  bool has_other_keys_ = false;
};

}  // namespace

std::unique_ptr<CallReader> read_json_call(const CallSetting& setting, std::string_view name) {
  return std::make_unique<JsonCall>(setting, name);
}

}  // namespace tidepool
