#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/json.h"
#include "text/reply/call_reader.h"
#include "text/reply/literal_reader.h"

namespace tidepool {
namespace {

// The closing tags that stand together at some place.
struct ClosingTags {
  int of_values = 0;
  bool of_function = false;
  bool of_wrapper = false;
  bool line_ends = false;  // after the last

  bool end_call() const { return of_function || of_wrapper; }
};

ClosingTags take_closing_tags(Lookahead& ahead) {
  for (ClosingTags tags;;) {
    if (ahead.at_cut()) return tags;
    tags.line_ends = ahead.take_all(kBlanks).find('\n') != std::string_view::npos;
    if (take_value_closing(ahead)) {
      ++tags.of_values;
    } else if (ahead.take_any(kFunctionClosings)) {
      tags.of_function = true;
    } else if (ahead.take_any(kCallClosings)) {
      tags.of_wrapper = true;
    } else {
      return tags;
    }
  }
}

bool may_be_string(const ValueSchema& schema) { return !schema.typed() || schema.admits(ValueSchema::Type::string); }

bool may_start_value(Lookahead ahead, const ValueSchema& schema) {
  if (may_be_string(schema)) return true;
  ahead.skip_blanks();
  return ahead.sees_one_of("{[(") || scalar_json(without_blanks(ahead.take_until("<\n")));
}

// The JSON of a value that is not surely a string. One of the wrong type stays a string, for the client to complain
// about. Empty if it is a list or object that cannot be read, or has run into the next tag.
std::optional<std::string> typed_json(std::string_view text, const ValueSchema& schema) {
  using Type = ValueSchema::Type;
  const std::string_view bare = without_blanks(text);
  const std::vector<std::string_view> choices = schema.choices();
  for (const std::string_view each : {text, bare}) {
    if (std::ranges::count(choices, each) > 0) return as_json_string(each);
  }
  const bool may_be_text = may_be_string(schema);
  const auto fits = [&](Type type) { return !schema.admits(Type::string) || schema.admits(type); };
  if (const std::optional<std::string_view> scalar = scalar_json(bare)) {
    const Type type = *scalar == "null" ? Type::null : is_letter(scalar->front()) ? Type::boolean : Type::number;
    if (fits(type)) return std::string(*scalar);
  } else if (bare.starts_with('{') || bare.starts_with('[') || bare.starts_with('(')) {
    const Type type = bare.starts_with('{') ? Type::object : Type::array;
    // What may be text is taken for more only if it is well formed.
    const bool sound = !may_be_text || nlohmann::json::accept(bare) ||
                       (schema.admits(type) && (bare.starts_with("['") || bare.starts_with("{'")));
    if (ValueWriter writer(schema); fits(type) && sound && read_literal(bare, writer)) return writer.json();
    if (!may_be_text) return {};
  } else if (!may_be_text && (bare.ends_with('}') || bare.ends_with(']'))) {
    return typed_json((bare.ends_with('}') ? '{' : '[') + std::string(bare), schema);
  }
  if (!may_be_text && is_one_of('<', text)) return {};
  return as_json_string(text);
}

// Values are raw text between tags, so their types come from the tool's schema. A value may speak of this very syntax,
// so a tag ends it only if the call plainly goes on from there.
class TaggedCall : public CallReader {
 public:
  Outcome step(Unread& unread) final {
    const Lookahead ahead(unread);
    return value_ ? read_value(ahead) : read_between(ahead);
  }

 protected:
  enum class ValueLines : uint8_t { shared, own };  // whether a value may stand on lines of its own

  TaggedCall(const CallSetting& setting, std::string_view name, std::string_view key_opening, ValueLines lines)
      : CallReader(setting), key_opening_(key_opening), may_frame_(lines == ValueLines::own) {
    set_name(name);
    writer_.open(ValueWriter::Container::object);
  }

  // All that comes before a value, even with a part missing.
  virtual std::optional<std::string> take_key(Lookahead& ahead) const = 0;
  // Whether a key that is taken up to `past` stands as a key does, and not as one that a value speaks of.
  virtual bool stands_as_key(std::string_view tags, const Lookahead& past, bool starts_line, bool framed) const = 0;

