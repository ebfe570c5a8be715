#include "format/url.h"

#include <gtest/gtest.h>

namespace tidepool {
namespace {

TEST(HttpUrl, HasOneOriginHoweverItIsSpelled) {
  EXPECT_EQ(HttpUrl::parse("https://hub.example:443/a?b").value().origin, "https://hub.example");
  EXPECT_EQ(HttpUrl::parse("http://[::1]:8080").value().origin, "http://[::1]:8080");
  EXPECT_EQ(HttpUrl::parse("https://hub.example@other.example/").value().origin, "https://other.example");
}

TEST(HttpUrl, TellsOfALoginAQueryOrAFragment) {
  EXPECT_FALSE(HttpUrl::parse("http://hub.example/v1").value().has_extras);
  for (const char* text : {"http://me:key@hub.example", "http://hub.example?key=1", "http://hub.example/#a"})
    EXPECT_TRUE(HttpUrl::parse(text).value().has_extras) << text;
}

TEST(HttpUrl, RefusesOtherAddresses) {
  for (const char* text : {"", "hub.example:80", "ftp://hub.example", "file:///tmp/a", "http://", "http://a b"})
    EXPECT_FALSE(HttpUrl::parse(text)) << text;
}

TEST(PercentEncoding, KeepsOnlyAPathsSlashes) {
  const std::string path = "/org/a b#1?é%.gguf";
  EXPECT_STRCASEEQ(percent_encode_path(path).c_str(), "/org/a%20b%231%3F%C3%A9%25.gguf");
  EXPECT_EQ(percent_decode(percent_encode_path(path)), path);
  EXPECT_EQ(percent_decode("100% %2"), "100% %2");
  EXPECT_EQ(percent_decode(""), "");
}

}  // namespace
}  // namespace tidepool
