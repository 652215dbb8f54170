// What the ranks of one machine know of each other through host memory: who has left and why, and
// who still maps whose GPU memory. Any thread may ask.
#pragma once

#include <string>

#include "core/host_memory.h"

namespace fastdp::cuda {

class LocalRanks {
 public:
  // Collective. Throws UnavailableError on every rank unless all are on one machine.
  explicit LocalRanks(const Group& group);

  // This rank will signal no more. Only the first call counts. `reason` is "" if nothing failed.
  void leave(const std::string& reason) noexcept;
  bool has_left(int rank) const;
  // For a rank that has left: a message that says why.
  std::string explain_departure(int rank) const;

  // Counts our mappings of the others' GPU memory.
  void add_imports(int change);
  bool others_have_imports() const;

 private:
  struct RankState;

  RankState& state_of(int rank) const;
  bool has_exited(int rank) const;

  int rank_;
  SharedSegments segments_;
};

}  // namespace fastdp::cuda
