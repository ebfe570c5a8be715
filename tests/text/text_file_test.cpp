#include "text/text_file.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <cstdio>
#include <random>

#include "text/refusal.h"
#include "text/repeated.h"

namespace tidepool {
namespace {

using namespace std::string_literals;

std::string decode(std::string_view bytes) { return decode_text(bytes, "notes.txt"); }

template <typename Unit>
std::string bytes_of(const std::basic_string<Unit>& units, bool big_endian) {
  std::string bytes;
  for (const Unit unit : units) {
    for (size_t i = 0; i < sizeof unit; ++i) {
      bytes += static_cast<char>(unit >> 8 * (big_endian ? sizeof unit - 1 - i : i));
    }
  }
  return bytes;
}

TEST(TextFile, EveryEncodingReadsAlike) {
  const std::string text = "“Café” €5\nend\n";
  EXPECT_EQ(decode(text), text);
  EXPECT_EQ(decode("\uFEFF“Café” €5\r\nend\r"), text);
  EXPECT_EQ(decode("\223Caf\351\224 \2005\r\nend\r\n"), text);
  for (const bool big_endian : {false, true}) {
    EXPECT_EQ(decode(bytes_of(u"\uFEFF“Café” €5\r\nend\r\n"s, big_endian)), text);
    EXPECT_EQ(decode(bytes_of(u"“Café” €5\r\nend\r\n"s, big_endian)), text);
    EXPECT_EQ(decode(bytes_of(U"\uFEFF“Café” €5\r\nend\r\n"s, big_endian)), text);
  }
}

constexpr std::string_view kEnglish = "The tide comes in and the tide goes out, and there is nothing in the pool.\n";

TEST(TextFile, NeverTakesUtf8ForAnotherEncoding) {
  for (const int lines : {0, 1, 1000}) {
    for (const char* rare : {"é", "it’s", "£3", "🦀", "潮", "\x1B(B\x1B[m", "~{a~}"}) {
      const std::string text = repeated(kEnglish, lines) + rare;
      EXPECT_TRUE(decode(text) == text) << rare << " after " << lines;
      EXPECT_TRUE(decode("\uFEFF" + text) == text) << rare << " after " << lines;
    }
  }
}

TEST(TextFile, ReadsWindows1252WhereverItsFirstAccentStands) {
  for (const int lines : {1, 1000}) {
    const std::string english = repeated(kEnglish, lines);
    EXPECT_TRUE(decode(english + "\223Na\357ve\224, \2433 or \2005\n") == english + "“Naïve”, £3 or €5\n") << lines;
    EXPECT_TRUE(decode("Cr\350me\n" + english) == "Crème\n" + english) << lines;
  }
}

TEST(TextFile, ReadsTheCodePagesOfOtherScripts) {
  const std::string_view shift_jis =
      "\222\252\202\276\202\334\202\350\202\311\202\315\217\254\202\263\202\310\212I\202\252\217Z"
      "\202\361\202\305\202\242\202\334\202\267\201B\216\312\220^\202\315 C:\134\212C"
      "\134\207@ \202\311\202\240\202\350\202\334\202\267\201B\n";
  const std::string_view japanese = "潮だまりには小さな蟹が住んでいます。写真は C:\\海\\① にあります。\n";
  const std::string_view windows_1251 =
      "\302 \357\360\350\353\350\342\355\356\351 \353\363\346\345 \346\350\342\270\362 \354"
      "\340\353\345\355\374\352\350\351 \352\360\340\341, \350 \356\355 \355\345 \365"
      "\356\367\345\362 \342 \354\356\360\345.\n";
  const std::string_view russian = "В приливной луже живёт маленький краб, и он не хочет в море.\n";
  for (const int lines : {1, 1000}) {
    EXPECT_TRUE(decode(repeated(shift_jis, lines)) == repeated(japanese, lines)) << lines;
    EXPECT_TRUE(decode(repeated(windows_1251, lines)) == repeated(russian, lines)) << lines;
  }
  const std::string english = repeated(kEnglish, 1000);
  EXPECT_TRUE(decode(english + repeated(shift_jis, 10)) == english + repeated(japanese, 10));
}

TEST(TextFile, ReadsUtf16InAnyScriptByItsMark) {
  for (const bool big_endian : {false, true}) {
    EXPECT_EQ(decode(bytes_of(u"\uFEFF一只螃蟹🦀在一个潮池里\n"s, big_endian)),
              "一只螃蟹🦀在一个潮池里\n");
    EXPECT_EQ(decode(bytes_of(u"\uFEFFПривет мир"s, big_endian)), "Привет мир");
  }
}

TEST(TextFile, KeepsWhatIsOddButText) {
  EXPECT_EQ(decode(""), "");
  EXPECT_EQ(decode("\x1B[1mbold\x1B[0m\f\t"), "\x1B[1mbold\x1B[0m\f\t");
  EXPECT_EQ(decode("déjà vu, cut at \xE2\x82"), "déjà vu, cut at \uFFFD");
  const std::string chinese = repeated("一只螃蟹在一个潮池里\n", 5000);
  EXPECT_TRUE(decode(chinese + "\xE6\xBD") == chinese + "\uFFFD");
}

TEST(TextFile, NamesTheCauseOfARefusal) {
  std::string noise(4096, ' ');
  std::mt19937 random(1);
  for (char& byte : noise) byte = static_cast<char>(random() % 255 + 1);
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"%PDF-1.7\nall else is text", "is a PDF file"},
      {"PK\x03\x04", "is a zip archive"},
      {"\x89PNG\r\n", "is a PNG image"},
      {"\xFF\xD8\xFF\xE0", "is a JPEG image"},
      {"some text\n\0and more."s, "is a binary file"},
      {"\x01\0\x02\0\x03\0"s, "looks like UTF-32LE but is cut short, damaged or not text"},
      {std::string(64, '\0'), "is a binary file"},
      {noise, "is a binary file"},
      {noise + "\n\0"s, "is a binary file"},
      {"\xFF\xFEx\0y"s, "looks like UTF-16LE but is cut short"},
      {bytes_of(u"Приливная лужа полна крабов"s, false), "is a binary file or UTF-16 without a byte-order mark"},
      {"\351\n", "is not UTF-8, and its encoding cannot be told"},
  };
  for (const auto& entry : cases) EXPECT_TRUE(is_refused([&] { decode(entry.first); }, "notes.txt " + entry.second));
}

TEST(TextFile, ReadsAPathOrStandardInput) {
  std::string path = testing::TempDir() + "text_file_XXXXXX";
  const int file = mkstemp(path.data());
  const std::string line(100'000, 'x');
  ASSERT_EQ(write(file, (line + "\r\n").data(), line.size() + 2), line.size() + 2);
  close(file);
  EXPECT_TRUE(read_text_file(path) == line + "\n");
  ASSERT_NE(std::freopen(path.c_str(), "rb", stdin), nullptr);
  EXPECT_TRUE(read_text_file("-") == line + "\n");
  unlink(path.c_str());
  EXPECT_TRUE(is_refused([&] { read_text_file(path); }, "cannot read " + path));
  EXPECT_TRUE(is_refused([] { read_text_file(testing::TempDir()); }, "is a folder"));
}

}  // namespace
}  // namespace tidepool
