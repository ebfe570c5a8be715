#include "format/hub/settings.h"

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <initializer_list>

#include "base/ascii.h"
#include "base/error.h"
#include "base/printable.h"
#include "format/url.h"

namespace tidepool {
namespace {

namespace fs = std::filesystem;

// The first of these variables that is set and not empty.
std::string variable(std::initializer_list<const char*> names, const std::string& fallback = {}) {
  for (const char* name : names) {
    if (const char* value = std::getenv(name); value != nullptr && *value != '\0') return value;
  }
  return fallback;
}

fs::path path_variable(std::initializer_list<const char*> names, const fs::path& fallback) {
  const std::string path = variable(names, fallback);
  const std::string home = variable({"HOME"});
  return path.starts_with("~/") && !home.empty() ? home + path.substr(1) : path;
}

std::string read_token(const fs::path& home) {
  std::string token = variable({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"});
  if (token.empty()) std::ifstream(path_variable({"HF_TOKEN_PATH"}, home / "token")) >> token;
  std::erase_if(token, [](char c) { return c <= ' ' || c > '~'; });
  return token;
}

}  // namespace

fs::path user_cache_folder() { return path_variable({"XDG_CACHE_HOME"}, "~/.cache"); }

HubSettings HubSettings::from_environment() {
  const fs::path home = path_variable({"HF_HOME"}, user_cache_folder() / "huggingface");
  const std::string offline = ascii_lower(variable({"HF_HUB_OFFLINE"}));
  const auto yes = {"1", "on", "yes", "true"};
  HubSettings settings{
      .endpoint = variable({"HF_ENDPOINT"}, "https://huggingface.co"),
      .cache = path_variable({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, home / "hub"),
      .token = read_token(home),
      .ca_bundle = variable({"REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"}),
      .offline = std::find(yes.begin(), yes.end(), offline) != yes.end(),
  };
  if (settings.cache.native().starts_with("~/")) fail("HOME is not set; set it or HF_HOME, for the model cache");
  if (!HttpUrl::parse(settings.endpoint))
    fail("HF_ENDPOINT is '{}'; set it to a URL that begins with https://", printable(settings.endpoint));
  settings.endpoint.erase(settings.endpoint.find_last_not_of('/') + 1);
  return settings;
}

}  // namespace tidepool
