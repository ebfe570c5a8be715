#include "engine/routing_profile.h"

#include <unistd.h>
#include <xxhash.h>

#include <algorithm>
#include <fstream>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/log.h"
#include "base/printable.h"
#include "format/awq.h"
#include "format/json_file.h"

// The file is {"version": 1, "heat": [a list of numbers for each layer, empty where it has no experts]}.
namespace tidepool {
namespace {

constexpr int kProfileVersion = 1;
using LayerHeats = std::vector<std::vector<float>>;

// The routers decide, so they name the file.
std::string profile_name(const Model& model) {
  XXH64_hash_t hash = 0;
  for (const Layer& layer : model.layers) {
    if (!layer.mixture) continue;
    const TensorView& router = layer.mixture->router.source.parts.front();
    const TensorView& stored = router.awq != nullptr ? router.awq->codes : router;
    hash = XXH3_64bits_withSeed(stored.data, stored.bytes(), hash);
  }
  return fmt::format("{:016x}.json", hash);
}

bool suits(const LayerHeats& heats, const Model& model) {
  return std::ranges::equal(heats, model.layers, [](const std::vector<float>& heat, const Layer& layer) {
    return std::ssize(heat) == (layer.mixture ? layer.mixture->routing().experts : 0) &&
           std::ranges::all_of(heat, [](float value) { return value >= 0 && value < 1e30F; });
  });
}

}  // namespace

RoutingProfile::RoutingProfile(const Model& model, const std::filesystem::path& folder)
    : path_(folder / profile_name(model)) {}

void RoutingProfile::read_into(Model& model) const {
  std::error_code missing;
  if (!std::filesystem::exists(path_, missing)) return;
  LayerHeats heats;
  try {
    const nlohmann::json profile = read_json_file(path_);
    if (member(profile, "version") == kProfileVersion) member(profile, "heat").get_to(heats);
  } catch (const std::exception&) {
    heats.clear();
  }
  if (!suits(heats, model))
    return log_warning("the routing profile {} is damaged or of a newer version, and is learned anew",
                       printable_path(path_));
  for (size_t i = 0; i < heats.size(); ++i) {
    if (auto& mixture = model.layers[i].mixture) mixture->experts.heat = heats[i];
  }
}

void RoutingProfile::write(const Model& model) const {
  LayerHeats heats;
  for (const Layer& layer : model.layers) {
    heats.emplace_back();
    if (!layer.mixture) continue;
    if (!layer.mixture->experts.loaded) return;
    heats.back() = layer.mixture->experts.loaded->read_use().heat;
    heats.back().resize(layer.mixture->routing().experts);
  }
  const std::filesystem::path partial = fmt::format("{}.{}", path_.string(), getpid());
  std::error_code error;
  std::filesystem::create_directories(path_.parent_path(), error);
  const bool written =
      static_cast<bool>(std::ofstream(partial) << dump({{"version", kProfileVersion}, {"heat", heats}}) << std::flush);
  if (written) std::filesystem::rename(partial, path_, error);
  if (written && !error) return;
  std::filesystem::remove(partial, error);
  log_warning("the routing profile {} cannot be written", printable_path(path_));
}

}  // namespace tidepool
