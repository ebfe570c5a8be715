#include "text/text_file.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <cstdio>
#include <random>

#include "text/refusal.h"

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

TEST(TextFile, FindsUnmarkedUtf16InOtherScripts) {
  for (const bool big_endian : {false, true}) {
    EXPECT_EQ(decode(bytes_of(u"一只螃蟹🦀在一个潮池里\n"s, big_endian)),
              "一只螃蟹🦀在一个潮池里\n");
    EXPECT_EQ(decode(bytes_of(u"Привет мир"s, big_endian)), "Привет мир");
  }
}

TEST(TextFile, KeepsWhatIsOddButText) {
  EXPECT_EQ(decode(""), "");
  EXPECT_EQ(decode("\x1B[1mbold\x1B[0m\f\t"), "\x1B[1mbold\x1B[0m\f\t");
  EXPECT_EQ(decode("déjà vu, cut at \xE2\x82"), "déjà vu, cut at \uFFFD");
}

TEST(TextFile, RefusesBinaryDataByName) {
  std::string noise(4096, ' ');
  std::mt19937 random(1);
  for (char& byte : noise) byte = static_cast<char>(random() % 255 + 1);
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"%PDF-1.7\nall else is text", "is a PDF file"},
      {"PK\x03\x04", "is a zip archive"},
      {"\x89PNG\r\n", "is a PNG image"},
      {"\xFF\xD8\xFF\xE0", "is a JPEG image"},
      {"some text\n\0and more."s, "is a binary file"},
      {"\x01\0\x02\0\x03\0"s, "is a binary file"},
      {std::string(64, '\0'), "is a binary file"},
      {noise, "is a binary file"},
      {noise + "\n\0"s, "is a binary file"},
      {"\xFF\xFEx\0y"s, "starts as UTF-16LE but is cut short"},
      {"\x81\x8D in neither", "is not UTF-8, UTF-16 or Windows-1252"},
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
