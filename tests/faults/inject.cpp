// Preloaded into a program, this makes a chosen allocation, thread start or disk call fail. tools/faults.py chooses,
// through the file that TIDEPOOL_FAULTS names.

#include <dlfcn.h>
#include <execinfo.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <cstdint>
#include <cstdlib>

namespace {

enum class Kind : uint8_t { allocation, thread, disk };

constexpr int kKinds = 3;
constexpr int kFrames = 48;
constexpr size_t kSites = 1 << 20;

// Shared with the driver, and kept from one process to the next.
struct Control {
  std::array<std::atomic<int64_t>, kKinds> countdown;  // the call that takes one to zero fails
  // A call's site is so many frames of its stack. If it is not zero, only calls from sites that never failed count.
  std::atomic<int64_t> site_frames;
  std::array<std::atomic<int64_t>, kKinds> injected;
  std::array<std::atomic<bool>, kSites> has_failed;  // by the site's hash
};

Control* control = nullptr;
[[gnu::tls_model("initial-exec")]] thread_local bool deciding = false;

// Only the offsets within pages are the same in every process.
size_t site_of_caller(int frames) {
  constexpr uintptr_t kPageBytes = 4096;
  std::array<void*, kFrames> stack{};
  backtrace(stack.data(), frames);
  uint64_t hash = 0;
  for (int i = 0; i < frames; ++i)
    hash = (hash + reinterpret_cast<uintptr_t>(stack[i]) % kPageBytes) * 0x9e3779b97f4a7c15;
  return (hash >> 32) % kSites;
}

[[gnu::noinline]] bool decide(Kind kind) {
  constexpr int kOwnFrames = 2;
  const auto index = static_cast<size_t>(kind);
  const auto frames = static_cast<int>(control->site_frames);
  const size_t site = frames > 0 ? site_of_caller(kOwnFrames + frames) : 0;
  if ((frames > 0 && control->has_failed[site]) || control->countdown[index]-- != 1) return false;
  control->has_failed[site] = true;
  ++control->injected[index];
  std::array<void*, kFrames> stack{};
  backtrace_symbols_fd(stack.data(), backtrace(stack.data(), kFrames), STDERR_FILENO);
  return true;
}

bool fails(Kind kind) {
  if (control == nullptr || control->countdown[static_cast<size_t>(kind)] <= 0 || deciding) return false;
  deciding = true;
  const bool failing = decide(kind);
  deciding = false;
  return failing;
}

// The log is spared, and so are pipes and sockets.
bool is_on_disk(intptr_t descriptor) {
  struct stat status {};
  return static_cast<int>(descriptor) > STDERR_FILENO && syscall(SYS_fstat, descriptor, &status) == 0 &&
         S_ISREG(status.st_mode);
}

[[gnu::constructor]] void open_control() {
  constexpr int kReadWrite = 3;
  constexpr int kShared = 1;
  const char* path = std::getenv("TIDEPOOL_FAULTS");
  if (path == nullptr) return;
  void* frame = nullptr;
  backtrace(&frame, 1);  // the first call loads the unwinder
  const auto file = syscall(SYS_openat, AT_FDCWD, path, O_RDWR);
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  control = reinterpret_cast<Control*>(syscall(SYS_mmap, nullptr, sizeof(Control), kReadWrite, kShared, file, 0));
  close(static_cast<int>(file));
}

}  // namespace

// All these functions take at most six integers or pointers, which are passed alike, so one signature serves.
using Word = intptr_t;
#define INJECT(name, condition, error, result)                                                                 \
  extern "C" [[gnu::visibility("default")]] Word inject_##name(Word, Word, Word, Word, Word, Word) asm(#name); \
  Word inject_##name(Word a, Word b, Word c, Word d, Word e, Word f) {                                         \
    static std::atomic<void*> real = nullptr;                                                                  \
    if (real == nullptr) real = dlsym(RTLD_NEXT, #name);                                                       \
    if (!(condition)) return reinterpret_cast<decltype(&inject_##name)>(real.load())(a, b, c, d, e, f);        \
    errno = error;                                                                                             \
    return result;                                                                                             \
  }
#define INJECT_DISK(name) INJECT(name, fails(Kind::disk), EIO, -1)
#define INJECT_FILE(name, error) INJECT(name, is_on_disk(a) && fails(Kind::disk), error, -1)

// Operator new calls the first two, and the CPU device and the host tier the third. calloc is spared, since the C
// library aborts if its own records of a thread cannot be made.
INJECT(malloc, fails(Kind::allocation), ENOMEM, 0)
INJECT(aligned_alloc, fails(Kind::allocation), ENOMEM, 0)
INJECT(mmap, fails(Kind::allocation), ENOMEM, -1)

INJECT(pthread_create, fails(Kind::thread), EAGAIN, EAGAIN)

INJECT_DISK(open)
INJECT_DISK(openat)
INJECT_DISK(mkostemp)
INJECT_DISK(mkdir)
INJECT_DISK(rename)
INJECT_DISK(unlink)
INJECT_DISK(stat)
INJECT_DISK(lstat)
INJECT_DISK(statvfs)
INJECT_DISK(utimensat)
INJECT_DISK(flock)
INJECT(fdopendir, fails(Kind::disk), EIO, 0)
INJECT(readdir, fails(Kind::disk), EIO, 0)
INJECT_FILE(fstat, EIO)
INJECT_FILE(read, EIO)
INJECT_FILE(pread, EIO)
INJECT_FILE(write, ENOSPC)
