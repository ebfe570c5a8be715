// format_probe MODEL [VALUES.f32]
// Prints a checkpoint's path, metadata and tensor table as JSON, and writes the values of its tensors in that order.
// Progress reports and errors go to standard error, a line each.

#include <fstream>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "format/checkpoint.h"

int main(int argc, char** argv) try {
  using namespace tidepool;
  if (argc < 2) fail("usage: format_probe MODEL [VALUES.f32]");
  const Checkpoint checkpoint = Checkpoint::open(argv[1], [](std::string_view task, uint64_t done, uint64_t total) {
    fmt::print(stderr, "progress {} {} {}\n", done, total, task);
  });
  std::ofstream out;
  if (argc > 2) out.open(argv[2], std::ios::binary);
  nlohmann::json table = nlohmann::json::object();
  for (const auto& [name, tensor] : checkpoint.tensors()) {
    table[name] = {type_info(tensor.type).name, tensor.rows, tensor.columns};
    if (!out.is_open()) continue;
    const std::vector<float> values = dequantize(tensor);
    out.write(reinterpret_cast<const char*>(values.data()),
              static_cast<std::streamsize>(values.size() * sizeof(float)));
  }
  const nlohmann::json report = {
      {"path", checkpoint.path().string()}, {"metadata", checkpoint.metadata()}, {"tensors", table}};
  fmt::print("{}\n", report.dump());
} catch (const tidepool::Error& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
