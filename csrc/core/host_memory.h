// Host memory: private, or shared between the ranks of one machine.
#pragma once

#include <memory>
#include <vector>

#include "core/device.h"
#include "core/group.h"

namespace fastdp {

// Zeroed.
Buffer map_private(int64_t bytes);

// A zeroed segment per rank, each mapped by all of them.
//
// Segments are anonymous files that the other ranks open through /proc. They have no name to leave
// behind or for another job to find, do not count against the size of /dev/shm, and last as long as
// anyone maps them. A forked child does not map them.
class SharedSegments {
 public:
  // Collective. Throws UnavailableError on every rank if any cannot map all of them.
  SharedSegments(const Group& group, int64_t bytes);

  const std::vector<Buffer>& buffers() const { return buffers_; }
  // False once that rank has exited or destroyed its SharedSegments. Needs a process per rank.
  bool is_held_by(int rank) const;

 private:
  class File {
   public:
    explicit File(int descriptor = -1) : descriptor_(descriptor) {}
    File(File&& other) noexcept;
    File& operator=(File&& other) noexcept;
    ~File();
    int get() const { return descriptor_; }

   private:
    int descriptor_;
  };

  void attach(int rank, const std::string& address, int64_t bytes);

  std::vector<File> files_;
  std::vector<Buffer> buffers_;
};

}  // namespace fastdp
