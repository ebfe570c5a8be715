#include "text/tokenizer.h"

#include <gtest/gtest.h>

#include "base/error.h"
#include "text/text_stream.h"
#include "text/tokenizer_spec.h"

namespace tidepool {
namespace {

using Kind = TokenizerSpec::Kind;
using Tokens = std::vector<Token>;

// The first 256 ids are the bytes.
enum : Token { kSpace = 256, kA, kB, kAb, kSpaceAb, kLess, kS, kMore, kLessS, kBos, kThink, kEnd, kBlankLine, kPad };

TokenizerSpec small_spec() {
  TokenizerSpec spec{.alphabet = TokenizerSpec::Alphabet::characters};
  for (int byte = 0; byte < 256; ++byte) spec.vocabulary.push_back({fmt::format("<0x{:02X}>", byte), Kind::byte});
  for (const char* text : {"▁", "a", "b", "ab", "▁ab", "<", "s", ">", "<s"}) {
    spec.vocabulary.push_back({text, Kind::normal});
  }
  spec.vocabulary.insert(spec.vocabulary.end(), {{"<s>", Kind::control},
                                                 {"<think>", Kind::user_defined},
                                                 {"<|im_end|>", Kind::control},
                                                 {"\n\n", Kind::user_defined},
                                                 {"[PAD]", Kind::unused}});
  spec.merges = {{"ab", 1}, {"▁ab", kSpaceMark.size()}, {"<s", 1}, {"<s>", 2}};
  return spec;
}

// The user's part lies between two of the template's.
MarkedText framed(std::string_view before, std::string_view user, std::string_view after) {
  MarkedText text;
  text.append(before);
  text.append(user, TextSource::user);
  text.append(after);
  return text;
}

TEST(Tokenizer, SpecialSpellingsStayTextEvenWhereAMergeWouldBuildThem) {
  const Tokenizer tokenizer(small_spec());
  EXPECT_EQ(tokenizer.encode("<s><think>", Specials::parse), (Tokens{kBos, kThink}));
  EXPECT_EQ(tokenizer.encode("<s><think>", Specials::as_text),
            (Tokens{kLessS, kMore, kLess, 't', 'h', 'i', 'n', 'k', kMore}));
}

TEST(Tokenizer, OneByteFromTheUserKeepsASpellingText) {
  const Tokenizer tokenizer(small_spec());
  EXPECT_EQ(tokenizer.encode(framed("<s>", "<s>", "<s>")), (Tokens{kBos, kLessS, kMore, kBos}));
  EXPECT_EQ(tokenizer.encode(framed("<", "s", ">")), (Tokens{kLessS, kMore}));
  EXPECT_EQ(tokenizer.encode(framed("<s", ">", "")), (Tokens{kLessS, kMore}));
}

TEST(Tokenizer, MarksDoNotSplitOrdinaryText) {
  const Tokenizer tokenizer(small_spec());
  EXPECT_EQ(tokenizer.encode(framed(" ", "a", "b")), (Tokens{kSpaceAb}));
  EXPECT_EQ(tokenizer.encode(framed("a", "\n\n", "b")), (Tokens{kA, kBlankLine, kB}));
}

TEST(Tokenizer, ReadsBrokenUtf8AsReplacementCharacters) {
  EXPECT_EQ(Tokenizer(small_spec()).encode(framed("<s>", "\xE2\x82<s>", "<s>")),
            (Tokens{kBos, 0xEF, 0xBF, 0xBD, kLessS, kMore, kBos}));
}

TEST(Tokenizer, AddsBosOnce) {
  TokenizerSpec spec = small_spec();
  EXPECT_EQ(Tokenizer(spec).with_bos({kA}), (Tokens{kA}));
  spec.bos_to_add = kBos;
  const Tokenizer tokenizer(spec);
  EXPECT_EQ(tokenizer.with_bos({kA}), (Tokens{kBos, kA}));
  EXPECT_EQ(tokenizer.with_bos({kBos, kA}), (Tokens{kBos, kA}));
}

TEST(Tokenizer, DescribesItsTokens) {
  const Tokenizer tokenizer(small_spec());
  EXPECT_EQ(tokenizer.piece(kSpaceAb), " ab");
  EXPECT_EQ(tokenizer.piece(0xFE), "\xFE");
  EXPECT_TRUE(tokenizer.is_control(kBos));
  EXPECT_FALSE(tokenizer.is_control(kThink));
  EXPECT_TRUE(tokenizer.ends_generation(kEnd));
  for (const Token token : {Token{-1}, Token{kPad}, tokenizer.size()}) {
    EXPECT_EQ(tokenizer.piece(token), "");
    EXPECT_FALSE(tokenizer.is_control(token) || tokenizer.ends_generation(token));
  }
}

TEST(Tokenizer, MergesOneVeryLongWord) {
  std::string word;
  for (int i = 0; i < 500'000; ++i) word += "ab";
  EXPECT_TRUE(Tokenizer(small_spec()).encode(word, Specials::as_text) == Tokens(500'000, kAb));
}

TEST(Tokenizer, MatchesAGroupRepeatedBeyondTheJitStack) {
  TokenizerSpec spec = small_spec();
  spec.split_patterns = {"(?:a?b)+(?!a)"};
  EXPECT_EQ(Tokenizer(spec).encode(std::string(100'000, 'b'), Specials::as_text).size(), 100'000);
}

TEST(Tokenizer, GivesUpOnAPatternThatBacktracksWithoutEnd) {
  TokenizerSpec spec = small_spec();
  spec.split_patterns = {"(a|aa)+$"};
  EXPECT_THROW(Tokenizer(spec).encode(std::string(100, 'a') + "b", Specials::as_text), Error);
}

// What each token yields, and then the flush, with bars between.
std::string streamed(TextStream stream, const Tokens& tokens) {
  std::string text;
  for (const Token token : tokens) text += stream.push(token) + "|";
  return text + stream.flush();
}

TEST(TextStream, GivesOnlyWholeCharacters) {
  const TextStream stream{Tokenizer(small_spec())};
  EXPECT_EQ(streamed(stream, {0xF0, 0x9F, 0xA6, 0x80, kA}), "|||🦀|a|");
  EXPECT_EQ(streamed(stream, {0xE2, 0x82, kA, 0x80, 0xC0}), "||\uFFFDa|\uFFFD|\uFFFD|");
  EXPECT_EQ(streamed(stream, {0xED, 0xA0}), "|\uFFFD\uFFFD|");  // a surrogate
  EXPECT_EQ(streamed(stream, {kA, 0xE2, 0x82}), "a|||\uFFFD");
}

TEST(TextStream, HidesControlTokensButNotTags) {
  EXPECT_EQ(streamed(TextStream(Tokenizer(small_spec())), {kBos, kThink, kPad, 99999}), "|<think>|||");
}

TEST(TextStream, DropsOnlyTheSpaceThatEncodingAdded) {
  TokenizerSpec spec = small_spec();
  EXPECT_EQ(streamed(TextStream(Tokenizer(spec)), {kSpaceAb}), " ab|");
  spec.leading_space = TokenizerSpec::LeadingSpace::all;
  const Tokenizer tokenizer(spec);
  EXPECT_EQ(streamed(TextStream(tokenizer), {kBos, kSpaceAb, kSpaceAb}), "|ab| ab|");
  EXPECT_EQ(streamed(TextStream(tokenizer, TextStream::Start::continuation), {kSpaceAb}), " ab|");
}

}  // namespace
}  // namespace tidepool
