#include "kv/disk/entry_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <xxhash.h>

#include <algorithm>
#include <array>
#include <bit>
#include <memory>
#include <type_traits>
#include <vector>

#include "base/descriptor.h"

namespace tidepool::disk {
namespace {

constexpr std::array<char, 8> kMagic = {'T', 'I', 'D', 'E', 'P', 'O', 'O', 'L'};
// Each piece is hashed while it is still in the processor's cache.
constexpr size_t kPieceBytes = size_t{256} << 10;

// Every version begins with the first two fields.
struct Header {
  std::array<char, 8> magic{};
  uint32_t version = 0;
  uint32_t part = 0;
  Digest parent{};
  Digest name{};
  uint64_t end = 0;
  uint64_t payload_bytes = 0;
  uint64_t checksum = 0;

  DiskKey key() const { return {parent, name, static_cast<int>(end), static_cast<DiskKey::Part>(part)}; }
};
static_assert(sizeof(Header) == kHeaderBytes && std::has_unique_object_representations_v<Header>);
static_assert(std::endian::native == std::endian::little);

// Of the fields before it, and then the payload.
class Checksum {
 public:
  explicit Checksum(const Header& header) {
    if (!state_) throw std::bad_alloc();
    XXH3_64bits_reset(state_.get());
    add(std::as_bytes(std::span(&header, 1)).first(offsetof(Header, checksum)));
  }

  void add(std::span<const std::byte> bytes) { XXH3_64bits_update(state_.get(), bytes.data(), bytes.size()); }
  uint64_t value() const { return XXH3_64bits_digest(state_.get()); }

 private:
  std::unique_ptr<XXH3_state_t, XXH_errorcode (*)(XXH3_state_t*)> state_{XXH3_createState(), XXH3_freeState};
};

bool write_all(int descriptor, std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t count = write(descriptor, bytes.data(), bytes.size());
    if (count < 0 && errno != EINTR) return false;
    if (count > 0) bytes = bytes.subspan(count);
  }
  return true;
}

// Reads a file from front to back. After the first fault it reads no more, and the verdict says what that was.
class Reader {
 public:
  // Without O_NONBLOCK, a pipe of this name would hang the open.
  explicit Reader(const std::filesystem::path& path)
      : file_(open(path.c_str(), O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC)),
        verdict_(read_header()),
        checksum_(header_) {}

  bool good() const { return verdict_ == Verdict::intact; }
  const Header& header() const { return header_; }

  void read_ahead() const { posix_fadvise(file_.get(), 0, 0, POSIX_FADV_SEQUENTIAL); }

  void read_payload(std::span<std::byte> into) {
    for (size_t at = 0; at < into.size() && good(); at += kPieceBytes) {
      const std::span piece = into.subspan(at, std::min(kPieceBytes, into.size() - at));
      verdict_ = fill(piece);
      checksum_.add(piece);
    }
  }

  Verdict verdict_so_far() const { return verdict_; }
  Verdict final_verdict() const {
    return good() && checksum_.value() != header_.checksum ? Verdict::damaged : verdict_;
  }

 private:
  Verdict fill(std::span<std::byte> bytes) const {
    while (!bytes.empty()) {
      const ssize_t count = read(file_.get(), bytes.data(), bytes.size());
      if (count == 0) return Verdict::damaged;
      if (count < 0 && errno != EINTR) return Verdict::unreadable;
      if (count > 0) bytes = bytes.subspan(count);
    }
    return Verdict::intact;
  }

  Verdict read_header() {
    if (!file_.is_open()) return errno == ENOENT ? Verdict::missing : Verdict::unreadable;
    const Verdict whole = fill(std::as_writable_bytes(std::span(&header_, 1)));
    if (header_.magic == kMagic && header_.version > kFormatVersion) return Verdict::newer;
    if (whole != Verdict::intact) return whole;
    struct stat status {};
    if (fstat(file_.get(), &status) != 0) return Verdict::unreadable;
    const bool sound = header_.magic == kMagic && header_.version > 0 &&
                       header_.payload_bytes == static_cast<uint64_t>(status.st_size) - kHeaderBytes;
    return sound ? Verdict::intact : Verdict::damaged;
  }

  Descriptor file_;
  Header header_;
  Verdict verdict_;
  Checksum checksum_;
};

}  // namespace

size_t total_bytes(Parts parts) {
  size_t bytes = 0;
  for (const std::span part : parts) bytes += part.size();
  return bytes;
}

bool write_entry(int descriptor, const DiskKey& key, Parts payload) {
  Header header{.magic = kMagic,
                .version = kFormatVersion,
                .part = static_cast<uint32_t>(key.part),
                .parent = key.parent,
                .name = key.name,
                .end = static_cast<uint64_t>(key.end),
                .payload_bytes = total_bytes(payload)};
  Checksum checksum(header);
  for (const std::span part : payload) checksum.add(part);
  header.checksum = checksum.value();
  return write_all(descriptor, std::as_bytes(std::span(&header, 1))) &&
         std::ranges::all_of(payload, [&](std::span<std::byte> part) { return write_all(descriptor, part); });
}

Verdict read_entry(const std::filesystem::path& path, const DiskKey& key, const Place& place) {
  Reader reader(path);
  if (!reader.good()) return reader.verdict_so_far();
  if (reader.header().key() != key) return Verdict::damaged;
  const Parts into = place(reader.header().payload_bytes);
  if (total_bytes(into) != reader.header().payload_bytes) return Verdict::other_length;

  reader.read_ahead();
  for (const std::span part : into) reader.read_payload(part);
  return reader.final_verdict();
}

Verdict verify_entry(const std::filesystem::path& path) {
  Reader reader(path);
  if (!reader.good()) return reader.verdict_so_far();
  if (file_name(reader.header().key()) != path.filename()) return Verdict::damaged;

  reader.read_ahead();
  std::vector<std::byte> piece(kPieceBytes);
  const size_t length = reader.header().payload_bytes;
  for (size_t at = 0; at < length; at += kPieceBytes)
    reader.read_payload(std::span(piece).first(std::min(kPieceBytes, length - at)));
  return reader.final_verdict();
}

bool is_of_newer_version(const std::filesystem::path& path) { return Reader(path).verdict_so_far() == Verdict::newer; }

}  // namespace tidepool::disk
