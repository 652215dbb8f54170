// Finds kernels that do not wait for torch.
//
// A simulated torch operator has finished when it returns, so such a kernel would still get the
// right numbers. Instead each stream, each event and the host carry a vector clock, waits merge the
// clocks, and a kernel's arguments are looked up among the ranges that torch has written.
#pragma once

#include <atomic>
#include <map>
#include <mutex>

namespace simulation {

// For each stream, how many of torch's writes on it are known to be done.
using VectorClock = std::map<const void*, long>;

class TorchWrites {
 public:
  void record(const void* stream, VectorClock& clock, const char* start, size_t bytes);
  void forget(const char* start, size_t bytes);
  // Whether `clock`, or the host, has waited for the last write to each address among `words`.
  bool covers(const VectorClock& clock, const void* words, size_t bytes);

  // A stream waits for an event.
  void merge(VectorClock& into, const VectorClock& from);
  // An event is recorded.
  void copy(VectorClock& into, const VectorClock& from);
  void host_has_waited_for(const VectorClock& clock) { merge(host_, clock); }

 private:
  struct Write {
    const char* end;
    const void* stream;
    long number;
  };

  // Without torch the mutex is never taken: ThreadSanitizer would see it as an order among ranks.
  bool is_unused() const { return !used_.load(std::memory_order_relaxed); }
  void erase(const char* start, const char* end);

  std::atomic<bool> used_{false};
  std::mutex mutex_;  // also guards every VectorClock
  std::map<const char*, Write> writes_;
  VectorClock host_;
};

TorchWrites& torch_writes();

}  // namespace simulation
