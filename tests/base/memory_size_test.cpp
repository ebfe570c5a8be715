#include "base/memory_size.h"

#include <gtest/gtest.h>

namespace tidepool {
namespace {

TEST(MemorySize, ParsesWhatPeopleType) {
  for (const char* text : {"24G", "24g", "24GB", "24 GiB", "24576M", "25769803776"}) {
    EXPECT_EQ(parse_memory_size(text), size_t{24} << 30) << text;
  }
  EXPECT_EQ(parse_memory_size("1.5K"), 1536U);
  EXPECT_EQ(parse_memory_size("0"), 0U);
}

TEST(MemorySize, RefusesTheRest) {
  for (const char* text : {"", "G", "-1G", "24X", "24Gx", "24bb", "1e3", "nan", "inf", "99999999999T"}) {
    EXPECT_EQ(parse_memory_size(text), std::nullopt) << text;
  }
}

TEST(MemorySize, FormatsWithABinaryUnit) {
  EXPECT_EQ(format_memory_size(0), "0 B");
  EXPECT_EQ(format_memory_size(size_t{136} << 20), "136 MiB");
  EXPECT_EQ(format_memory_size(size_t{8704} << 20), "8.5 GiB");
}

}  // namespace
}  // namespace tidepool
