#pragma once

#include <filesystem>

#include "model/model.h"

namespace tidepool {

// Keeps the heat of a model's experts from one process to the next, so that the hottest start on the GPU. It changes
// speed alone, so trouble with the file draws only a warning.
class RoutingProfile {
 public:
  RoutingProfile(const Model& model, const std::filesystem::path& folder);

  // Sets each layer's heat, if there is a file.
  void read_into(Model& model) const;
  // Takes the heat from the loaded experts.
  void write(const Model& model) const;

  const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

}  // namespace tidepool