 private:
  enum class Verdict : uint8_t { text, end, unclear };

  struct Value {
    bool framed = false;  // it began with a line end
    std::string text;
    bool streams = false;
    int open_keys = 0;            // that the text has quoted, and not closed
    bool quotes_call = false;     // of an offered tool
    bool doubted = false;         // it may have ended already
    bool quotes_own_tag = false;  // it holds <title>, say, and its key is title
  };

  // And not a longer word, such as <parameters>.
  bool take_key_opening(Lookahead& ahead) const {
    Lookahead past = ahead;
    if (!past.take(key_opening_) || (!key_opening_.ends_with('>') && in_word(past.peek()))) return false;
    ahead = past;
    return true;
  }
  // A file of XML may have <parameter name="key"> too, so that spelling needs more proof.
  static bool may_be_foreign(const Lookahead& ahead) { return ahead.sees("<parameter "); }
  bool sees_key(Lookahead ahead) const { return ahead.sees(key_opening_) || take_key(ahead); }
  static bool sees_call(const Lookahead& ahead) { return ahead.sees(kFunctionOpen) || ahead.sees_any(kCallOpenings); }

  Outcome read_between(Lookahead ahead) {
    if (ahead.skip_blanks()) return ahead.pass();
    Lookahead next = ahead;
    const ClosingTags tags = take_closing_tags(next);
    if (!(tags.end_call() && next.at_cut())) {
      if (const std::optional<std::string> key = take_key(next)) return begin_value(next, *key);
      if (next.sees(key_opening_)) return Outcome::failed;
    }
    // Without a closing tag, the call is over only after a whole argument, with none missing.
    if (!tags.end_call() && !((next.at_end() || sees_call(next)) && !writer_.is_empty() && writer_.has_required()))
      return Outcome::failed;
    if (!ahead.commit()) return Outcome::more;
    writer_.close();
    return Outcome::done;
  }

  Outcome begin_value(Lookahead ahead, const std::string& key) {
    const bool framed = may_frame_ && ahead.take("\n");
    if (!ahead.commit()) return Outcome::more;
    writer_.key(key);
    value_ = Value{.framed = framed};
    return Outcome::more;
  }

  Outcome read_value(Lookahead ahead) {
    if (!ahead.more()) return Outcome::failed;
    Lookahead tag = ahead;
    const bool starts_line = (may_frame_ && tag.take("\n")) || (value_->framed && value_->text.empty());
    if (!tag.sees("<")) {
      const std::string_view character = ahead.take_character();
      if (ahead.commit()) add_to_value(character);
      return Outcome::more;
    }
    Lookahead past = tag;
    const Verdict verdict = tag.sees("</") ? judge_closing_tag(past, starts_line) : judge_key(tag, starts_line);
    if (verdict == Verdict::unclear) return Outcome::failed;
    if (verdict == Verdict::end) return past.commit() ? end_value() : Outcome::more;

    const bool opens = take_key_opening(past = tag);
    const bool closes = take_value_closing(past = tag);
    const bool call = (starts_line || !may_frame_) && sees_offered_call(tag);
    const bool own_tag = tag.sees('<' + writer_.levels().back().key);
    tag.take("<");
    const std::string_view text = tag.since(ahead);
    if (!tag.commit()) return Outcome::more;
    value_->doubted |= closes && value_->open_keys == 0;
    value_->open_keys = std::max(0, value_->open_keys + (opens ? 1 : closes ? -1 : 0));
    value_->quotes_call |= call;
    value_->quotes_own_tag |= own_tag;
    add_to_value(text);
    return Outcome::more;
  }

