#include "core/host_memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <random>
#include <system_error>
#include <utility>

namespace fastdp {
namespace {

[[noreturn]] void throw_errno(const std::string& what) {
  throw TrainingError(text(what, ": ", std::generic_category().message(errno)));
}

// The system refuses a mapping of no bytes.
int64_t mapped_size(int64_t bytes) { return std::max<int64_t>(bytes, 1); }

char* map(int64_t bytes, int flags, int descriptor) {
  void* data = mmap(nullptr, mapped_size(bytes), PROT_READ | PROT_WRITE, flags, descriptor, 0);
  if (data == MAP_FAILED) throw_errno(text("cannot map ", bytes, " bytes"));
  return static_cast<char*>(data);
}

// A forked child does not get this mapping, so it cannot write into the ranks' memory. Nor may it
// unmap the addresses, where it may have put something else.
Buffer map_shared(int64_t bytes, int descriptor) {
  const auto unmap = [bytes, process = getpid()](char* start) {
    if (getpid() == process) munmap(start, mapped_size(bytes));
  };
  const Buffer buffer{{map(bytes, MAP_SHARED, descriptor), unmap}, bytes};
  if (madvise(buffer.at(0), mapped_size(bytes), MADV_DONTFORK) != 0) {
    throw_errno("cannot keep shared memory from forked processes");
  }
  return buffer;
}

flock whole_file_lock() {
  flock lock{};
  lock.l_type = F_WRLCK;
  lock.l_whence = SEEK_SET;
  return lock;
}

}  // namespace

Buffer map_private(int64_t bytes) {
  const auto unmap = [bytes](char* start) { munmap(start, mapped_size(bytes)); };
  return {{map(bytes, MAP_PRIVATE | MAP_ANONYMOUS, -1), unmap}, bytes};
}

SharedSegments::File::File(File&& other) noexcept
    : descriptor_(std::exchange(other.descriptor_, -1)) {}

SharedSegments::File& SharedSegments::File::operator=(File&& other) noexcept {
  std::swap(descriptor_, other.descriptor_);
  return *this;
}

SharedSegments::File::~File() {
  if (descriptor_ >= 0) close(descriptor_);
}

SharedSegments::SharedSegments(const Group& group, int64_t bytes)
    : files_(group.size), buffers_(group.size) {
  std::random_device entropy;
  const std::string label = text("fastdp-", entropy(), "-", entropy(), "-", entropy());
  std::string problem, address;
  try {
    files_[group.rank] = File(memfd_create(label.c_str(), MFD_CLOEXEC));
    const int own = files_[group.rank].get();
    if (own < 0) throw_errno("cannot create shared memory");
    // Reserving the pages now turns a shortage into an error, not a SIGBUS in the middle of a step.
    while ((errno = posix_fallocate(own, 0, mapped_size(bytes))) == EINTR) group.check_signals();
    if (errno != 0) throw_errno(text("cannot reserve ", bytes, " bytes of shared memory"));
    // The system drops this lock when we exit, however we exit, and a forked child never holds it.
    flock lock = whole_file_lock();
    if (fcntl(own, F_SETLK, &lock) != 0) throw_errno("cannot lock shared memory");
    buffers_[group.rank] = map_shared(bytes, own);
    address = text("/proc/", getpid(), "/fd/", own, " ", label);
  } catch (const TrainingError& error) {
    problem = error.what();
  }

  const std::vector<std::string> addresses = group.all_gather(address);
  for (int rank = 0; rank < group.size && problem.empty(); ++rank) {
    try {
      if (rank != group.rank && !addresses[rank].empty()) attach(rank, addresses[rank], bytes);
    } catch (const TrainingError& error) {
      problem = error.what();
    }
  }
  group.require_none(problem);  // also keeps every file open until all ranks have opened it
}

void SharedSegments::attach(int rank, const std::string& address, int64_t bytes) {
  const size_t space = address.find(' ');
  const std::string path = address.substr(0, space), label = address.substr(space + 1);
  // On another machine or in another container the path means something else. Look before opening.
  std::string target(256, '\0');
  if (readlink(path.c_str(), target.data(), target.size()) < 0 ||
      target.find(label) == std::string::npos) {
    throw TrainingError(text("cannot see the memory of rank ", rank,
                             ", which is on another machine, container or user"));
  }
  files_[rank] = File(open(path.c_str(), O_RDWR | O_CLOEXEC));
  if (files_[rank].get() < 0) throw_errno(text("cannot open the memory of rank ", rank));
  buffers_[rank] = map_shared(bytes, files_[rank].get());
}

bool SharedSegments::is_held_by(int rank) const {
  flock lock = whole_file_lock();
  return fcntl(files_[rank].get(), F_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
}

}  // namespace fastdp
