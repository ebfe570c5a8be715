#include "base/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <atomic>
#include <csignal>
#include <mutex>
#include <set>

#include "base/descriptor.h"
#include "base/error.h"
#include "base/printable.h"

namespace tidepool {

class MappedFile::Mapping {
 public:
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  explicit Mapping(const std::filesystem::path& path)
      : name_(printable_path(path)), file_(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
    if (!file_.is_open() || fstat(file_.get(), &opened_) != 0)
      fail("cannot open {}: {}; check the path and its permissions", name_, errno_text());
    if (!S_ISREG(opened_.st_mode)) fail("{} is not a regular file; save its contents to one", name_);
    if (size() == 0) return;
    void* address = mmap(nullptr, size(), PROT_READ, MAP_PRIVATE, file_.get(), 0);
    if (address == MAP_FAILED)
      fail("cannot map {}: {}; raise `ulimit -v`, or copy the file to a local disk", name_, errno_text());
    data_ = static_cast<char*>(address);
    const std::lock_guard lock(registry().mutex);
    registry().mappings.insert(this);
  }

  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;

  ~Mapping() {
    if (data_ == nullptr) return;
    const std::lock_guard lock(registry().mutex);
    registry().mappings.erase(this);
    munmap(data_, size());
  }

  std::string_view bytes() const { return {data_, size()}; }

  void check_unchanged() const {
    struct stat now {};
    const auto look = [&] { return fstat(file_.get(), &now) == 0; };
    bool readable = look();
    if (!readable) readable = look();  // a passing fault is no reason to end a server
    if (readable && (now.st_size != opened_.st_size || now.st_mtim.tv_sec != opened_.st_mtim.tv_sec ||
                     now.st_mtim.tv_nsec != opened_.st_mtim.tv_nsec))
      fail("{} was changed while in use; start again, and next time put a new file in its place with mv", name_);
    if (!readable || blanked_) fail("{} could not be read while in use; check its disk and start again", name_);
  }

 private:
  // The handler may take the lock, since a thread that holds it reads no mapping.
  struct Registry {
    Registry() {
      struct sigaction action {};
      action.sa_sigaction = on_bus_error;
      action.sa_flags = SA_SIGINFO;
      sigaction(SIGBUS, &action, &earlier_action);
    }

    std::mutex mutex;
    std::set<Mapping*> mappings;
    struct sigaction earlier_action {};
  };

  // Never destroyed, as a static object may hold a mapping.
  static Registry& registry() {
    static auto* instance = new Registry;
    return *instance;
  }

  static void on_bus_error(int number, siginfo_t* info, void* /*context*/) {
    if (info->si_code == BUS_ADRERR) {
      const std::lock_guard lock(registry().mutex);
      for (Mapping* mapping : registry().mappings) {
        if (mapping->blank_if_holding(static_cast<const char*>(info->si_addr))) return;
      }
    }
    sigaction(number, &registry().earlier_action, nullptr);
    raise(number);
  }

  bool blank_if_holding(const char* address) {
    if (address < data_ || address >= data_ + size()) return false;
    blanked_ = true;
    return mmap(data_, size(), PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != MAP_FAILED;
  }

  size_t size() const { return static_cast<size_t>(opened_.st_size); }

  std::string name_;
  Descriptor file_;
  struct stat opened_ {};
  char* data_ = nullptr;
  std::atomic<bool> blanked_ = false;
};

MappedFile::MappedFile(const std::filesystem::path& path) : mapping_(std::make_shared<Mapping>(path)) {}

std::string_view MappedFile::bytes() const { return mapping_->bytes(); }
void MappedFile::check_unchanged() const { mapping_->check_unchanged(); }

}  // namespace tidepool
