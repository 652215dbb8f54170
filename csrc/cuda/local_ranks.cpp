#include "cuda/local_ranks.h"

#include <unistd.h>

#include <atomic>

namespace fastdp::cuda {

// Written by its own rank alone. The atomics are sequentially consistent.
struct LocalRanks::RankState {
  std::atomic<pid_t> process;
  std::atomic<int> imports;
  std::atomic<bool> leaving;
  std::atomic<bool> left;  // set after `reason`
  char reason[1024];
};

LocalRanks::LocalRanks(const Group& group)
    : rank_(group.rank), segments_(group, sizeof(RankState)) {
  state_of(rank_).process = getpid();
}

LocalRanks::RankState& LocalRanks::state_of(int rank) const {
  return *segments_.buffers()[rank].as<RankState>();
}

// The system cannot tell us about a rank that is a thread of this process, but then it is alive.
bool LocalRanks::has_exited(int rank) const {
  return state_of(rank).process != getpid() && !segments_.is_held_by(rank);
}

void LocalRanks::leave(const std::string& reason) noexcept {
  RankState& own = state_of(rank_);
  if (own.leaving.exchange(true)) return;
  reason.copy(own.reason, sizeof own.reason - 1);  // the rest is still zero
  own.left = true;
}

bool LocalRanks::has_left(int rank) const { return state_of(rank).left || has_exited(rank); }

std::string LocalRanks::explain_departure(int rank) const {
  const RankState& theirs = state_of(rank);
  return rank_is_gone(rank, rank_, theirs.left ? theirs.reason : "");
}

void LocalRanks::add_imports(int change) { state_of(rank_).imports += change; }

bool LocalRanks::others_have_imports() const {
  for (int rank = 0; rank < static_cast<int>(segments_.buffers().size()); ++rank) {
    if (rank != rank_ && state_of(rank).imports > 0 && !has_exited(rank)) return true;
  }
  return false;
}

}  // namespace fastdp::cuda
