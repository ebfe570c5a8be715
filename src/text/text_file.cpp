#include "text/text_file.h"

#include <iconv.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <memory>
#include <optional>

#include "base/descriptor.h"
#include "base/error.h"
#include "base/log.h"
#include "base/printable.h"
#include "text/unicode.h"

namespace tidepool {
namespace {

using namespace std::string_view_literals;

constexpr size_t kLargestFileMib = 256;
constexpr size_t kBlockBytes = 1 << 16;

struct Signature {
  std::string_view start;
  const char* name;
};

constexpr std::array<Signature, 10> kBinaryFormats = {{
    {"%PDF-", "a PDF file"},
    {"PK\x03\x04", "a zip archive or an Office document"},
    {"\xD0\xCF\x11\xE0", "an Office document"},
    {"\x1F\x8B", "a gzip archive"},
    {"\x89PNG", "a PNG image"},
    {"\xFF\xD8\xFF", "a JPEG image"},
    {"GIF87a", "a GIF image"},
    {"GIF89a", "a GIF image"},
    {"\177ELF", "a program"},
    {"GGUF\x03", "a GGUF model"},
}};

// UTF-32LE comes before UTF-16LE, whose mark begins its own.
constexpr std::array<Signature, 4> kWideMarks = {{
    {"\xFF\xFE\0\0"sv, "UTF-32LE"},
    {"\0\0\xFE\xFF"sv, "UTF-32BE"},
    {"\xFF\xFE", "UTF-16LE"},
    {"\xFE\xFF", "UTF-16BE"},
}};

constexpr std::string_view kUtf8Mark = "\xEF\xBB\xBF";

[[noreturn]] void fail_binary(std::string_view name, std::string_view what) {
  fail("{} is {}, not text; give a plain text file", name, what);
}

void refuse_known_formats(std::string_view bytes, std::string_view name) {
  for (const Signature& format : kBinaryFormats) {
    if (bytes.starts_with(format.start)) fail_binary(name, format.name);
  }
}

// Nothing if the bytes are not valid in that encoding.
std::optional<std::string> convert(std::string_view bytes, const char* encoding) {
  iconv_t converter = iconv_open("UTF-8", encoding);
  if (reinterpret_cast<intptr_t>(converter) == -1) {
    fail("this system's iconv does not know {}; save the text as UTF-8", encoding);
  }
  const std::unique_ptr<void, int (*)(iconv_t)> closer(converter, iconv_close);
  std::string text(3 * bytes.size(), '\0');
  char* in = const_cast<char*>(bytes.data());  // iconv() only reads it
  char* out = text.data();
  size_t in_left = bytes.size();
  size_t out_left = text.size();
  if (iconv(converter, &in, &in_left, &out, &out_left) == static_cast<size_t>(-1)) return std::nullopt;
  text.resize(text.size() - out_left);
  return text;
}

// Leaves out what terminal logs and old text files hold: bell to carriage return, end of file, and escape.
bool is_binary_control(char byte) {
  return (byte >= 0 && byte < '\a') || (byte > '\r' && byte < ' ' && byte != 0x1A && byte != 0x1B);
}

size_t count_controls(std::string_view text) { return std::ranges::count_if(text, is_binary_control); }

void refuse_binary(std::string_view text, std::string_view name) {
  if (text.find('\0') != std::string_view::npos) fail_binary(name, "a binary file (it has NUL bytes)");
  if (count_controls(text) > 1 + text.size() / 20) fail_binary(name, "a binary file (it is full of control bytes)");
}

// UTF-16 without a mark shows by the zero half of its ASCII characters: mostly letters, or in other scripts at least
// spaces and line ends.
std::optional<std::string> convert_unmarked_utf16(std::string_view bytes) {
  std::array<size_t, 2> ascii_at{};  // by the place of the character within its 16-bit unit
  std::array<size_t, 2> blanks_at{};
  for (size_t i = 0; i < bytes.size() / 2 * 2; ++i) {
    if (bytes[i ^ 1] != 0 || bytes[i] == 0) continue;
    ++ascii_at[i % 2];
    if (bytes[i] == ' ' || bytes[i] == '\n' || bytes[i] == '\r') ++blanks_at[i % 2];
  }
  const size_t place = std::pair(blanks_at[0], ascii_at[0]) >= std::pair(blanks_at[1], ascii_at[1]) ? 0 : 1;
  if (4 * ascii_at[place] < bytes.size()) {
    const size_t zeros = std::ranges::count(bytes, '\0');
    const bool is_utf8_with_zeros = is_utf8(bytes) && count_controls(bytes) == zeros;
    if (blanks_at[place] == 0 || is_utf8_with_zeros) return std::nullopt;
  }
  std::optional<std::string> text = convert(bytes, place == 0 ? "UTF-16LE" : "UTF-16BE");
  return text && count_controls(*text) == 0 ? text : std::nullopt;
}

// Windows-1252 text next to never forms a UTF-8 sequence by chance.
bool is_mostly_utf8(std::string_view bytes) {
  int64_t balance = 0;
  while (!bytes.empty()) {
    const Utf8Character character = first_character(bytes);
    if (character.code >= 0x80) balance += character.state == Utf8Character::State::whole ? 1 : -1;
    bytes.remove_prefix(character.size);
  }
  return balance > 0;
}

std::string to_utf8(std::string_view bytes, std::string_view name) {
  for (const Signature& mark : kWideMarks) {
    if (!bytes.starts_with(mark.start)) continue;
    if (auto text = convert(bytes.substr(mark.start.size()), mark.name)) return std::move(*text);
    fail("{} starts as {} but is cut short or damaged; save it again as UTF-8", name, mark.name);
  }
  if (bytes.find('\0') != std::string_view::npos) {
    if (auto text = convert_unmarked_utf16(bytes)) return std::move(*text);
  }
  refuse_binary(bytes, name);

  const bool is_marked = bytes.starts_with(kUtf8Mark);
  if (is_marked) bytes.remove_prefix(kUtf8Mark.size());
  if (is_utf8(bytes)) return std::string(bytes);
  if (is_marked || is_mostly_utf8(bytes)) {
    log_warning("{} has bytes that are not UTF-8; they are read as U+FFFD", name);
    return repair_utf8(bytes);
  }
  std::optional<std::string> text = convert(bytes, "WINDOWS-1252");
  if (!text) fail("{} is not UTF-8, UTF-16 or Windows-1252 text; save it as UTF-8", name);
  log_warning("{} is not UTF-8; it is read as Windows-1252", name);
  return std::move(*text);
}

[[noreturn]] void fail_unreadable(std::string_view name) {
  if (errno == EISDIR) fail("{} is a folder; name a text file", name);
  fail("cannot read {}: {}; check the path and its permissions", name, errno_text());
}

// Block by block, since the file may be a pipe.
std::string read_text(std::FILE* file, std::string_view name) {
  std::string bytes;
  std::string block(kBlockBytes, '\0');
  while (std::feof(file) == 0) {
    const size_t size = std::fread(block.data(), 1, block.size(), file);
    if (std::ferror(file) != 0) fail_unreadable(name);
    if (bytes.size() + size > kLargestFileMib << 20) {
      fail("{} is larger than {} MiB, which no context holds; give a part of it", name, kLargestFileMib);
    }
    bytes.append(block, 0, size);
    refuse_known_formats(bytes, name);
  }
  return decode_text(bytes, name);
}

}  // namespace

std::string read_text_file(const std::string& path) {
  if (path == "-") return read_text(stdin, "standard input");
  const std::string name = printable_path(path);
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> file(std::fopen(path.c_str(), "rb"), std::fclose);
  if (!file) fail_unreadable(name);
  return read_text(file.get(), name);
}

std::string decode_text(std::string_view bytes, std::string_view name) {
  refuse_known_formats(bytes, name);
  const std::string text = to_utf8(bytes, name);
  refuse_binary(text, name);
  return unify_line_ends(text);
}

}  // namespace tidepool
