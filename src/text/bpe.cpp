#include "text/bpe.h"

#include <algorithm>
#include <bit>
#include <charconv>
#include <cmath>
#include <map>
#include <queue>
#include <utility>

#include "base/error.h"
#include "base/printable.h"
#include "text/unicode.h"

namespace tidepool {
namespace {

using Alphabet = TokenizerSpec::Alphabet;
using Kind = TokenizerSpec::Kind;

constexpr Token kNoToken = -1;
constexpr size_t kLongestSpelling = 4096;
constexpr size_t kRememberedWords = 16384;

// Printable Latin-1 bytes stand for themselves, and the other 68 for U+0100 onward.
constexpr auto kLetterOfByte = [] {
  std::array<char32_t, 256> letters{};
  char32_t spare = 0x100;
  for (char32_t byte = 0; byte < 256; ++byte) {
    const bool printable = (byte > 32 && byte < 127) || (byte > 160 && byte != 173);
    letters[byte] = printable ? byte : spare++;
  }
  return letters;
}();

constexpr int kNoByte = -1;

constexpr auto kByteOfLetter = [] {
  std::array<int, 256 + 68> bytes{};
  bytes.fill(kNoByte);
  for (int byte = 0; byte < 256; ++byte) bytes[kLetterOfByte[byte]] = byte;
  return bytes;
}();

std::string to_letters(std::string_view bytes) {
  std::string letters;
  for (const char byte : bytes) append_utf8(letters, kLetterOfByte[static_cast<uint8_t>(byte)]);
  return letters;
}

// A spelling that strays from the alphabet stands for itself.
std::string from_letters(std::string_view letters) {
  std::string bytes;
  for (std::string_view rest = letters; !rest.empty();) {
    const Utf8Character letter = first_character(rest);
    if (letter.code >= kByteOfLetter.size() || kByteOfLetter[letter.code] == kNoByte) return std::string(letters);
    bytes += static_cast<char>(kByteOfLetter[letter.code]);
    rest.remove_prefix(letter.size);
  }
  return bytes;
}

uint64_t pair_key(Token left, Token right) { return static_cast<uint64_t>(left) << 32 | static_cast<uint32_t>(right); }

}  // namespace

// A word's tokens, with a queue of the merges that neighbours allow. Reused from word to word.
//
// A word can be a whole text, so a symbol takes no more room than the units that it began as: its first slot holds its
// token, and if it has more, the second and the last hold minus its length.
class Bpe::Word {
 public:
  explicit Word(const Bpe& bpe) : merges_(bpe.merges_) {}

  void push(Token token) { slots_.push_back(token); }

  void merge_into(std::vector<Token>& out) {
    reached_rank_ = slots_.size() > kLongWord ? -INFINITY : INFINITY;
    for (int32_t left = 0; left < std::ssize(slots_); ++left) propose(left);
    merge_queued(nullptr);
    while (!waiting_.empty()) {
      auto next = waiting_.extract(waiting_.begin());
      reached_rank_ = next.key();
      if (!std::ranges::is_sorted(next.mapped())) std::ranges::sort(next.mapped());
      for (const int32_t left : next.mapped()) {
        const Candidate place{{reached_rank_, kNoToken}, left, kNoPair};
        merge_queued(&place);
        const auto found = merges_.find(pair_at(left));
        if (found != merges_.end() && found->second.rank == reached_rank_) apply({found->second, left, found->first});
      }
      merge_queued(nullptr);
    }
    for (int32_t at = 0; at < std::ssize(slots_); at = after(at)) out.push_back(slots_[at]);
    slots_.clear();
  }

 private:
  // A longer word's queue would outgrow the caches, so its candidates wait by rank and are taken from left to right.
  static constexpr size_t kLongWord = 256;
  static constexpr uint64_t kNoPair = UINT64_MAX;

  struct Candidate {
    Merge merge;
    int32_t left;
    uint64_t pair;  // tells whether the candidate still holds when its turn comes