  // Moves past the value's own closing tag, if that is there.
  Verdict judge_closing_tag(Lookahead& ahead, bool starts_line) const {
    const bool proper = take_value_closing(ahead);
    const bool closed = proper || (!value_->quotes_own_tag && ahead.take("</" + writer_.levels().back().key + '>'));
    Lookahead second = ahead;
    Lookahead next = ahead;
    const ClosingTags tags = take_closing_tags(next);
    if (!closed && !tags.end_call()) return Verdict::text;
    // Of two closing tags the first is quoted, unless they stand alike.
    const bool own_line_follows = value_->framed && !starts_line && second.take("\n") && take_value_closing(second);
    if (tags.of_values > 0 && (!proper || value_->open_keys > 0 || own_line_follows)) return Verdict::text;

    const bool after_space = value_->text.ends_with(' ') && !starts_line;
    if (after_space && (!closed || (!tags.end_call() && next.at_end()))) return Verdict::text;
    const bool in_doubt = value_->doubted || value_->text.empty() || value_->text.ends_with(kFunctionClosings.front());
    const bool began_again = value_->quotes_call && value_->open_keys > 0;
    const Verdict end = (!closed && in_doubt) || began_again ? Verdict::unclear : Verdict::end;
    if ((closed && ((tags.end_call() && next.at_cut()) || next.out_of_reach())) || next.at_end()) return end;
    const bool goes_on = sees_call(next) || (closed && sees_key(next));
    if (goes_on && closed && value_->open_keys == 0) return end;
    const bool ends_cleanly = tags.of_wrapper && tags.line_ends;
    if (!goes_on && !(closed ? tags.end_call() : ends_cleanly)) return Verdict::text;
    const Found later = closing_tag_ahead(next);
    if (later != Found::out_of_reach) return later == Found::yes ? Verdict::text : end;
    if (value_->quotes_call || may_be_foreign(next)) return Verdict::text;
    const std::optional<std::string> key = take_key(next);
    return (key ? writer_.is_due(*key) : ends_cleanly && closed && value_->open_keys == 0) ? end : Verdict::text;
  }

  // A value that is not closed ends at the next key.
  Verdict judge_key(const Lookahead& ahead, bool starts_line) const {
    Lookahead past = ahead;
    const std::optional<std::string> key = ahead.sees(key_opening_) ? take_key(past) : std::nullopt;
    if (!key || (writer_.schema().lists_keys() && !writer_.is_due(*key))) return Verdict::text;
    const bool in_prose = !starts_line && (value_->text.ends_with(' ') || value_->text.ends_with('`'));
    if (in_prose || !stands_as_key(past.since(ahead), past, starts_line, value_->framed) ||
        !may_start_value(past, writer_.schema().property(*key))) {
      return Verdict::text;
    }
    const Found later = closing_tag_ahead(ahead);
    if (later == Found::yes || (later == Found::out_of_reach && (value_->quotes_call || may_be_foreign(ahead))))
      return Verdict::text;
    return value_->doubted || value_->quotes_call || value_->open_keys > 0 ? Verdict::unclear : Verdict::end;
  }

  // Whether a closing tag is to come that no key before it accounts for, and so belongs to the open value.
  Found closing_tag_ahead(Lookahead ahead) const {
    int open = 0;
    bool call_ended = false;
    for (std::string_view last; ahead.more();) {
      if (take_key_opening(ahead)) {
        ++open;
      } else if (take_value_closing(ahead)) {
        const bool in_prose = (last == " " || last == "`") && ahead.more() && !ahead.sees_one_of("<\n");
        if (!in_prose && --open < 0) return Found::yes;
        // A later call's spare tags say nothing about this one.
        while (call_ended && (ahead.skip_blanks() || take_value_closing(ahead))) {
        }
      } else {
        call_ended |= ahead.sees_any(kCallClosings);
        last = ahead.take_character();
      }
    }
    return ahead.out_of_reach() ? Found::out_of_reach : Found::no;
  }

  bool sees_offered_call(Lookahead ahead) const {
    std::optional<std::string_view> name = take_function_tag(ahead);
    if (!name && ahead.take_any(kCallOpenings)) name = take_name(ahead);
    if (!name || setting_.find(*name) == nullptr) return false;
    ahead.skip_blanks();
    return ahead.sees(key_opening_);
  }

