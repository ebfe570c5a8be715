#pragma once

#include <cstddef>
#include <forward_list>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/error.h"
#include "text/jinja/value.h"

namespace tidepool::jinja {

// Work is counted in bytes read or made, so one allowance bounds both time and memory.
inline constexpr size_t kStepWork = 32;    // evaluating a node, or copying a value
inline constexpr size_t kValueWork = 128;  // making a string, a list or a variable, apart from its contents

// What one rendering owns. Templates come with downloaded files, so whatever loops or allocates spends from it.
class Context {
 public:
  explicit Context(size_t allowance) : allowance_(allowance) {}

  void spend(size_t work, size_t times = 1) {
    size_t total = 0;
    if (__builtin_mul_overflow(work, times, &total) || total > allowance_) {
      fail("it does more work than any sound template would");
    }
    allowance_ -= total;
  }

  void spend_on(const MarkedText& text) { spend(text.size() + text.marks().size() * sizeof(MarkedText::Range)); }

  Variables* new_namespace() { return &namespaces_.emplace_front(); }

 private:
  size_t allowance_;
  std::forward_list<Variables> namespaces_;
};

// A MarkedText that pays for its growth.
class TextBuilder {
 public:
  explicit TextBuilder(Context& context) : context_(context) { context_.spend(kValueWork); }

  void append(std::string_view text, TextSource source = TextSource::trusted) {
    context_.spend(kStepWork + text.size());
    text_.append(text, source);
  }

  void append(const MarkedText& text) {
    context_.spend(kStepWork);
    context_.spend_on(text);
    text_.append(text);
  }

  // Appends what `rewrite(code, out)` adds to `out` for each character, under that character's mark.
  void append_rewritten(const MarkedText& text, const std::function<void(char32_t, std::string&)>& rewrite);

  MarkedText take() { return std::move(text_); }

 private:
  Context& context_;
  MarkedText text_;
};

// The arguments of a filter, test, method, function or macro.
struct Call {
  Context& context;
  Value subject;  // what is filtered or tested, or whose method is called
  std::vector<Value> positional;
  std::vector<std::pair<std::string, Value>> named;

  // Null if it was not given.
  const Value* find(size_t position, std::string_view name) const;
  Value argument(size_t position, std::string_view name = {}, const Value& otherwise = {}) const;
};

}  // namespace tidepool::jinja
