#include "base/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "base/descriptor.h"
#include "base/error.h"
#include "base/printable.h"

namespace tidepool {

MappedFile::MappedFile(const std::filesystem::path& path) {
  const std::string name = printable_path(path);
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat status {};
  if (!file.is_open() || fstat(file.get(), &status) != 0)
    fail("cannot open {}: {}; check the path and its permissions", name, errno_text());
  if (!S_ISREG(status.st_mode)) fail("{} is not a regular file; save its contents to one", name);
  size_ = static_cast<size_t>(status.st_size);
  if (size_ == 0) return;
  void* address = mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, file.get(), 0);
  if (address == MAP_FAILED)
    fail("cannot map {}: {}; raise `ulimit -v`, or copy the file to a local disk", name, errno_text());
  data_.reset(static_cast<char*>(address), [size = size_](char* data) { munmap(data, size); });
}

}  // namespace tidepool
