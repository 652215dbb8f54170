#include "cuda/neighbours.h"

#include <unistd.h>

#include <atomic>

namespace fastdp::cuda {

// Written by its own rank alone. The atomics are sequentially consistent.
struct Neighbours::Notice {
  std::atomic<pid_t> process;
  std::atomic<int> imports;
  std::atomic<bool> leaving;
  std::atomic<bool> left;  // set after `reason`
  char reason[1024];
};

Neighbours::Neighbours(const Group& group) : rank_(group.rank), segments_(group, sizeof(Notice)) {
  notice(rank_).process = getpid();
}

Neighbours::Notice& Neighbours::notice(int rank) const {
  return *segments_.buffers()[rank].as<Notice>();
}

// The system cannot tell us about a rank that is a thread of this process, but then it is alive.
bool Neighbours::has_exited(int rank) const {
  return notice(rank).process != getpid() && !segments_.is_held_by(rank);
}

void Neighbours::leave(const std::string& reason) noexcept {
  Notice& own = notice(rank_);
  if (own.leaving.exchange(true)) return;
  reason.copy(own.reason, sizeof own.reason - 1);  // the rest is still zero
  own.left = true;
}

bool Neighbours::has_left(int rank) const { return notice(rank).left || has_exited(rank); }

std::string Neighbours::farewell(int rank) const {
  const Notice& theirs = notice(rank);
  return rank_is_gone(rank, rank_, theirs.left ? theirs.reason : "");
}

void Neighbours::add_imports(int change) { notice(rank_).imports += change; }

bool Neighbours::others_have_imports() const {
  for (int rank = 0; rank < static_cast<int>(segments_.buffers().size()); ++rank) {
    if (rank != rank_ && notice(rank).imports > 0 && !has_exited(rank)) return true;
  }
  return false;
}

}  // namespace fastdp::cuda
