// Notices a failure while the host is elsewhere, perhaps waiting in torch for a stuck stream.
//
// It learns everything from mapped memory and never calls CUDA, which a stuck launch could block.
#pragma once

#include <atomic>
#include <exception>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "core/group.h"
#include "cuda/status.h"

namespace fastdp::cuda {

// How long work that is already queued may still run after a failure. It may hold a report that
// the other ranks need to explain the failure, or the end of a step that was sound.
inline constexpr Seconds kGrace{3};

// A connection to the other ranks. Both calls come from any thread, and must not enter Python.
class Link {
 public:
  virtual ~Link() = default;
  // What is wrong with it, or "".
  virtual std::string poll() = 0;
  // Frees our kernels from their waits and, if it can, the other ranks'. Called at most once.
  virtual void abort(const std::string& reason) noexcept = 0;
};

class Watchdog : public std::enable_shared_from_this<Watchdog> {
 public:
  // `status` is a Status in mapped memory.
  Watchdog(int gpu, Buffer status, int rank, Seconds timeout);

  // The first link starts the thread, so a single rank has none. It ends with this object.
  void watch(std::weak_ptr<Link> link);

  // The number by which a kernel names `explain` in its fault.
  uint64_t remember(const Explain& explain);
  // Drops those that nobody else holds. No kernel may be queued.
  void forget_unused();

  // Starts the clock on a collective, and returns the number of the marker that must follow it.
  uint64_t expect_marker() { return ++expected_; }

  // How long the stream has made no progress while it holds a collective. Zero if it holds none.
  Seconds stalled_for() const;
  // Another rank will join no more collectives. That is a failure only if the stream then stalls,
  // since ranks also leave when training is over. The first `reason` explains any later failure.
  void rank_has_left(const std::string& reason);

  bool has_failed() const;
  // Empty until the links have been aborted.
  std::string failure_message();
  // Throws the first failure, if any.
  void check();
  // Halts the device and aborts the links, for good. A kernel's fault overrides `error`.
  void fail(std::exception_ptr error, bool drained = false) noexcept;
  // Whether the failure came after all queued work had run.
  bool failed_after_all_work() const { return drained_ && fault() == Fault::kNone; }

 private:
  using Clock = std::chrono::steady_clock;

  void inspect();
  // For a failure that the script may never hear of, if this was its last step.
  void fail_and_print(std::exception_ptr error);
  bool is_waiting() const;
  Fault fault() const;
  std::exception_ptr failure();
  std::vector<std::shared_ptr<Link>> links();

  int gpu_;
  Buffer memory_;
  Status& status_;
  int rank_;
  Seconds timeout_;
  std::atomic<uint64_t> expected_{0};
  std::atomic<bool> failed_{false}, drained_{false}, aborted_{false}, raised_{false};
  std::atomic<bool> has_lost_a_rank_{false};

  std::mutex mutex_;  // guards the five below, and is never held across a wait
  std::exception_ptr failure_;
  std::map<uint64_t, Explain> explanations_;
  std::vector<std::weak_ptr<Link>> links_;
  std::exception_ptr departure_;
  bool started_ = false;

  // Only the thread writes these.
  uint64_t passed_ = 0;
  std::atomic<Clock::time_point> last_progress_{Clock::now()};
};

}  // namespace fastdp::cuda
