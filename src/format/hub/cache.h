#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "base/progress.h"
#include "format/hub/remote.h"

namespace tidepool {

// One repository's folder in the Hugging Face cache:
//   blobs/HASH                contents
//   snapshots/COMMIT/FILE     links to them
//   refs/main                 the commit that was fetched last
//   listings/COMMIT           our own addition: all that the hub has at that commit, a name to a line
class RepositoryCache {
 public:
  RepositoryCache(const std::filesystem::path& root, const std::string& repository);

  std::filesystem::path snapshot(const std::string& commit) const { return folder_ / "snapshots" / commit; }

  // Empty if nothing has been fetched.
  std::string main_commit() const;

  // Newest first.
  std::vector<std::string> commits() const;

  // What the hub has. Empty if another program made the snapshot.
  std::vector<std::string> listed_files(const std::string& commit) const;
  std::vector<std::string> present_files(const std::string& commit) const;

  // Puts a file into the snapshot. If another process is downloading it, waits for that.
  void add(RemoteRepository& remote, const std::string& name, const Progress& progress) const;

  // Records the commit as main, with its listing.
  void set_main(const RemoteRepository& remote) const;

 private:
  std::filesystem::path folder_;
  std::filesystem::path locks_;
};

}  // namespace tidepool