    // The queue gives its greatest first: the lowest rank, and of those the leftmost.
    bool operator<(const Candidate& other) const {
      return merge.rank != other.merge.rank ? merge.rank > other.merge.rank : left > other.left;
    }
  };

  int32_t after(int32_t at) const {
    return at + 1 < std::ssize(slots_) && slots_[at + 1] < 0 ? at - slots_[at + 1] : at + 1;
  }
  int32_t before(int32_t at) const { return slots_[at - 1] < 0 ? at + slots_[at - 1] : at - 1; }

  uint64_t pair_at(int32_t left) const {
    if (slots_[left] < 0) return kNoPair;
    const int32_t right = after(left);
    return right < std::ssize(slots_) ? pair_key(slots_[left], slots_[right]) : kNoPair;
  }

  void propose(int32_t left) {
    const auto found = merges_.find(pair_at(left));
    if (found == merges_.end()) return;
    const Candidate candidate{found->second, left, found->first};
    candidate.merge.rank > reached_rank_ ? waiting_[candidate.merge.rank].push_back(left) : queue_.push(candidate);
  }

  // Those that come before `rival`, or all.
  void merge_queued(const Candidate* rival) {
    while (!queue_.empty() && (rival == nullptr || *rival < queue_.top())) {
      const Candidate best = queue_.top();
      queue_.pop();
      apply(best);
    }
  }

  void apply(const Candidate& candidate) {
    if (pair_at(candidate.left) != candidate.pair) return;
    const int32_t left = candidate.left;
    const int32_t right = after(left);
    const int32_t end = after(right);
    slots_[left] = candidate.merge.result;
    slots_[left + 1] = slots_[right] = slots_[end - 1] = left - end;
    if (left > 0) propose(before(left));
    propose(left);
  }

