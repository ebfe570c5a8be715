#include "format/hub/remote.h"

#include <algorithm>
#include <charconv>
#include <chrono>
#include <nlohmann/json.hpp>
#include <thread>
#include <utility>

#include "base/printable.h"
#include "format/json_file.h"

namespace tidepool {
namespace {

constexpr size_t kMaxListingBytes = size_t{32} << 20;
constexpr int kMaxFailures = 4;  // in a row, with no new bytes between them
constexpr auto kFirstPause = std::chrono::milliseconds(200);

bool is_hex(std::string_view text, size_t length) {
  return text.size() == length && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

// Whether a path, joined to a folder, names something inside it.
bool stays_inside(const std::string& path) {
  const std::string delimited = '/' + path + '/';
  const auto has = [&](std::string_view part) { return delimited.find(part) != std::string::npos; };
  return !has("//") && !has("/./") && !has("/../") && printable_path(path) == path;
}

}  // namespace

RemoteRepository::RemoteRepository(const HubSettings& settings, std::string name)
    : http_(settings), endpoint_(printable(settings.endpoint)), name_(std::move(name)) {
  std::string body;
  const auto collect = [&](const HttpResponse&, std::string_view bytes) {
    body += bytes;
    if (body.size() > kMaxListingBytes) fail("{} sends an endless list of files; check HF_ENDPOINT", endpoint_);
  };
  const HttpResponse response = http_.get("/api/models/" + name_ + "/revision/main", 0, collect);
  // The hub answers 401 for what does not exist too, so as not to reveal private names.
  if (response.status == 404 || response.header("x-error-code") == "RepoNotFound")
    fail("'{}' is neither a local path nor a model on {}; check the spelling, or set HF_TOKEN if it is private", name_,
         endpoint_);
  require_success(response, name_);

  const nlohmann::json listing = parse_json_object(body, "the answer of " + endpoint_, "check HF_ENDPOINT");
  commit_ = string_member(listing, "sha");
  if (!is_hex(commit_, 40)) fail("{} names no commit for {}; check HF_ENDPOINT", endpoint_, name_);
  for (const nlohmann::json& sibling : member(listing, "siblings")) {
    if (std::string file = string_member(sibling, "rfilename"); stays_inside(file)) files_.push_back(std::move(file));
  }
}

RemoteFile RemoteRepository::describe(const std::string& file) {
  if (std::find(files_.begin(), files_.end(), file) == files_.end())
    fail("{} lacks {}; choose another repository", name_, printable(file));
  const HttpResponse response = http_.head(path_of(file));
  require_success(response, name_ + '/' + printable(file));
  const bool linked = response.headers.contains("x-linked-size");
  RemoteFile described{.name = file, .hash = response.header(linked ? "x-linked-etag" : "etag")};
  if (described.hash.starts_with("W/")) described.hash.erase(0, 2);
  std::erase(described.hash, '"');
  const std::string size = response.header(linked ? "x-linked-size" : "content-length");
  const bool has_size = std::from_chars(size.data(), size.data() + size.size(), described.size).ec == std::errc();
  if (!has_size || !(is_hex(described.hash, 40) || is_hex(described.hash, 64)))
    fail("{} gives no size and checksum for {}; check HF_ENDPOINT", endpoint_, printable(file));
  return described;
}

void RemoteRepository::download(const RemoteFile& file, const std::filesystem::path& destination,
                                const Progress& progress) {
  // What an earlier run left may be the part that is wrong, so a resumed download gets a second try.
  for (bool resumed = true; resumed;) {
    PartialFile partial(file, destination);
    const auto report = [&] {
      if (progress && partial.size() < file.size) progress(file.name, partial.size(), file.size);
    };
    while (partial.adopt_piece()) report();
    resumed = partial.size() > 0;
    receive_rest(file, partial, report);
    if (partial.finish()) return;
  }
  fail("{} of {} does not match its size and checksum, and was discarded; try again", printable(file.name), name_);
}

void RemoteRepository::receive_rest(const RemoteFile& file, PartialFile& partial, const std::function<void()>& report) {
  uint64_t furthest = partial.size();
  for (int failures = 0; partial.size() < file.size;) {
    bool first_piece = true;
    const auto store = [&](const HttpResponse& response, std::string_view bytes) {
      if (!bytes.empty() && std::exchange(first_piece, false) && response.status == 200) partial.restart();
      if (bytes.size() > file.size - partial.size())
        fail("{} sends more of {} than it announced; check HF_ENDPOINT", endpoint_, printable(file.name));
      partial.append(bytes);
      report();
    };
    try {
      return require_success(http_.get(path_of(file.name), partial.size(), store), name_ + '/' + printable(file.name));
    } catch (const RateLimited&) {
      throw;
    } catch (const NetworkError&) {
      failures = partial.size() > furthest ? 0 : failures + 1;
      furthest = std::max(furthest, partial.size());
      if (failures == kMaxFailures) throw;
      std::this_thread::sleep_for(kFirstPause * (1 << failures));
    }
  }
}

void RemoteRepository::require_success(const HttpResponse& response, const std::string& subject) const {
  if (response.status == 401 || response.status == 403)
    fail("access to {} is denied (HTTP {}); accept its terms at {}/{}, and set HF_TOKEN to a valid token", subject,
         response.status, endpoint_, name_);
  if (response.status >= 400)
    fail("{} answered HTTP {} for {}; check HF_ENDPOINT, or try again later", endpoint_, response.status, subject);
}

std::string RemoteRepository::path_of(const std::string& file) const {
  return fmt::format("/{}/resolve/{}/{}", name_, commit_, file);
}

}  // namespace tidepool
