// Memory and kernels, on a CPU or a GPU.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "core/error.h"
#include "core/stopwatch.h"
#include "core/tasks.h"

namespace fastdp {

// Tensors that Python makes over a buffer share its ownership, so they may outlive the engine.
struct Buffer {
  std::shared_ptr<char> data;
  int64_t bytes = 0;
  int gpu = -1;  // the CUDA device, or -1 for host memory

  char* at(int64_t offset) const { return data.get() + offset; }
  Buffer slice(int64_t offset, int64_t length) const { return {{data, at(offset)}, length, gpu}; }
  template <class T>
  T* as() const {
    return reinterpret_cast<T*>(data.get());
  }
};

// One of the caller's CUDA streams. CPUs ignore it.
using Stream = uintptr_t;

// A point in a GPU's work. A CPU's events are null.
struct Event {
  virtual ~Event() = default;
};

// Every rank's report, in rank order, in device memory.
struct Board {
  const uint64_t* words;
  int ranks;
  int64_t words_per_rank;
};

// The lowest word in which some rank differs from rank 0, and the lowest such rank.
struct Difference {
  int64_t word;
  int rank;
  uint64_t first_value;  // rank 0's
  uint64_t value;
};

// Turns a difference into an error message. It may be called long after, and on another thread.
using Explain = std::shared_ptr<const std::function<std::string(const Difference&)>>;

// Work runs in the order of the calls. On a CPU it is done when the call returns. On a GPU it is
// queued on the device's own stream, host arguments are consumed before the call returns, and
// only allocate, download, finish and intact may block.
class Device {
 public:
  virtual ~Device() = default;

  virtual bool asynchronous() const = 0;
  // Zeroed, and aligned to 256 bytes. Never called in a step.
  virtual Buffer allocate(int64_t bytes) = 0;

  // Our later work waits for what `stream` holds now.
  virtual void follow(Stream stream) = 0;
  // The later work of `stream` waits for ours so far.
  virtual void lead(Stream stream) = 0;
  // The same in two parts: `stream` waits only for what we had queued at the latest `record`.
  virtual std::shared_ptr<Event> make_event() { return nullptr; }
  virtual void record(Event*) {}
  virtual void lead(Stream, const Event*) {}
  // Waits for our work, then checks.
  virtual void finish() = 0;
  // Throws if earlier work is known by now to have failed.
  virtual void check() = 0;
  // Waits for our work. False if a failure kept some of it from running, or cut it short.
  virtual bool intact() { return true; }

  virtual void zero(void* to, int64_t bytes) = 0;
  virtual void copy(void* to, const void* from, int64_t bytes) = 0;
  virtual void upload(void* to, const void* host, int64_t bytes) = 0;
  virtual void download(void* host, const void* from, int64_t bytes) = 0;

  virtual void sum(DType dtype, const std::vector<SumTask>& tasks) = 0;
  virtual void sum_squares(DType dtype, const std::vector<SquaresTask>& tasks) = 0;
  virtual void checksum(const std::vector<ChecksumTask>& tasks) = 0;
  virtual void update(const UpdateBatch& batch) = 0;

  // Fails with a TrainingError unless all reports start with the same `words` words. A GPU says so
  // at a later check, and until then its updates do nothing.
  virtual void compare(const Board& board, int64_t words, const Explain& explain) = 0;

  // Here because the engine and its transport both charge it, and it outlasts a change of plan.
  Stopwatch stopwatch;
};

}  // namespace fastdp
