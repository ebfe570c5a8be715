#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "base/progress.h"
#include "format/hub/http.h"
#include "format/hub/partial_file.h"

namespace tidepool {

// The newest commit of a repository on the hub. Names and hashes that come from here are safe to use in paths.
class RemoteRepository {
 public:
  // `name` is org/name. Fetches the list of files.
  RemoteRepository(const HubSettings& settings, std::string name);

  const std::string& commit() const { return commit_; }
  const std::vector<std::string>& files() const { return files_; }

  RemoteFile describe(const std::string& file);

  // Resumes what an earlier run left, and retries while the connection keeps making headway.
  void download(const RemoteFile& file, const std::filesystem::path& destination, const Progress& progress);

 private:
  void require_success(const HttpResponse& response, const std::string& subject) const;
  void receive_rest(const RemoteFile& file, PartialFile& partial, const std::function<void()>& report);
  std::string path_of(const std::string& file) const;

  HttpClient http_;
  std::string endpoint_;
  std::string name_;
  std::string commit_;
  std::vector<std::string> files_;
};

}  // namespace tidepool
