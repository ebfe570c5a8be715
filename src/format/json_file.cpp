#include "format/json_file.h"

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json_parser.h"
#include "base/printable.h"

namespace tidepool {
namespace {

// The largest tokenizers take about 35 MiB.
constexpr size_t kMaxTextBytes = size_t{128} << 20;

}  // namespace

MappedFile map_model_file(const std::filesystem::path& path) {
  MappedFile file(path);
  if (file.bytes().starts_with("version https://git-lfs"))
    fail("{} is a Git LFS pointer, not the file itself; run `git lfs pull` in its repository", printable_path(path));
  if (file.bytes().starts_with("<!DOCTYPE") || file.bytes().starts_with("<!doctype"))
    fail("{} is a web page; download the file itself, or give the model's hub name", printable_path(path));
  return file;
}

std::string read_utf8_file(const std::filesystem::path& path) {
  const MappedFile file = map_model_file(path);
  std::string_view bytes = file.bytes();
  if (bytes.size() > kMaxTextBytes)
    fail("{} is too large for what it should hold; download it again", printable_path(path));
  if (bytes.starts_with("\xff\xfe") || bytes.starts_with("\xfe\xff"))
    fail("{} is UTF-16; save it as UTF-8", printable_path(path));
  if (bytes.starts_with("\xef\xbb\xbf")) bytes.remove_prefix(3);
  std::string text;
  text.reserve(bytes.size());
  for (size_t end = 0; (end = bytes.find("\r\n")) != std::string_view::npos; bytes.remove_prefix(end + 1))
    text += bytes.substr(0, end);
  text += bytes;
  return text;
}

nlohmann::json parse_json_object(std::string_view text, std::string_view source, std::string_view remedy) {
  try {
    auto value = parse_json<nlohmann::json>(text);
    if (!value.is_object()) fail("{} is not a JSON object; {}", source, remedy);
    return value;
  } catch (const JsonError& error) {
    fail("{} {}{}; {}", source, error.what(), error.detail.empty() ? "" : " (" + printable(error.detail) + ")", remedy);
  }
}

nlohmann::json read_json_file(const std::filesystem::path& path) {
  return parse_json_object(read_utf8_file(path), printable_path(path), "correct it or download it again");
}

}  // namespace tidepool
