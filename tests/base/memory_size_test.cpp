#include "base/memory_size.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <fstream>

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

TEST(MemorySize, TheTightestControlGroupBoundsWhatIsAvailable) {
  const auto system = std::filesystem::path(testing::TempDir()) / ("system-" + std::to_string(getpid()));
  const auto write = [&](const char* name, const char* text) {
    std::filesystem::create_directories((system / name).parent_path());
    std::ofstream(system / name) << text;
  };
  write("proc/meminfo", "MemTotal: 99 kB\nMemAvailable: 64 kB\n");
  write("proc/self/cgroup", "1:net_cls:/other\n0::/system.slice/tidepool.service\n");
  write("sys/fs/cgroup/system.slice/tidepool.service/memory.max", "max\n");
  EXPECT_EQ(available_host_memory(system), 65536U);
  write("sys/fs/cgroup/system.slice/memory.max", "9000\n");
  write("sys/fs/cgroup/system.slice/memory.stat", "anon 1000\nfile 5000\n");
  EXPECT_EQ(available_host_memory(system), 8000U);
  write("sys/fs/cgroup/system.slice/tidepool.service/memory.max", "3000\n");
  EXPECT_EQ(available_host_memory(system), 3000U);
  std::filesystem::remove_all(system);
}

}  // namespace
}  // namespace tidepool
