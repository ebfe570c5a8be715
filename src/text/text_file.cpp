#include "text/text_file.h"

#include <unicode/ucnv.h>
#include <unicode/ucsdet.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <memory>

#include "base/descriptor.h"
#include "base/error.h"
#include "base/log.h"
#include "base/printable.h"
#include "text/unicode.h"

namespace tidepool {
namespace {

constexpr size_t kLargestFileMib = 256;
constexpr size_t kBlockBytes = 1 << 16;
constexpr std::string_view kByteOrderMark = "\uFEFF";
constexpr int kNoEvidence = 10;  // ICU's confidence in an encoding that the bytes merely do not rule out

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

[[noreturn]] void fail_binary(std::string_view name, std::string_view what) {
  fail("{} is {}, not text; give a plain text file", name, what);
}

void refuse_known_formats(std::string_view bytes, std::string_view name) {
  for (const Signature& format : kBinaryFormats) {
    if (bytes.starts_with(format.start)) fail_binary(name, format.name);
  }
}

// Leaves out what terminal logs and old text files hold: bell to carriage return, end of file, and escape.
bool is_binary_control(char byte) {
  return (byte >= 0 && byte < '\a') || (byte > '\r' && byte < ' ' && byte != 0x1A && byte != 0x1B);
}

bool has_nul(std::string_view bytes) { return bytes.find('\0') != std::string_view::npos; }

void refuse_binary(std::string_view text, std::string_view name) {
  if (has_nul(text)) fail_binary(name, "a binary file or UTF-16 without a byte-order mark (it has NUL bytes)");
  if (std::ranges::count_if(text, is_binary_control) > 1 + std::ssize(text) / 20)
    fail_binary(name, "a binary file (it is full of control bytes)");
}

// The part of a file that tells its encoding, since ASCII reads the same in most. It begins on a whole UTF-32 unit.
std::string_view sample_of(std::string_view bytes) {
  constexpr ptrdiff_t kBytesBefore = 4096;
  const ptrdiff_t ascii = std::ranges::find_if(bytes, [](uint8_t byte) { return byte >= 0x80; }) - bytes.begin();
  return bytes.substr(std::max<ptrdiff_t>(ascii - kBytesBefore, 0) / 4 * 4, kBlockBytes);
}

// ICU's name for the encoding.
std::string detect_encoding(std::string_view bytes, std::string_view name) {
  UErrorCode status = U_ZERO_ERROR;  // after a failure, ICU's calls do nothing
  const icu::LocalUCharsetDetectorPointer detector(ucsdet_open(&status));
  const std::string_view sample = sample_of(bytes);
  ucsdet_setText(detector.getAlias(), sample.data(), static_cast<int32_t>(sample.size()), &status);
  const UCharsetMatch* match = ucsdet_detect(detector.getAlias(), &status);
  if (match == nullptr || ucsdet_getConfidence(match, &status) <= kNoEvidence) {
    refuse_binary(bytes, name);
    fail("{} is not UTF-8, and its encoding cannot be told from its bytes; save it as UTF-8", name);
  }
  // They differ only in control characters that no text uses, and ICU looks for those in the first 8 KiB alone.
  const std::string encoding = ucsdet_getName(match, &status);
  return encoding == "ISO-8859-1" ? "windows-1252" : encoding;
}

std::string convert_to_utf8(std::string_view bytes, std::string_view name) {
  const std::string encoding = detect_encoding(bytes, name);
  UErrorCode status = U_ZERO_ERROR;
  const icu::LocalUConverterPointer converter(ucnv_open(encoding.c_str(), &status));
  // UTF-8 that was cut inside a character is still UTF-8. In any other encoding, a bad byte means a wrong guess.
  const bool is_broken_utf8 = encoding == "UTF-8";
  ucnv_setToUCallBack(converter.getAlias(), is_broken_utf8 ? UCNV_TO_U_CALLBACK_SUBSTITUTE : UCNV_TO_U_CALLBACK_STOP,
                      nullptr, nullptr, nullptr, &status);
  std::string text(3 * bytes.size(), '\0');
  const int32_t size =
      ucnv_toAlgorithmic(UCNV_UTF8, converter.getAlias(), text.data(), static_cast<int32_t>(text.size()), bytes.data(),
                         static_cast<int32_t>(bytes.size()), &status);
  if (U_FAILURE(status) != 0) {
    if (!encoding.starts_with("UTF-")) refuse_binary(bytes, name);
    fail("{} looks like {} but is cut short, damaged or not text; save it as UTF-8", name, encoding);
  }
  text.resize(size);
  refuse_binary(text, name);
  if (is_broken_utf8) {
    log_warning("{} has bytes that are not UTF-8; they are read as U+FFFD", name);
  } else if (!text.starts_with(kByteOrderMark)) {
    log_warning("{} is not UTF-8; it is read as {}. If that is wrong, save it as UTF-8", name, encoding);
  }
  return text;
}

std::string normalized(std::string_view text) {
  if (text.starts_with(kByteOrderMark)) text.remove_prefix(kByteOrderMark.size());
  return unify_line_ends(text);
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
  // UTF-8 needs no converting, and must not be guessed at: English with one accent often scores higher as Latin-1.
  if (has_nul(bytes) || !is_utf8(bytes)) return normalized(convert_to_utf8(bytes, name));
  refuse_binary(bytes, name);
  return normalized(bytes);
}

}  // namespace tidepool
