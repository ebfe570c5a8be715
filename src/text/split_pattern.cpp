#include "text/split_pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <array>
#include <new>
#include <string>
#include <vector>

#include "base/error.h"
#include "base/printable.h"

namespace tidepool {
namespace {

constexpr size_t kBatchWords = 1 << 18;

// PCRE2's \s takes in U+180E, which is not white space to Unicode or Oniguruma, so the class is spelled out.
std::string to_pcre2(std::string_view pattern) {
  const std::string white_space = R"(\t-\r\x{85}\p{Z})";
  std::string out;
  bool in_class = false;
  while (!pattern.empty()) {
    const std::string_view item = pattern.substr(0, pattern[0] == '\\' ? 2 : 1);
    pattern.remove_prefix(item.size());
    if (item == "[" || item == "]") in_class = item == "[";
    if (item == "\\s") {
      out += in_class ? white_space : "[" + white_space + "]";
    } else if (item == "\\S" && !in_class) {
      out += "[^" + white_space + "]";
    } else {
      out += item;
    }
  }
  return out;
}

std::string describe(int error) {
  std::array<PCRE2_UCHAR, 256> message{};
  pcre2_get_error_message(error, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

// A sound pattern backs over a run a few times at most. One that backtracks without end stops at this.
uint32_t match_limit(size_t text_bytes) { return std::min<size_t>(1'000'000 + 16 * text_bytes, UINT32_MAX); }

}  // namespace

SplitPattern::SplitPattern(std::string_view pattern) {
  const std::string translated = to_pcre2(pattern);
  int error = 0;
  PCRE2_SIZE offset = 0;
  code_.reset(
      pcre2_compile(reinterpret_cast<PCRE2_SPTR>(translated.data()), translated.size(),
                    PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C, &error, &offset, nullptr),
      pcre2_code_free);
  if (!code_) {
    fail("the tokenizer's split pattern '{}' does not compile ({}); download the model again or use another",
         printable(pattern), describe(error));
  }
  pcre2_jit_compile(code_.get(), PCRE2_JIT_COMPLETE);  // where this fails, pcre2_match() interprets
}

void SplitPattern::split(Texts texts, const std::function<void(Texts)>& take) const {
  const std::shared_ptr<pcre2_match_data> match(pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  const std::shared_ptr<pcre2_match_context> limits(pcre2_match_context_create(nullptr), pcre2_match_context_free);
  if (!match || !limits) throw std::bad_alloc();
  const PCRE2_SIZE* bounds = pcre2_get_ovector_pointer(match.get());

  std::vector<std::string_view> words;
  const auto add = [&](std::string_view word) {
    words.push_back(word);
    if (words.size() < kBatchWords) return;
    take(words);
    words.clear();
  };
  for (const std::string_view text : texts) {
    pcre2_set_match_limit(limits.get(), match_limit(text.size()));
    size_t done = 0;
    const auto search = [&](uint32_t options) {
      return pcre2_match(code_.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), done,
                         PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY | options, match.get(), limits.get());
    };
    while (done < text.size()) {
      int result = search(0);
      if (result == PCRE2_ERROR_JIT_STACKLIMIT) result = search(PCRE2_NO_JIT);  // which backtracks on the heap
      if (result == PCRE2_ERROR_NOMATCH) break;
      if (result == PCRE2_ERROR_NOMEMORY) throw std::bad_alloc();
      if (result < 0)
        fail("the tokenizer's split pattern fails on this text ({}); use another model", describe(result));
      if (bounds[0] > done) add(text.substr(done, bounds[0] - done));
      add(text.substr(bounds[0], bounds[1] - bounds[0]));
      done = bounds[1];
    }
    if (done < text.size()) add(text.substr(done));
  }
  take(words);
}

}  // namespace tidepool