  const std::unordered_map<uint64_t, Merge>& merges_;
  std::vector<int32_t> slots_;
  std::priority_queue<Candidate> queue_;           // up to the rank that has been reached
  std::map<float, std::vector<int32_t>> waiting_;  // the left symbols of those beyond it
  float reached_rank_ = 0;
};

Bpe::Bpe(const TokenizerSpec& spec)
    : vocabulary_(spec.vocabulary), alphabet_(spec.alphabet), whole_words_(spec.whole_words) {
  if (vocabulary_.empty()) fail_corrupt_tokenizer("the vocabulary is empty");
  ids_.reserve(vocabulary_.size());
  for (Token id = 0; id < std::ssize(vocabulary_); ++id) {
    const TokenizerSpec::Entry& entry = vocabulary_[id];
    if (entry.spelling.size() > kLongestSpelling) {
      fail_corrupt_tokenizer(fmt::format("token {} is {} bytes long", id, entry.spelling.size()));
    }
    const auto [known, is_new] = ids_.try_emplace(entry.spelling, id);
    if (!is_new && vocabulary_[known->second].kind != Kind::normal) known->second = id;
  }
  for (int byte = 0; byte < 256; ++byte) {
    if (alphabet_ == Alphabet::bytes) {
      byte_tokens_[byte] = find(to_letters(std::string(1, static_cast<char>(byte))));
    } else {
      const std::string spelling = fmt::format("<0x{:02X}>", byte);
      byte_tokens_[byte] = find(spelling);
      if (byte_tokens_[byte] == kNoToken) fail_corrupt_tokenizer(fmt::format("the token {} is missing", spelling));
    }
  }
  add_listed_merges(spec.merges);
  add_scored_merges(spec.scores);
}

// Most words have come before. A table of fixed size remembers them, so that no choice of words makes it slow.
void Bpe::encode(std::span<const std::string_view> words, std::vector<Token>& out) const {
  struct Seen {
    std::string_view text;
    size_t begin = 0;  // of its tokens in `out`
    size_t end = 0;
  };
  std::vector<Seen> table(std::bit_ceil(std::min(words.size(), kRememberedWords)));
  Word word(*this);
  for (const std::string_view text : words) {
    Seen& seen = table[std::hash<std::string_view>()(text) & (table.size() - 1)];
    if (seen.text == text) {
      for (size_t i = seen.begin; i < seen.end; ++i) out.push_back(out[i]);
      continue;
    }
    const size_t begin = out.size();
    encode_word(text, word, out);
    seen = {text, begin, out.size()};
  }
}

void Bpe::encode_word(std::string_view text, Word& word, std::vector<Token>& out) const {
  if (text.size() >= INT32_MAX) fail("the text has a word of {} bytes; give a shorter text", text.size());
  if (whole_words_) {
    const Token whole = alphabet_ == Alphabet::bytes ? find_normal(to_letters(text)) : find_normal(text);
    if (whole != kNoToken) return out.push_back(whole);
  }
  spell_out(text, word);
  word.merge_into(out);
}

Token Bpe::find(std::string_view spelling) const {
  const auto found = ids_.find(spelling);
  return found == ids_.end() ? kNoToken : found->second;
}

Token Bpe::find_normal(std::string_view spelling) const {
  const Token token = find(spelling);
  return token != kNoToken && vocabulary_[token].kind == Kind::normal ? token : kNoToken;
}

void Bpe::add_listed_merges(std::span<const TokenizerSpec::Merge> merges) {
  merges_.reserve(merges.size());
  float rank = 0;  // exact up to 16 million
  for (const TokenizerSpec::Merge& merge : merges) {
    const std::string_view joined = merge.joined;
    const Token left = find(joined.substr(0, merge.left_size));
    const Token right = find(joined.substr(merge.left_size));
    const Token result = find(joined);
    if (left == kNoToken || right == kNoToken || result == kNoToken) {
      fail_corrupt_tokenizer(fmt::format("the merge into '{}' needs a token that is missing", printable(joined)));
    }
    if (vocabulary_[result].kind == Kind::normal) merges_.insert_or_assign(pair_key(left, right), Merge{rank, result});
    ++rank;
  }
}

void Bpe::add_scored_merges(std::span<const float> scores) {
  for (Token id = 0; id < std::ssize(scores); ++id) {
    if (vocabulary_[id].kind != Kind::normal) continue;
    const std::string_view joined = vocabulary_[id].spelling;
    for (size_t cut = 1; cut < joined.size(); ++cut) {
      const Token left = find_normal(joined.substr(0, cut));
      const Token right = left == kNoToken ? kNoToken : find_normal(joined.substr(cut));
      if (right != kNoToken) merges_.try_emplace(pair_key(left, right), Merge{-scores[id], id});
    }
  }
}

void Bpe::spell_out(std::string_view text, Word& word) const {
  while (!text.empty()) {
    const bool by_character = alphabet_ == Alphabet::characters;
    const std::string_view unit = text.substr(0, by_character ? first_character(text).size : text.size());
    text.remove_prefix(unit.size());
    if (const Token token = by_character ? find_normal(unit) : kNoToken; token != kNoToken) {
      word.push(token);
      continue;
    }
    for (const char byte : unit) {
      // Some vocabularies lack a few rare bytes. Their models were trained on text with those left out.
      const Token token = byte_tokens_[static_cast<uint8_t>(byte)];
      if (token != kNoToken) word.push(token);
    }
  }
}

std::string piece_of(const TokenizerSpec::Entry& entry, Alphabet alphabet) {
  const std::string& spelling = entry.spelling;
  if (entry.kind == Kind::unused) return {};
  if (entry.kind == Kind::control) return spelling;
  if (alphabet == Alphabet::bytes) return entry.kind == Kind::user_defined ? spelling : from_letters(spelling);
  if (entry.kind == Kind::byte && spelling.size() == 6) {
    uint8_t byte = 0;
    const char* digits = spelling.data() + 3;
    if (std::from_chars(digits, digits + 2, byte, 16).ptr == digits + 2) return {static_cast<char>(byte)};
  }
  return replace_all(spelling, kSpaceMark, " ");
}

}  // namespace tidepool
