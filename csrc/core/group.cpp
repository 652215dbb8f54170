#include "core/group.h"

#include <algorithm>
#include <thread>

#include "core/error.h"

namespace fastdp {
namespace {

constexpr Seconds kSpin{5e-6};
constexpr Seconds kYield{2e-3};
constexpr Seconds kLongestSleep{2e-3};
constexpr Seconds kCheckInterval{0.02};
constexpr Seconds kLogAfter{30};

}  // namespace

void Group::require_none(const std::string& problem) const {
  const std::vector<std::string> problems = all_gather(problem);
  for (int other = 0; other < size; ++other) {
    if (!problems[other].empty())
      throw UnavailableError(text("rank ", other, " ", problems[other]));
  }
}

std::string gave_up(int rank, Seconds timeout, const std::string& awaited) {
  return text("rank ", rank, " gave up after ", timeout.count(), " s of waiting for ", awaited,
              ". Every rank must make the same backward() and step() calls. If it is only slow, "
              "raise fuse(timeout=).");
}

std::string rank_is_gone(int rank, int waiting_rank, const std::string& reason) {
  if (!reason.empty()) return text("rank ", rank, " failed: ", reason);
  return text("rank ", rank, " has exited or closed its model, but rank ", waiting_rank,
              " is still training. See that rank's output, and check that every rank has the same "
              "number of batches.");
}

bool Backoff::pause(const std::function<std::string()>& awaited) {
  const Seconds waited = std::chrono::steady_clock::now() - start_;
  if (waited < kSpin) return false;
  if (waited < kYield) {
    std::this_thread::yield();
    return false;
  }
  // Oversleeping then costs a few percent of the wait at most.
  std::this_thread::sleep_for(std::min(waited / 64, kLongestSleep));
  if (waited < next_check_) return false;
  next_check_ = waited + kCheckInterval;
  group_.check_signals();
  group_.on_wait(waited.count());
  if (waited >= group_.timeout) {
    throw DeadlineError(gave_up(group_.rank, group_.timeout, awaited()));
  }
  if (waited >= kLogAfter && !logged_) {
    logged_ = true;
    group_.log(text("rank ", group_.rank, " has waited ", kLogAfter.count(), " s for ", awaited()));
  }
  return true;
}

}  // namespace fastdp
