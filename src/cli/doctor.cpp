#include "eval/doctor/doctor.h"

#include <nlohmann/json.hpp>

#include "base/json.h"
#include "base/memory_size.h"
#include "cli/commands.h"

namespace tidepool::cli {
namespace {

using doctor::Report;
using Json = nlohmann::ordered_json;

Lines describe_health(const Report& report) {
  Lines lines = {describe_version(), fmt::format("device   {}", report.device)};
  if (report.memory) lines.back() += fmt::format(", with {} free", format_memory_size(report.memory->free_bytes));
  for (const auto& [op, checks, worst, failures] : report.verdicts) {
    lines.push_back(fmt::format("{:<9}{}: {} of {} agree, within {:.2f} %", failures.empty() ? "ok" : "FAILED", op,
                                checks - std::ssize(failures), checks, 100 * worst));
    for (const std::string& failure : failures) lines.push_back(fmt::format("{:<9}  {}", "", failure));
  }
  if (!report.rates) return lines;
  const Rates& rates = *report.rates;
  lines.push_back(fmt::format("RAM      {:.1f} GB/s", rates.cpu / 1e9));
  if (report.memory) {
    lines.push_back(fmt::format("bus      {:.1f} GB/s, and {:.1f} together with the CPU's reads", rates.bus / 1e9,
                                rates.cpu_and_bus / 1e9));
    lines.push_back(fmt::format("memory   {:.0f} GB/s", rates.gpu / 1e9));
  }
  for (const auto& [rows, precision, bytes, operations] : report.products) {
    lines.push_back(fmt::format("product  {} row{}{}{}: {:.1f} GB/s of weights, {:.3g} TOP/s", rows,
                                rows > 1 ? "s" : "", precision ? " in " : "", precision ? name_of(*precision) : "",
                                bytes / 1e9, operations / 1e12));
  }
  return lines;
}

std::string health_json(const Report& report) {
  Json all = {{"version", describe_version()}, {"device", report.device}, {"passed", report.passed()}};
  for (const auto& [op, checks, worst, failures] : report.verdicts)
    all["kernels"].push_back({{"op", op}, {"checks", checks}, {"worst_difference", worst}, {"failures", failures}});
  if (report.rates) all["cpu_bytes_s"] = report.rates->cpu;
  if (report.rates && report.memory)
    all.update({{"gpu_bytes_s", report.rates->gpu}, {"bus_bytes_s", report.rates->bus}});
  for (const auto& [rows, precision, bytes, operations] : report.products) {
    all["products"].push_back({{"rows", rows},
                               {"precision", precision ? Json(name_of(*precision)) : Json()},
                               {"weight_bytes_s", bytes},
                               {"operations_s", operations}});
  }
  return dump(all);
}

}  // namespace

int examine(const Arguments& arguments) {
  const Report report =
      doctor::examine(find_resources(arguments.settings).rooms.front().device, progress_for(arguments));
  print(arguments.json ? Lines{health_json(report)} : describe_health(report));
  return report.passed() ? 0 : 1;
}

}  // namespace tidepool::cli
