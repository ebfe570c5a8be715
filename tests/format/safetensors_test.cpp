#include <nlohmann/json.hpp>

#include "format/scratch.h"

namespace tidepool::testing {
namespace {

std::string entry(std::string_view name, std::string_view shape = "[2]", std::string_view range = "[0,8]",
                  std::string_view dtype = "F32") {
  return fmt::format(R"("{}":{{"dtype":"{}","shape":{},"data_offsets":{}}})", name, dtype, shape, range);
}

// The data are the floats 1 and 2.
std::string safetensors(const std::string& entries) {
  return bytes_of<uint64_t>(entries.size() + 2) + '{' + entries + '}' + bytes_of(1.0F) + bytes_of(2.0F);
}

class Folder : public ScratchTest {
 protected:
  void SetUp() override {
    ScratchTest::SetUp();
    write("config.json", "{}");
    write("model.safetensors", safetensors(entry("a")));
  }

  void expect_refusal_of(const std::string& name, const std::string& contents, std::string_view words) {
    write(name, contents);
    expect_refusal(folder(), words);
  }

  void remove(const std::string& name) { std::filesystem::remove(folder() + '/' + name); }
};

TEST_F(Folder, ReadsTensorsButNotTowers) {
  const std::string path = write(
      "model.safetensors", safetensors(R"("__metadata__":{"format":"pt"},)" + entry("a", "[2,1,2]", "[0,8]", "BF16") +
                                       ',' + entry("model.visual.ids", "[0]", "[8,8]", "I64")));
  const Checkpoint checkpoint = Checkpoint::open(path);
  EXPECT_EQ(checkpoint.layout(), Checkpoint::Layout::huggingface);
  EXPECT_EQ(checkpoint.path(), folder());
  EXPECT_EQ(checkpoint.tensors().size(), 1U);
  EXPECT_EQ(checkpoint.tensors().at("a").rows, 2);
  EXPECT_EQ(dequantize(checkpoint.tensors().at("a")), std::vector<float>({0, 1, 0, 2}));
}

TEST_F(Folder, LaysTheTextConfigOverTheRoot) {
  write("config.json", R"({"a": 1, "b": 1, "c": 1, "text_config": {"b": 2, "c": null, "d": 2}})");
  const Checkpoint checkpoint = Checkpoint::open(folder());
  for (const auto& [key, value] : {std::pair("a", 1), {"b", 2}, {"c", 1}, {"d", 2}})
    EXPECT_EQ(checkpoint.metadata().at(key).get<int>(), value) << key;
}

TEST_F(Folder, ReadsSidecarsAsWindowsSavesThem) {
  write("a.json", "\xef\xbb\xbf{\r\n\"key\": \"\\\"" + std::string(100, '[') + "\"\r\n}\r\n");
  write("a.jinja", "\xef\xbb\xbf{{ a }}\r\nb\r\n");
  const Checkpoint checkpoint = Checkpoint::open(folder());
  EXPECT_TRUE(checkpoint.sidecar_json("a.json").contains("key"));
  EXPECT_EQ(checkpoint.sidecar_text("a.jinja"), "{{ a }}\nb\n");
  EXPECT_TRUE(checkpoint.sidecar_json("absent.json").is_null());
  EXPECT_EQ(checkpoint.sidecar_text("absent.jinja"), "");
  EXPECT_THROW(checkpoint.sidecar_json("a.jinja"), Error);
}

TEST_F(Folder, RefusesBadConfigs) {
  expect_refusal_of("config.json", "{\n\"a\": 1,\n}", "line 3");
  expect_refusal_of("config.json", R"({"a": 1e999})", "too large");
  expect_refusal_of("config.json", "", "not valid JSON");
  expect_refusal_of("config.json", "[]", "not a JSON object");
  expect_refusal_of("config.json", "\xff\xfe{", "UTF-16");
  expect_refusal_of("config.json", "{\"a\":" + std::string(100000, '[') + std::string(100000, ']') + '}', "nested");
  expect_refusal_of("config.json", R"({"quantization_config": {"quant_method": "compressed-tensors"}})",
                    "(compressed-tensors)");
  expect_refusal_of("config.json", R"({"quantization_config": {"quant_method": "awq", "version": "GEMV"}})",
                    "version gemv");
  expect_refusal_of("config.json", R"({"quantization_config": {"quant_method": "awq", "bits": 8}})", "8 bits");
  remove("config.json");
  expect_refusal(folder(), "config.json");
}

TEST_F(Folder, RefusesBadWeights) {
  const std::string name = "model.safetensors";
  expect_refusal_of(name, safetensors(entry("a", "[8]", "[0,8]", "F8_E4M3")), "'F8_E4M3'; use a checkpoint in F32");
  expect_refusal_of(name, safetensors(entry("a", "[32]", "[0,8]", "Q4_0")), "unsupported type");
  expect_refusal_of(name, safetensors(entry("a", "[-2]")), "no valid shape");
  expect_refusal_of(name, safetensors(entry("a", "[4294967296,4294967296]")), "dimension");
  expect_refusal_of(name, safetensors(entry("a", "[1]")), "disagree");
  expect_refusal_of(name, safetensors(entry("a", "[2]", "[0]")), "no byte range");
  expect_refusal_of(name, safetensors(entry("a", "[2]", "[18446744073709551612,4]")), "ends after");
  expect_refusal_of(name, safetensors(R"("a":3)"), "no valid shape");
  expect_refusal_of(name, "version https://git-lfs.github.com/spec/v1\n", "git lfs pull");
  remove(name);
  expect_refusal(folder(), "download the weights");
  expect_refusal_of("adapter_config.json", "{}", "adapter");
}

TEST_F(Folder, SurvivesDamage) {
  const std::string file = safetensors(entry("a", "[1]", "[0,4]") + ',' + entry("b", "[1,2]", "[4,8]", "F16"));
  write("model.safetensors", file);
  ASSERT_EQ(refusal(folder()), "");
  expect_to_survive_damage(folder(), "model.safetensors", file, file.size() - 8);
}

TEST_F(Folder, JoinsShards) {
  const std::string index = "model.safetensors.index.json";
  remove("model.safetensors");
  write(index, R"({"weight_map": {"a": "1.safetensors", "b": "2.safetensors", "visual.c": "3.safetensors"}})");
  expect_refusal_of("1.safetensors", safetensors(entry("a")), "2.safetensors is missing");
  expect_refusal_of("2.safetensors", safetensors(entry("a")), "occurs twice");
  write("2.safetensors", safetensors(entry("b")));
  EXPECT_EQ(Checkpoint::open(folder()).tensors().size(), 2U);
  expect_refusal_of(index, R"({"weight_map": {"a": "../1.safetensors"}})", "not the name of a shard");
  expect_refusal_of(index, "{}", "no weight_map");
}

}  // namespace
}  // namespace tidepool::testing
