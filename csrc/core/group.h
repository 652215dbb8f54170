// The ranks that train together, and how they wait for each other.
#pragma once

#include <chrono>
#include <functional>
#include <string>
#include <vector>

namespace fastdp {

using Seconds = std::chrono::duration<double>;

// The callbacks may enter Python: call them only on a thread that came from there.
struct Group {
  int rank = 0;
  int size = 1;
  Seconds timeout{1800};
  // Every rank's bytes, in rank order. Slow: for set-up only.
  std::function<std::vector<std::string>(const std::string&)> all_gather;
  std::function<void(const std::string&)> log = [](const std::string&) {};
  // Throws if the user has pressed Ctrl-C.
  std::function<void()> check_signals = [] {};
  // Called with the length of a wait so far. Throws if it can tell that the wait will never end.
  std::function<void(double)> on_wait = [](double) {};
  // Gives the GPU memory that the caller's allocator holds unused back to the driver.
  std::function<void()> release_cached_memory = [] {};

  // Collective. If any rank passes a problem, all throw an UnavailableError that quotes it.
  void require_none(const std::string& problem) const;
};

// The messages of waits that fail. `reason` is that rank's own error, or "" if it gave none.
std::string gave_up(int rank, Seconds timeout, const std::string& awaited);
std::string rank_is_gone(int rank, int waiting_rank, const std::string& reason);

// Paces one polling loop: it spins briefly, then yields the core, then sleeps.
class Backoff {
 public:
  explicit Backoff(const Group& group) : group_(group) {}

  // Call between polls. It logs after 30 s and throws at the timeout, naming `awaited()`.
  // Returns true every few milliseconds, when a costlier check is due.
  bool pause(const std::function<std::string()>& awaited);

 private:
  const Group& group_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  Seconds next_check_{0.005};
  bool logged_ = false;
};

}  // namespace fastdp
