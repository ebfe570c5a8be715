#include <fmt/chrono.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <unistd.h>

#include <algorithm>

#include "base/descriptor.h"
#include "base/error.h"
#include "base/memory_size.h"
#include "base/printable.h"
#include "cli/commands.h"
#include "kv/disk/entry_file.h"
#include "kv/disk/inventory.h"

// The JSON here holds only numbers and names that we made, so nothing in it needs escaping.
namespace tidepool::cli {
namespace {

namespace fs = std::filesystem;

struct Tally {
  int chunks = 0;
  int states = 0;
  size_t bytes = 0;

  void add(const disk::Entry& entry) {
    ++(entry.part == DiskKey::Part::chunk ? chunks : states);
    bytes += entry.bytes;
  }

  std::string text() const {
    return fmt::format("{} chunk{} and {} state{}, {}", chunks, chunks == 1 ? "" : "s", states, states == 1 ? "" : "s",
                       format_memory_size(bytes));
  }
  std::string json() const { return fmt::format(R"("chunks":{},"states":{},"bytes":{})", chunks, states, bytes); }
};

std::string newer_text(int count) { return fmt::format("left alone, being of a newer version: {}", count); }

int list(const disk::Folder& folder, bool json) {
  const std::vector<disk::Entry> entries = folder.entries();
  Tally all;
  for (const disk::Entry& entry : entries) all.add(entry);

  Lines prefixes;
  for (const disk::Entry& last : disk::Inventory(entries).prefix_ends()) {
    const disk::ShortName name = disk::shorten(last.name);
    const std::time_t used = std::chrono::system_clock::to_time_t(last.used);
    prefixes.push_back(json ? fmt::format(R"({{"name":"{:016x}","tokens":{},"used":{}}})", name, last.end, used)
                            : fmt::format("{:016x}  {:>8}  {:%F %T}", name, last.end, fmt::localtime(used)));
  }
  if (json) {
    print({fmt::format(R"({{{},"prefixes":[{}]}})", all.json(), fmt::join(prefixes, ","))});
  } else {
    if (!prefixes.empty()) print({fmt::format("{:16}  {:>8}  last used", "prefix", "tokens")});
    print(prefixes);
    print({all.text()});
  }
  return 0;
}

int verify(const disk::Folder& folder, bool json) {
  Tally intact;
  int newer = 0;
  Lines damaged;
  for (const disk::Entry& entry : folder.entries()) {
    const disk::Verdict verdict = disk::verify_entry(entry.path);
    if (verdict == disk::Verdict::intact) {
      intact.add(entry);
    } else if (verdict == disk::Verdict::newer) {
      ++newer;
    } else if (verdict != disk::Verdict::missing) {
      const std::string name = entry.path.lexically_relative(folder.path().parent_path());
      damaged.push_back(json ? '"' + name + '"' : "damaged: " + name);
    }
  }
  std::ranges::sort(damaged);
  if (json) {
    print({fmt::format(R"({{{},"newer":{},"damaged":[{}]}})", intact.json(), newer, fmt::join(damaged, ","))});
  } else {
    print(damaged);
    if (newer > 0) print({newer_text(newer)});
    print({"intact: " + intact.text()});
  }
  return damaged.empty() ? 0 : 1;
}

int clear(const disk::Folder& folder, bool json) {
  Tally removed;
  int newer = 0;
  for (const disk::Entry& entry : folder.entries()) {
    if (disk::is_of_newer_version(entry.path)) {
      ++newer;
    } else if (unlink(entry.path.c_str()) == 0) {
      removed.add(entry);
    } else if (errno != ENOENT) {
      const std::string cause = errno_text();
      fail("cannot remove {}: {}; check that you may write there", printable_path(entry.path), cause);
    }
  }
  folder.sweep();
  folder.remove_empty_folders();
  if (json) {
    print({fmt::format(R"({{{},"newer":{}}})", removed.json(), newer)});
  } else {
    if (newer > 0) print({newer_text(newer)});
    print({"removed " + removed.text()});
  }
  return 0;
}

// A folder without a cache is an empty cache, but one that is not there is more likely a mistake.
disk::Folder open_folder(const fs::path& given) {
  disk::Folder folder(given);
  const auto refuse = [](const fs::path& path) {
    const std::string cause = errno_text();
    fail("cannot read the folder {}: {}; give the one that --kv-cache-dir named", printable_path(path), cause);
  };
  if (access((given.empty() ? given : given / "").c_str(), R_OK | X_OK) != 0) refuse(given);
  if (access((folder.path() / "").c_str(), R_OK | X_OK) != 0 && errno != ENOENT) refuse(folder.path());
  return folder;
}

}  // namespace

int cache(const Arguments& arguments) {
  const std::string& name = arguments.cache_action;
  const auto action = name == "list" ? list : name == "verify" ? verify : name == "clear" ? clear : nullptr;
  if (action == nullptr) fail("tidepool cache cannot '{}'; it takes list, verify or clear", printable(name));
  return action(open_folder(arguments.settings.cache.folder.value_or("")), arguments.json);
}

}  // namespace tidepool::cli
