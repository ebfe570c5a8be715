#include "format/hub/hub.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <nlohmann/json.hpp>

#include "base/ascii.h"
#include "base/log.h"
#include "base/printable.h"
#include "format/gguf_names.h"
#include "format/hub/cache.h"
#include "format/json_file.h"
#include "format/safetensors.h"

namespace tidepool {
namespace {

namespace fs = std::filesystem;
using Names = std::vector<std::string>;

// Makes sure that a file is in the snapshot, or throws.
using Obtain = std::function<void(const std::string& file)>;

constexpr std::string_view kDefaultQuant = "Q4_K_M";
constexpr std::array kOptionalSidecars = {"generation_config.json", "tokenizer_config.json", "chat_template.jinja",
                                          "chat_template.json"};

bool has(const Names& files, std::string_view name) {
  return std::find(files.begin(), files.end(), name) != files.end();
}

bool is_name_part(std::string_view part) {
  const auto allowed = [](unsigned char c) { return std::isalnum(c) != 0 || c == '-' || c == '_' || c == '.'; };
  return !part.empty() && part[0] != '.' && part[0] != '-' && std::all_of(part.begin(), part.end(), allowed);
}

std::string choose_gguf(const HubName& name, const Names& files) {
  const Names models = gguf_models(files, name.quant);
  if (models.empty() && has(files, "adapter_config.json"))
    fail("{} holds an adapter; merge it into its base model, or give that model", name.repository);
  if (models.empty() && name.quant.empty())
    fail("{} holds neither safetensors nor GGUF weights; choose a repository that does", name.repository);
  if (models.empty()) fail("{} holds no GGUF model; leave out :QUANT, or choose a GGUF repository", name.repository);
  if (name.quant.empty() && models.size() == 1) return models[0];
  const std::string_view quant = name.quant.empty() ? kDefaultQuant : name.quant;
  const Names matches = gguf_models_named(models, quant);
  if (matches.size() != 1)
    fail("{} has {} file for '{}'; after the colon, give the type or the name of one of {}", name.repository,
         matches.empty() ? "no" : "more than one", printable(quant), list_names(matches.empty() ? models : matches));
  return matches[0];
}

// A drafter that reads its target's layers also uses its tokens.
bool borrows_tokenizer(const nlohmann::json& config) {
  const std::string names = ascii_lower(member(config, "architectures").dump() + string_member(config, "model_type"));
  return std::ranges::any_of(std::array{"draft", "dflash", "dspark", "eagle"},
                             [&](const char* word) { return names.find(word) != std::string::npos; });
}

// Obtains just the files that the model needs, small ones first so that a refusal comes before the long wait.
fs::path assemble(const HubName& name, const Names& files, const fs::path& snapshot, const Obtain& obtain) {
  if (!name.quant.empty() || !(has(files, kSafetensorsName) || has(files, kShardIndexName))) {
    const std::string first = choose_gguf(name, files);
    for (const std::string& part : gguf_parts(first)) obtain(part);
    return snapshot / first;
  }
  obtain(std::string(kConfigName));
  if (!borrows_tokenizer(read_config(snapshot))) obtain("tokenizer.json");
  for (const char* sidecar : kOptionalSidecars) {
    if (has(files, sidecar)) obtain(sidecar);
  }
  const bool sharded = !has(files, kSafetensorsName);
  obtain(std::string(sharded ? kShardIndexName : kSafetensorsName));
  for (const std::string& shard : sharded ? shard_names(snapshot) : Names()) obtain(shard);
  return snapshot;
}

std::optional<fs::path> find_cached(const HubName& name, const RepositoryCache& cache, const std::string& commit,
                                    const Names& files) {
  const fs::path snapshot = cache.snapshot(commit);
  try {
    return assemble(name, files, snapshot, [&](const std::string& file) {
      if (!fs::exists(snapshot / file)) fail("{} is not cached", file);
    });
  } catch (const Error&) {
    return std::nullopt;  // if the fault is the repository's, the hub's own listing will show it again
  }
}

// Without a listing, only the hub could tell whether an absent file was left out or never existed.
bool needs_no_listing(const HubName& name, const fs::path& model) {
  if (names_drafter(model.filename().string()) && !names_drafter(name.quant)) return false;
  if (!fs::is_directory(model))
    return !name.quant.empty() || !gguf_models_named({model.filename()}, kDefaultQuant).empty();
  return fs::exists(model / "generation_config.json") && fs::exists(model / "tokenizer_config.json") &&
         (fs::exists(model / "chat_template.jinja") ||
          read_json_file(model / "tokenizer_config.json").contains("chat_template"));
}

std::optional<fs::path> find_in_main(const HubName& name, const RepositoryCache& cache) {
  const std::string commit = cache.main_commit();
  if (commit.empty()) return std::nullopt;
  if (const Names listed = cache.listed_files(commit); !listed.empty()) return find_cached(name, cache, commit, listed);
  const auto model = find_cached(name, cache, commit, cache.present_files(commit));
  return model && needs_no_listing(name, *model) ? model : std::nullopt;
}

fs::path download(const HubName& name, const HubSettings& settings, const RepositoryCache& cache,
                  const Progress& progress) {
  if (settings.offline)
    throw NetworkError(fmt::format("{} is not wholly in {}, and HF_HUB_OFFLINE is set; unset it to download the model",
                                   name.repository, printable_path(settings.cache)));
  RemoteRepository remote(settings, name.repository);
  fs::path model = assemble(name, remote.files(), cache.snapshot(remote.commit()),
                            [&](const std::string& file) { cache.add(remote, file, progress); });
  cache.set_main(remote);
  return model;
}

}  // namespace

std::optional<HubName> HubName::parse(std::string_view text) {
  const size_t colon = text.find(':');
  const std::string_view repository = text.substr(0, colon);
  const size_t slash = repository.find('/');
  if (slash == std::string_view::npos || !is_name_part(repository.substr(0, slash)) ||
      !is_name_part(repository.substr(slash + 1)))
    return std::nullopt;
  if (colon != std::string_view::npos) return HubName{std::string(repository), std::string(text.substr(colon + 1))};
  if (text.ends_with(".gguf") || text.ends_with(".safetensors") || text.ends_with(".json")) return std::nullopt;
  return HubName{std::string(repository)};
}

fs::path fetch_from_hub(const HubName& name, const Progress& progress) {
  const HubSettings settings = HubSettings::from_environment();
  const RepositoryCache cache(settings.cache, name.repository);
  if (const auto model = find_in_main(name, cache)) return *model;
  try {
    return download(name, settings, cache, progress);
  } catch (const NetworkError&) {
    for (const std::string& commit : cache.commits()) {
      const Names listed = cache.listed_files(commit);
      const auto model = find_cached(name, cache, commit, listed.empty() ? cache.present_files(commit) : listed);
      if (!model) continue;
      log_warning("the hub cannot be asked about {}; using {}", name.repository, printable_path(*model));
      return *model;
    }
    throw;
  }
}

}  // namespace tidepool
