#pragma once

#include <filesystem>
#include <string>

namespace tidepool {

// The environment variables and defaults of huggingface_hub, so that one login and one cache serve both.
struct HubSettings {
  std::string endpoint;  // without a final slash
  std::filesystem::path cache;
  std::string token;
  std::string ca_bundle;  // empty for the system's
  bool offline = false;

  static HubSettings from_environment();
};

// It begins with ~/ if no home is set.
std::filesystem::path user_cache_folder();

}  // namespace tidepool
