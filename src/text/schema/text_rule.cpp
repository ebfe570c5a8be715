#include "text/schema/text_rule.h"

#include <algorithm>
#include <bit>
#include <cctype>
#include <string_view>

namespace tidepool::schema {
namespace {

constexpr char32_t kHighSurrogate = 0xD800;
constexpr char32_t kLowSurrogate = 0xDC00;
constexpr char32_t kAfterSurrogates = 0xE000;
constexpr CodeRange kNoCodes{1, 0};

bool has_codes(CodeRange range) { return range.first <= range.last; }
CodeRange overlap(CodeRange a, CodeRange b) { return {std::max(a.first, b.first), std::min(a.last, b.last)}; }
char32_t paired(char32_t high, char32_t low) { return 0x10000 + ((high - kHighSurrogate) << 10) + low - kLowSurrogate; }

// Whether `fits` holds for some range of the characters that an unfinished one may become. An escape does not lead to
// a letter or a digit: nobody writes one so, but a model that is kept from the text it wants might start to.
bool any_candidate(const CharacterReader& reader, const auto& fits) {
  static constexpr auto kEscapable = std::to_array<CodeRange>({{0, '/'}, {':', '@'}, {'[', '`'}, {'{', kLastCode}});
  const auto some_fit = [&](CodeRange codes) { return has_codes(codes) && fits(codes); };
  return std::ranges::any_of(reader.candidates(), [&](CodeRange codes) {
    if (!reader.in_escape()) return some_fit(codes);
    return std::ranges::any_of(kEscapable, [&](CodeRange escapable) { return some_fit(overlap(codes, escapable)); });
  });
}

}  // namespace

bool CharacterReader::take(uint8_t byte, bool escapes) {
  switch (phase_) {
    case Phase::idle:
      code_ = byte;
      if (byte == '\\' && escapes) phase_ = Phase::backslash;
      if (byte < 0x80) return true;
      high_ = std::countl_one(byte);
      if (high_ < 2 || high_ > 4) return false;
      code_ = byte & (0x7F >> high_);
      left_ = high_ - 1;
      phase_ = Phase::utf8;
      return std::ranges::any_of(candidates(), has_codes);
    case Phase::utf8:
      code_ = code_ << 6 | (byte & 0x3F);
      if (--left_ == 0) phase_ = Phase::idle;
      return (byte & 0xC0) == 0x80 && (idle() || std::ranges::any_of(candidates(), has_codes));
    case Phase::backslash:
      if (byte != 'u') {
        const size_t at = std::string_view(R"("\/bfnrt)").find(static_cast<char>(byte));
        if (at != std::string_view::npos) code_ = U"\"\\/\b\f\n\r\t"[at];
        phase_ = Phase::idle;
        return at != std::string_view::npos;
      }
      [[fallthrough]];
    case Phase::second_u:
      phase_ = phase_ == Phase::backslash ? Phase::hex : Phase::second_hex;
      code_ = 0;
      left_ = 4;
      return byte == 'u';
    case Phase::second_backslash:
      phase_ = Phase::second_u;
      return byte == '\\';
    default:
      return take_hex(byte);
  }
}

bool CharacterReader::take_hex(uint8_t byte) {
  if (std::isxdigit(byte) == 0) return false;
  code_ = code_ << 4 | (byte <= '9' ? byte - '0' : (byte | 0x20) - 'a' + 10);
  --left_;
  if (std::ranges::none_of(candidates(), has_codes)) return false;
  if (left_ > 0) return true;
  if (phase_ == Phase::hex && code_ >= kHighSurrogate && code_ < kLowSurrogate) {
    high_ = code_;
    phase_ = Phase::second_backslash;
  } else {
    if (phase_ == Phase::second_hex) code_ = paired(high_, code_);
    phase_ = Phase::idle;
  }
  return true;
}

std::array<CodeRange, 3> CharacterReader::candidates() const {
  constexpr CodeRange kBelow{0, kHighSurrogate - 1};
  constexpr CodeRange kAbove{kAfterSurrogates, kLastCode};
  constexpr CodeRange kLows{kLowSurrogate, kAfterSurrogates - 1};
  const auto pairs = [](CodeRange highs, CodeRange lows) {
    return has_codes(highs) && has_codes(lows)
               ? CodeRange{paired(highs.first, lows.first), paired(highs.last, lows.last)}
               : kNoCodes;
  };
  const int bits = left_ * (phase_ == Phase::utf8 ? 6 : 4);
  const CodeRange begun{code_ << bits, ((code_ + 1) << bits) - 1};
  switch (phase_) {
    case Phase::utf8: {
      constexpr std::array<char32_t, 3> kShortest = {0x80, 0x800, 0x10000};
      const CodeRange codes = overlap(begun, {kShortest[high_ - 2], kLastCode});
      return {overlap(codes, kBelow), overlap(codes, kAbove), kNoCodes};
    }
    case Phase::backslash:
      return {kBelow, kAbove, kNoCodes};
    case Phase::hex:
      return {overlap(begun, kBelow), overlap(begun, kAbove),
              pairs(overlap(begun, {kHighSurrogate, kLowSurrogate - 1}), kLows)};
    default:
      return {pairs({high_, high_}, phase_ == Phase::second_hex ? overlap(begun, kLows) : kLows), kNoCodes, kNoCodes};
  }
}

bool TextRule::can_finish(int state, size_t characters) const {
  if (characters > length.most) return false;
  Counts to_go = automaton != nullptr ? automaton->to_go(state) : Counts();
  to_go.narrow({length.least - std::min(length.least, characters), length.most - characters});
  return !to_go.empty();
}

bool TextRule::advance(TextState& text, uint8_t byte, bool escapes) const {
  if (!text.reader.take(byte, escapes)) return false;
  if (words) return narrow_words(text);
  if (text.reader.idle()) {
    if (automaton != nullptr) text.state = automaton->next(text.state, text.reader.code());
    return can_finish(text.state, ++text.length);
  }
  const auto wanted = [&](int state) { return can_finish(state, text.length + 1); };
  if (automaton == nullptr) return wanted(0);
  return any_candidate(text.reader, [&](CodeRange codes) { return automaton->any_next(text.state, codes, wanted); });
}

bool TextRule::narrow_words(TextState& text) const {
  auto first = words->begin() + text.first_word;
  auto end = words->begin() + text.end_word;
  if (first != end && first->size() == text.length) ++first;
  const auto next_code = [at = text.length](const std::u32string& word) { return word[at]; };
  if (text.reader.idle()) {
    first = std::ranges::lower_bound(first, end, text.reader.code(), {}, next_code);
    end = std::ranges::upper_bound(first, end, text.reader.code(), {}, next_code);
    ++text.length;
  } else {
    const auto cannot_be = [&](const std::u32string& word) {
      const char32_t code = next_code(word);
      return !any_candidate(text.reader, [&](CodeRange codes) { return codes.first <= code && code <= codes.last; });
    };
    if (first != end && !text.reader.in_escape() && next_code(end[-1]) < 0x80) return false;
    while (first != end && cannot_be(*first)) ++first;
    while (first != end && cannot_be(end[-1])) --end;
  }
  text.first_word = static_cast<int>(first - words->begin());
  text.end_word = static_cast<int>(end - words->begin());
  return first != end;
}

bool TextRule::can_end(const TextState& text) const {
  if (words) return (*words)[text.first_word].size() == text.length;
  return length.holds(text.length) && (automaton == nullptr || automaton->to_go(text.state).least == 0);
}

}  // namespace tidepool::schema
