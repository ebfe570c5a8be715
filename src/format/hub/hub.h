#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "base/progress.h"

namespace tidepool {

// org/name[:QUANT]
struct HubName {
  std::string repository;
  std::string quant;  // may be empty

  // Nothing if the text has another form, or looks more like the path of a file.
  static std::optional<HubName> parse(std::string_view text);
};

// The model's GGUF file or folder in the Hugging Face cache. Goes to the network only for what is not there yet.
// Progress is reported in bytes, under each file's name.
std::filesystem::path fetch_from_hub(const HubName& name, const Progress& progress);

}  // namespace tidepool
