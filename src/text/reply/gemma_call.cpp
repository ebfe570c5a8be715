#include <array>
#include <nlohmann/json.hpp>
#include <utility>

#include "text/reply/call_reader.h"
#include "text/reply/markers.h"

namespace tidepool {
namespace {

// Writes the arguments as JSON, which is valid wherever they end: it sets its own commas, and fills in what is missing.
class GemmaCall final : public CallReader {
 public:
  Result read(std::string_view& text, ReplyPieces& out) override {
    if (!named_) {
      if (const Result result = read_name(text, out); !named_) return result;
    }
    while (!closers_.empty() && read_item(text)) {
    }
    add_piece(out, ReplyPiece::Kind::arguments, std::exchange(json_, {}));
    return closers_.empty() ? Result::done : Result::more;
  }

  void close(std::string_view rest, ReplyPieces& out) override {
    if (in_string_) {
      json_ += escaped_for_json(rest);
      toggle_string();
    }
    while (!closers_.empty()) close_bracket();
    add_piece(out, ReplyPiece::Kind::arguments, std::exchange(json_, {}));
  }

  bool named() const override { return named_; }

 private:
  Result read_name(std::string_view& text, ReplyPieces& out) {
    const std::string_view head = after_blanks(text);
    if (!head.starts_with(kGemmaCall)) return kGemmaCall.starts_with(head) ? Result::more : Result::not_a_call;
    const std::string_view rest = head.substr(kGemmaCall.size());
    const size_t size = name_size(rest);
    if (size == rest.size()) return Result::more;
    if (size == 0 || rest[size] != '{') return Result::not_a_call;
    add_piece(out, ReplyPiece::Kind::call, rest.substr(0, size));
    text = rest.substr(size + 1);
    named_ = true;
    return Result::more;
  }

  // Returns false once it needs more text.
  bool read_item(std::string_view& text) {
    constexpr std::array<std::string_view, 8> kMarks = {
        kGemmaQuote, call_tags(CallSyntax::gemma).close, "{", "}", "[", "]", ",", ":"};
    const MarkerPlace place = find_marker(text, std::span(kMarks).first(in_string_ ? 1 : kMarks.size()));
    const std::string_view before = text.substr(0, place.at);
    in_string_ ? json_ += escaped_for_json(before) : word_ += before;
    text.remove_prefix(place.at);
    if (place.marker == kMarks[1]) {
      close_bracket();  // one was missing
    } else if (place.found()) {
      take(place.marker.front());
      text.remove_prefix(place.marker.size());
    }
    return place.found();
  }

  void take(char mark) {
    if (mark == ':' && !wants_key() && !after_blanks(word_).empty()) return word_.push_back(mark);
    if (mark == '}' || mark == ']') return close_bracket();
    end_word();
    if (mark == ',' && has_key_) add_item("null");
    if (mark == kGemmaQuote.front()) toggle_string();
    if (mark != '{' && mark != '[') return;
    if (wants_key()) add_item("\"\"");
    add_item({&mark, 1});
    closers_ += mark == '{' ? '}' : ']';
    empty_ = true;
  }

  bool wants_key() const { return closers_.back() == '}' && !has_key_; }

  void begin_item() {
    if (!std::exchange(empty_, false) && !has_key_) json_ += ", ";
  }

  void end_item() {
    has_key_ = wants_key();
    if (has_key_) json_ += ": ";
  }

  void add_item(std::string_view json) {
    begin_item();
    json_ += json;
    end_item();
  }

  void toggle_string() {
    if (!in_string_) begin_item();
    json_ += '"';
    if (in_string_) end_item();
    in_string_ = !in_string_;
  }

  void end_word() {
    const std::string text = std::exchange(word_, {});
    const std::string_view word = wants_key() ? without_blanks(text) : plain_value(text);
    if (word.empty()) return;
    const nlohmann::json value = nlohmann::json::parse(word, nullptr, false);
    add_item((wants_key() ? value.is_string() : !value.is_discarded()) ? std::string(word) : as_json_string(word));
  }

  void close_bracket() {
    end_word();
    if (has_key_) add_item("null");
    json_ += closers_.back();
    closers_.pop_back();
    empty_ = false;
  }

  bool named_ = false;
  std::string json_ = "{";     // not yet passed on
  std::string closers_ = "}";  // of the open brackets
  bool empty_ = true;          // the innermost of them
  bool has_key_ = false;       // which waits for its value
  bool in_string_ = false;
  std::string word_;  // a key or value without quotes, so far
};

}  // namespace

std::unique_ptr<CallReader> read_gemma_call() { return std::make_unique<GemmaCall>(); }

}  // namespace tidepool
