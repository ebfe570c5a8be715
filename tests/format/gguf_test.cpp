#include <sys/stat.h>

#include <vector>

#include "base/arithmetic.h"
#include "format/gguf_names.h"
#include "format/scratch.h"

namespace tidepool::testing {
namespace {

using Names = std::vector<std::string>;

std::string text(const std::string& value) { return bytes_of<uint64_t>(value.size()) + value; }
std::string string_key(const std::string& key, const std::string& value) {
  return text(key) + bytes_of(8) + text(value);
}
std::string u32_key(const std::string& key, uint32_t value) { return text(key) + bytes_of(4) + bytes_of(value); }
std::string array_of(uint32_t type, uint64_t count) { return bytes_of(type) + bytes_of(count); }

std::string tensor(const std::string& name, const std::vector<uint64_t>& dimensions, uint32_t type = 0,
                   uint64_t offset = 0) {
  std::string entry = text(name) + bytes_of(static_cast<uint32_t>(dimensions.size()));
  for (const uint64_t dimension : dimensions) entry += bytes_of(dimension);
  return entry + bytes_of(type) + bytes_of(offset);
}

// The data section holds the floats 0, 1, 2 and so on.
std::string gguf(const Names& keys, const Names& tensors, int floats = 64, size_t alignment = 32) {
  std::string file = "GGUF" + bytes_of(3) + bytes_of<uint64_t>(tensors.size()) + bytes_of<uint64_t>(keys.size());
  for (const std::string& key : keys) file += key;
  for (const std::string& entry : tensors) file += entry;
  if (floats > 0) file.resize(round_up(file.size(), alignment));
  for (int i = 0; i < floats; ++i) file += bytes_of(static_cast<float>(i));
  return file;
}

class Gguf : public ScratchTest {
 protected:
  void expect_file_refusal(const std::string& contents, std::string_view words) {
    expect_refusal(write("m.gguf", contents), words);
  }

