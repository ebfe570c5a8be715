#include "base/json_parser.h"

#include <gtest/gtest.h>

#include <nlohmann/json.hpp>

namespace tidepool {
namespace {

using nlohmann::ordered_json;

std::string complaint_about(std::string_view text, const JsonLimits& limits = {}) {
  try {
    parse_json<ordered_json>(text, limits);
    return "";
  } catch (const JsonError& error) {
    return error.what();
  }
}

TEST(JsonParser, BuildsWhatTheLibraryDoes) {
  for (const char* text : {"null", "-1", "[]", R"("\u00e9")", "[1, -2, 3.0, 18446744073709551615, true, [[], {}]]",
                           R"({"b": {"y": [1, {"z": null}], "x": 2}, "a": [{"c": 1}, 2], "b": {"last": "wins"}})"}) {
    EXPECT_EQ(parse_json<ordered_json>(text).dump(), ordered_json::parse(text).dump());
    EXPECT_EQ(parse_json<nlohmann::json>(text).dump(), nlohmann::json::parse(text).dump());
  }
}

TEST(JsonParser, TakesATextAtEachLimitAndRefusesOnePastIt) {
  const std::string_view text = R"({"a": [{"b": "[[{,:", "c": 2}], "d": [], "e": 3})";
  EXPECT_EQ(complaint_about(text, {.depth = 3, .keys = 3, .containers = 4, .scalars = 3}), "");
  EXPECT_EQ(complaint_about(text, {.depth = 2}), "is nested more than 2 deep");
  EXPECT_EQ(complaint_about(text, {.keys = 2}), "has an object of more than 2 keys");
  EXPECT_EQ(complaint_about(text, {.containers = 3}), "has more than 3 objects and lists");
  EXPECT_EQ(complaint_about(text, {.scalars = 2}), "has more than 2 values");
}

TEST(JsonParser, QuotesNoneOfABadText) {
  EXPECT_EQ(complaint_about(R"({"a" "private"})"), "is not valid JSON, at byte 14");
  EXPECT_EQ(complaint_about("{} 1"), "is not valid JSON, at byte 4");
  EXPECT_EQ(complaint_about("[1e999]"), "holds a number that is too large");
  EXPECT_FALSE(try_parse_json<ordered_json>("["));
}

}  // namespace
}  // namespace tidepool
