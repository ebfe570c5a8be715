#include "text/schema/regex.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <new>

#include "base/error.h"
#include "base/printable.h"
#include "text/unicode.h"

namespace tidepool::schema {
namespace {

constexpr uint32_t kMostHeapKiB = 64 << 10;
constexpr int64_t kFirstMatchLimit = 64;
constexpr int kFrameBytesPerStep = 640;
constexpr int kScannedBytesPerStep = 16;

// JavaScript reads the dash of [\w-.] as itself, and knows \p{Letter} by its long name too. Python reads
// {,5} as {0,5}.
std::string spelled_for_pcre2(std::string_view pattern) {
  std::string out;
  bool after_shorthand = false;
  while (!pattern.empty()) {
    const std::string_view item = pattern.substr(0, pattern.front() == '\\' ? 2 : 1);
    pattern.remove_prefix(item.size());
    const auto is_shorthand = [](std::string_view text) {
      return text.size() > 1 && text[0] == '\\' && std::string_view("dDsSwW").find(text[1]) != std::string_view::npos;
    };
    out += item == "-" && (after_shorthand || is_shorthand(pattern)) ? "\\-" : item;
    const size_t digits_end = item == "{" ? pattern.find_first_not_of("0123456789", 1) : 0;
    if (pattern.starts_with(',') && digits_end > 1 && digits_end < pattern.size() && pattern[digits_end] == '}')
      out += '0';
    after_shorthand = is_shorthand(item);
  }
  return replace_all(out, "\\p{Letter}", "\\p{L}");
}

std::shared_ptr<pcre2_code> compile(std::string_view pattern, uint32_t options) {
  const std::shared_ptr<pcre2_compile_context> context(pcre2_compile_context_create(nullptr),
                                                       pcre2_compile_context_free);
  if (!context) throw std::bad_alloc();
  pcre2_set_newline(context.get(), PCRE2_NEWLINE_LF);
  pcre2_set_compile_extra_options(context.get(), PCRE2_EXTRA_ALT_BSUX | PCRE2_EXTRA_ALLOW_SURROGATE_ESCAPES);
  int error = 0;
  PCRE2_SIZE offset = 0;
  pcre2_code* code = pcre2_compile(reinterpret_cast<PCRE2_SPTR>(pattern.data()), pattern.size(),
                                   PCRE2_UTF | PCRE2_ALLOW_EMPTY_CLASS | PCRE2_NEVER_BACKSLASH_C | options, &error,
                                   &offset, context.get());
  if (code == nullptr) {
    std::array<PCRE2_UCHAR, 256> message{};
    pcre2_get_error_message(error, message.data(), message.size());
    fail("the pattern '{}' does not compile: {}", printable(pattern), reinterpret_cast<const char*>(message.data()));
  }
  return {code, pcre2_code_free};
}

// PCRE2 counts its limit anew at each start, so the pattern gets one start and skips ahead by itself.
std::shared_ptr<pcre2_code> compile_search(const std::string& pattern, uint32_t options) {
  return compile("(?s:.*?)(?:" + pattern + ")", PCRE2_ANCHORED | options);
}

// One text's searches, within limits.
class Search {
 public:
  explicit Search(std::string_view text) : text_(text) {
    if (!match_ || !limits_) throw std::bad_alloc();
    pcre2_set_heap_limit(limits_.get(), kMostHeapKiB);
  }

  // PCRE2 does not tell what a search cost, so its limit is raised until that is enough.
  std::optional<bool> find_within(const pcre2_code& code, int64_t& steps) {
    const int64_t most = std::min<int64_t>(200'000 + 400 * std::ssize(text_), UINT32_MAX);
    size_t frame = 0;  // copied wherever it may backtrack, and larger with each group
    pcre2_pattern_info(&code, PCRE2_INFO_FRAMESIZE, &frame);
    for (int64_t limit = kFirstMatchLimit; limit <= most; limit *= 4) {
      steps -= limit * static_cast<int64_t>(frame) / kFrameBytesPerStep + std::ssize(text_) / kScannedBytesPerStep;
      if (steps < 0) break;
      pcre2_set_match_limit(limits_.get(), limit);
      if (const std::optional<bool> found = find(code)) return found;
    }
    return {};
  }

  std::optional<bool> find(const pcre2_code& code, size_t from = 0) {
    const int result = pcre2_match(&code, reinterpret_cast<PCRE2_SPTR>(text_.empty() ? "" : text_.data()), text_.size(),
                                   from, from > 0 ? PCRE2_NO_UTF_CHECK : 0, match_.get(), limits_.get());
    if (result < 0 && result != PCRE2_ERROR_NOMATCH) return {};
    return result >= 0;
  }

  size_t begin() const { return pcre2_get_ovector_pointer(match_.get())[0]; }
  size_t end() const { return pcre2_get_ovector_pointer(match_.get())[1]; }

 private:
  std::string_view text_;
  std::shared_ptr<pcre2_match_data> match_{pcre2_match_data_create(1, nullptr), pcre2_match_data_free};
  std::shared_ptr<pcre2_match_context> limits_{pcre2_match_context_create(nullptr), pcre2_match_context_free};
};

}  // namespace

Regex::Regex(std::string_view source) : source_(spelled_for_pcre2(source)) {
  compile(source_, 0);  // by itself, since a)(b would pass within a group
  dialects_ = {compile_search(source_, PCRE2_DOLLAR_ENDONLY), compile_search(source_, PCRE2_UCP)};
}

std::optional<bool> Regex::search(std::string_view text, int64_t& steps) const {
  Search search(text);
  const std::optional<bool> found = search.find_within(*dialects_[0], steps);
  return found && found == search.find_within(*dialects_[1], steps) ? found : std::nullopt;
}

size_t Regex::compiled_bytes() const {
  size_t bytes = 0;
  pcre2_pattern_info(dialects_[0].get(), PCRE2_INFO_SIZE, &bytes);
  return bytes * dialects_.size();
}

std::vector<CodeRange> property_ranges(std::string_view escape) {
  static const std::string kEveryCharacter = [] {
    std::string text;
    for (char32_t code = 0; code <= kLastCode; code = code == 0xD7FF ? 0xE000 : code + 1) append_utf8(text, code);
    return text;
  }();
  const std::shared_ptr<pcre2_code> run = compile(std::string(escape) + "++", 0);
  pcre2_jit_compile(run.get(), PCRE2_JIT_COMPLETE);
  std::vector<CodeRange> ranges;
  Search search(kEveryCharacter);
  for (size_t from = 0; search.find(*run, from) == true; from = search.end()) {
    const auto found = std::string_view(kEveryCharacter).substr(search.begin(), search.end() - search.begin());
    ranges.push_back({first_character(found).code, first_character(found.substr(last_character_offset(found))).code});
  }
  return ranges;
}

}  // namespace tidepool::schema