  std::string write_part(uint32_t index, const Names& tensors, uint32_t total = 2) {
    const Names keys = {u32_key("split.no", index), u32_key("split.count", 3), u32_key("split.tensors.count", total)};
    return write(fmt::format("m-0000{}-of-00003.gguf", index + 1), gguf(keys, tensors, tensors.empty() ? 0 : 8));
  }
};

TEST_F(Gguf, DropsDimensionsOfOneAndTowers) {
  const Names tensors = {tensor("a", {4, 1, 2}), tensor("b", {1, 3}, 0, 64), tensor("c", {2, 2, 3}, 0, 128),
                         tensor("v.blk.0", {4}, 10, 192)};
  const Checkpoint checkpoint =
      Checkpoint::open(write("m.gguf", gguf({u32_key("general.alignment", 64)}, tensors, 64, 64)));
  const auto shape = [&](const char* name) {
    return std::pair(checkpoint.tensors().at(name).rows, checkpoint.tensors().at(name).columns);
  };
  EXPECT_EQ(checkpoint.layout(), Checkpoint::Layout::gguf);
  EXPECT_EQ(checkpoint.tensors().size(), 3U);
  EXPECT_EQ(shape("a"), std::pair(2, 4));
  EXPECT_EQ(shape("b"), std::pair(1, 3));
  EXPECT_EQ(shape("c"), std::pair(6, 2));
  EXPECT_EQ(dequantize(checkpoint.tensors().at("b")), std::vector<float>({16, 17, 18}));
  EXPECT_EQ(checkpoint.sidecar_text("m.gguf"), "");
}

TEST_F(Gguf, ReadsVersions2And3Only) {
  const std::string file = gguf({}, {tensor("a", {4})});
  const auto with_version = [&](uint32_t version) { return "GGUF" + bytes_of(version) + file.substr(8); };
  EXPECT_EQ(refusal(write("m.gguf", with_version(2))), "");
  expect_file_refusal(with_version(1), "version 1");
  expect_file_refusal(with_version(4), "version 4");
  expect_file_refusal(with_version(3U << 24), "big-endian");
}

TEST_F(Gguf, SurvivesDamage) {
  const Names keys = {string_key("general.architecture", "llama"), u32_key("general.alignment", 32),
                      text("tokens") + bytes_of(9) + array_of(8, 2) + text("a") + text("bc")};
  const std::string file = gguf(keys, {tensor("q", {32, 2}, 8), tensor("f", {4, 2}, 0, 96)}, 32);
  ASSERT_EQ(refusal(write("m.gguf", file)), "");
  expect_to_survive_damage(folder() + "/m.gguf", "m.gguf", file, file.size() - 128);
}

TEST_F(Gguf, RefusesHugeCountsThatALargeFileCouldHold) {
  for (const std::string& value : {bytes_of(9) + array_of(0, 1U << 30), bytes_of(8) + bytes_of(uint64_t{1} << 30)}) {
    const std::string path = write("m.gguf", gguf({text("key") + value}, {}));
    std::filesystem::resize_file(path, uint64_t{2} << 30);  // sparse
    expect_refusal(path, "1073741824");
  }
}

TEST_F(Gguf, RefusesImpossibleHeaders) {
  std::string nested = text("key") + bytes_of(9);
  for (int i = 0; i < 100000; ++i) nested += array_of(9, 1);
  expect_file_refusal(gguf({nested}, {}), "nest too deeply");
  expect_file_refusal(gguf({u32_key("a\nb", 1), u32_key("a\nb", 1)}, {}), "'a\\x0ab' occurs twice");
  expect_file_refusal(gguf({u32_key("general.alignment", 0)}, {}), "power of two");
  expect_file_refusal(gguf({string_key("split.count", "2")}, {}), "split.count");
  expect_file_refusal(gguf({}, {tensor("a", {1U << 16, 1U << 16, 1U << 16, 1U << 16})}), "dimension of 65536");
  expect_file_refusal(gguf({}, {tensor("a", {4, 0})}), "dimension of 0");
  expect_file_refusal(gguf({}, {tensor("a", {1, 1, 1, 1, 1})}), "5 dimensions");
  expect_file_refusal(gguf({}, {tensor("a", {1, 32}, 8)}), "whole Q8_0 blocks");
  expect_file_refusal(gguf({}, {tensor("a", {8}, 0, ~uint64_t{31})}), "ends after the file");
  expect_file_refusal(gguf({}, {tensor("a", {8}, 0, 4)}), "not aligned");
  expect_file_refusal(gguf({}, {tensor("a", {16}), tensor("b", {8}, 0, 32)}), "overlaps");
  expect_file_refusal(gguf({}, {tensor("a", {8}), tensor("a", {8}, 0, 32)}), "occurs twice");
}

TEST_F(Gguf, NamesAnUnsupportedTypeAndTheSupportedOnes) {
  const std::string path = write("m.gguf", gguf({}, {tensor("a", {256}, 35)}));
  expect_refusal(path, "TQ2_0");
  for (const TypeInfo& info : tensor_types()) expect_refusal(path, info.name);
  expect_file_refusal(gguf({}, {tensor("a", {32}, 256)}), "number 256");
}

TEST_F(Gguf, SaysWhatAFileIsInstead) {
  expect_file_refusal(gguf({string_key("general.architecture", "clip")}, {}), "mmproj");
  expect_file_refusal(gguf({string_key("general.type", "adapter")}, {}), "adapter");
  expect_file_refusal("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "git lfs pull");
  expect_file_refusal("<!doctype html>", "web page");
  expect_file_refusal("some text", "not a GGUF file");
  expect_refusal(folder() + "/absent\n.gguf", "does not exist");
  expect_refusal("", "does not exist");
  expect_refusal(std::string(300, 'x'), "too long");
  ASSERT_EQ(mkfifo((folder() + "/pipe").c_str(), 0600), 0);
  expect_refusal(folder() + "/pipe", "not a regular file");
}

TEST_F(Gguf, JoinsSplitFiles) {
  const std::string first = write_part(0, {});
  const std::string second = write_part(1, {tensor("a", {8})});
  expect_refusal(first, "m-00003-of-00003.gguf is missing");
  const std::string third = write_part(2, {tensor("b", {8})});
  EXPECT_EQ(Checkpoint::open(first).tensors().size(), 2U);
  EXPECT_EQ(Checkpoint::open(folder()).path(), first);
  expect_refusal(second, "part 2 of 3");

  expect_refusal(write_part(0, {}, 5), "do not hold the tensors");
  std::filesystem::rename(third, second);
  expect_refusal(first, "not the part that its name says");
  std::filesystem::rename(first, folder() + "/renamed.gguf");
  expect_refusal(folder() + "/renamed.gguf", "00001-of-00003");
}

TEST_F(Gguf, AFolderStandsForItsOnlyModel) {
  expect_refusal(folder(), "neither config.json nor a GGUF file");
  const std::string path = write("a.gguf", gguf({}, {}));
  write("mmproj-a.gguf", "");
  EXPECT_EQ(Checkpoint::open(folder()).path(), path);
  write("b.gguf", "");
  expect_refusal(folder(), "a.gguf, b.gguf");
}

TEST(GgufNames, AQuantNamesWholeWords) {
  const Names models = gguf_models({"m-Q6_K.gguf", "m-Q6_K_L.gguf", "m.f16.gguf", "m-BF16.gguf", "mmproj-F16.gguf",
                                    "m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m-UD-Q5_K_XL.gguf", "README.md",
                                    "Q8_0/m-00001-of-00002.gguf", "Q8_0/m-00002-of-00002.gguf"});
  EXPECT_EQ(gguf_models_named(models, "q6_k"), Names{"m-Q6_K.gguf"});
  EXPECT_EQ(gguf_models_named(models, "F16"), Names{"m.f16.gguf"});
  EXPECT_EQ(gguf_models_named(models, "Q4_K_M"), Names{"m-Q4_K_M.gguf"});
  EXPECT_EQ(gguf_models_named(models, "UD-Q4_K_M"), Names{"m-UD-Q4_K_M.gguf"});
  EXPECT_EQ(gguf_models_named(models, "Q5_K_XL"), Names{"m-UD-Q5_K_XL.gguf"});
  EXPECT_EQ(gguf_models_named(models, "Q8_0"), Names{"Q8_0/m-00001-of-00002.gguf"});
  EXPECT_EQ(gguf_models_named(models, "m-Q6_K_L.gguf"), Names{"m-Q6_K_L.gguf"});
  EXPECT_EQ(gguf_models_named(models, "Q4"), Names{});
}

}  // namespace
}  // namespace tidepool::testing
