#pragma once

#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>
#include <string_view>

#include "base/error.h"
#include "format/checkpoint.h"

namespace tidepool::testing {

template <typename T>
std::string bytes_of(T value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

// A test that writes model files into a folder of its own.
class ScratchTest : public ::testing::Test {
 protected:
  void SetUp() override { ASSERT_NE(mkdtemp(folder_.data()), nullptr); }
  void TearDown() override { std::filesystem::remove_all(folder_); }

  const std::string& folder() const { return folder_; }

  std::string write(const std::string& name, std::string_view contents) const {
    std::string path = folder_ + '/' + name;
    std::filesystem::remove(path);  // it may still be mapped
    std::ofstream(path, std::ios::binary) << contents;
    return path;
  }

  // Why the model is refused, which must be one line with a remedy. Empty if it opens and all its tensors can be read.
  static std::string refusal(const std::string& model) {
    try {
      const Checkpoint checkpoint = Checkpoint::open(model);
      for (const auto& entry : checkpoint.tensors()) dequantize(entry.second);
      return {};
    } catch (const Error& error) {
      std::string message = error.what();
      EXPECT_EQ(message.find_first_of("\r\n\x1b"), std::string::npos) << message;
      EXPECT_NE(message.find("; "), std::string::npos) << message;
      EXPECT_LT(message.size(), 600U) << message;
      return message;
    }
  }

  static void expect_refusal(const std::string& model, std::string_view words) {
    const std::string message = refusal(model);
    EXPECT_NE(message.find(words), std::string::npos) << "wanted '" << words << "' in '" << message << "'";
  }

  // Every truncation is refused, and no damaged header byte leads to anything worse than a refusal.
  void expect_to_survive_damage(const std::string& model, const std::string& name, const std::string& contents,
                                size_t header_bytes) const {
    for (size_t size = 0; size < contents.size(); ++size) {
      write(name, contents.substr(0, size));
      EXPECT_NE(refusal(model), "") << "cut to " << size;
    }
    for (size_t at = 0; at < header_bytes; ++at) {
      for (const int bits : {0x01, 0x08, 0x80, 0xff}) {
        std::string damaged = contents;
        damaged[at] = static_cast<char>(damaged[at] ^ bits);
        write(name, damaged);
        refusal(model);
      }
    }
  }

 private:
  std::string folder_ = ::testing::TempDir() + "tidepool-XXXXXX";
};

}  // namespace tidepool::testing