  // Text is passed on as soon as it can be nothing else.
  void add_to_value(std::string_view text) {
    using Type = ValueSchema::Type;
    constexpr size_t kLongestScalar = 256;
    const size_t before = value_->text.size();
    value_->text += text;
    if (value_->streams) return writer_.add_text(text);
    const ValueSchema& schema = writer_.next();
    if (before == 0) {
      value_->streams = schema.only(Type::string) && schema.choices().empty();
    } else if (before <= kLongestScalar && value_->text.size() > kLongestScalar) {
      const std::string_view start = after_blanks(value_->text);
      const bool may_be_more = !start.empty() && (start.front() == '{' || start.front() == '[') &&
                               (!schema.typed() || schema.admits(Type::object) || schema.admits(Type::array));
      value_->streams = may_be_string(schema) && !may_be_more && schema.choices().empty();
    }
    if (!value_->streams) return;
    writer_.begin_string();
    writer_.add_text(value_->text);
  }

  Outcome end_value() {
    if (value_->streams) {
      writer_.end_string();
    } else if (const std::optional<std::string> json = typed_json(value_->text, writer_.next())) {
      writer_.value(*json);
    } else {
      return Outcome::failed;
    }
    value_.reset();
    return writer_.faulty() ? Outcome::failed : Outcome::more;
  }

  std::string_view key_opening_;
  bool may_frame_;
  std::optional<Value> value_;  // that is open
};

class XmlCall final : public TaggedCall {
 public:
  XmlCall(const CallSetting& setting, std::string_view name)
      : TaggedCall(setting, name, kParameterTags.open, ValueLines::own) {}

 private:
  // Also <parameter name="key"> and <parameter=key=, and for a key that is due, <key> and key>.
  std::optional<std::string> take_key(Lookahead& ahead) const override {
    Lookahead tag = ahead;
    const bool opened = tag.take(kParameterTags.open) && (tag.take("=") || tag.take(" name=") || tag.take(" "));
    if (!opened && !(tag = ahead).take("parameter=")) tag.take("<");
    tag.take_all("\"'");
    const std::string key(without_blanks(tag.take_until("<>=\"'\n", kLongestName)));
    tag.take_all("\"'");
    const bool ends = tag.take(">") || (opened && writer_.is_due(key) && (tag.take("=") || tag.sees("\n")));
    if (key.empty() || !ends || !(opened || writer_.is_due(key))) return {};
    ahead = tag;
    return key;
  }

  bool stands_as_key(std::string_view /*tags*/, const Lookahead& past, bool starts_line, bool framed) const override {
    if (starts_line || !framed) return !past.sees(" ");
    Lookahead next = past;
    return next.take("\n") && !take_value_closing(next);
  }
};

class ArgTagsCall final : public TaggedCall {
 public:
  ArgTagsCall(const CallSetting& setting, std::string_view name)
      : TaggedCall(setting, name, kArgKeyTags.open, ValueLines::shared) {}

 private:
  // Any one of the three tags may be missing or doubled.
  std::optional<std::string> take_key(Lookahead& ahead) const override {
    Lookahead tag = ahead;
    const auto take_repeated = [&](std::string_view mark) {
      bool found = false;
      for (Lookahead next = tag; next.skip_blanks(), next.take(mark); tag = next) found = true;
      return found;
    };
    int tags = take_repeated(kArgKeyTags.open) ? 1 : 0;
    const std::string key(without_blanks(tag.take_until("<\n", kLongestName)));
    if (key.empty() || !tag.sees_one_of("<\n")) return {};
    tags += take_repeated(kArgKeyTags.close) ? 1 : 0;
    if (take_repeated(kArgValueTags.open)) {
      ++tags;
    } else {
      tag.take("\n");
    }
    if (tags < 2) return {};
    ahead = tag;
    return key;
  }

  bool stands_as_key(std::string_view tags, const Lookahead& past, bool /*starts_line*/,
                     bool /*framed*/) const override {
    return tags.ends_with(kArgValueTags.open) || !past.sees_one_of(" `.,<");
  }
};

}  // namespace

std::unique_ptr<CallReader> read_xml_call(const CallSetting& setting, std::string_view name) {
  return std::make_unique<XmlCall>(setting, name);
}

std::unique_ptr<CallReader> read_arg_tags_call(const CallSetting& setting, std::string_view name) {
  return std::make_unique<ArgTagsCall>(setting, name);
}

}  // namespace tidepool
