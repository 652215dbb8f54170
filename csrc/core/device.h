// Memory and kernels, on a CPU or a GPU.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "core/codec_task.h"
#include "core/error.h"
#include "core/fold.h"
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
  bool has_keys = false;  // instead it is one row, with the maxima of their keys: see fold.h
};

// The lowest word in which two ranks differ, the lowest rank that has a say in it, and the lowest
// that is known to differ from that one. A rank whose word is 0 abstains: it differs from nobody.
struct Difference {
  int64_t word;
  int first_rank, rank;
  uint64_t first_value, value;
};

// In memory from Device::allocate_mapped. It is written once.
struct Finding {
  uint32_t found;  // released after `difference`
  Difference difference;
};

FASTDP_INLINE Difference difference_among_witnesses(const uint64_t* keys, int64_t word) {
  const Witness even = witness_of(keys, word, kLowestEvenRank);
  const Witness odd = witness_of(keys, word, kLowestOddRank);
  const Witness first = even.rank < odd.rank ? even : odd;
  Witness other{kMostRanks, 0};
  for (int key = 0; key < kKeysPerWord; ++key) {
    const Witness witness = witness_of(keys, word, key);
    if (witness.rank < other.rank && witness.value != first.value) other = witness;
  }
  return {word, first.rank, other.rank % kMostRanks, first.value, other.value};
}

// `rank` is 0 if all agree on this word.
FASTDP_INLINE Difference difference_in(const Board& board, int64_t word) {
  if (board.has_keys) return difference_among_witnesses(board.words, word);
  Difference d{word, 0, 0, 0, 0};
  for (int rank = 0; rank < board.ranks; ++rank) {
    const uint64_t value = board.words[rank * board.words_per_rank + word];
    if (value == 0 || value == d.first_value) continue;
    if (d.first_value != 0) return {word, d.first_rank, rank, d.first_value, value};
    d.first_rank = rank;
    d.first_value = value;
  }
  return d;
}

// Turns a difference into an error message. It may be called long after, and on another thread.
using Explain = std::shared_ptr<const std::function<std::string(const Difference&)>>;

// Work runs in the order of the calls. On a CPU it is done when the call returns. On a GPU it is
// queued on the device's own stream, host arguments are consumed before the call returns, and
// only the allocations, download, finish and intact may block.
class Device {
 public:
  virtual ~Device() = default;

  virtual bool asynchronous() const = 0;
  // Zeroed, and aligned to 256 bytes. A GPU's are never called in a steady step.
  virtual Buffer allocate(int64_t bytes) = 0;
  // The same, but a forked child gets no copy of the contents.
  virtual Buffer allocate_staging(int64_t bytes) { return allocate(bytes); }
  // Host memory that kernels reach at the same address.
  virtual Buffer allocate_mapped(int64_t bytes) { return allocate(bytes); }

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

  virtual void copy(const std::vector<CopyTask>& tasks) = 0;
  void copy(void* to, const void* from, int64_t bytes) {
    copy({{static_cast<const char*>(from), static_cast<char*>(to), bytes}});
  }
  void zero(void* to, int64_t bytes) { copy(to, nullptr, bytes); }
  virtual void upload(void* to, const void* host, int64_t bytes) = 0;
  virtual void download(void* host, const void* from, int64_t bytes) = 0;

  virtual void sum(DType dtype, const std::vector<SumTask>& tasks) = 0;
  // The same as part of the work of `stream`, and in no order with ours.
  virtual void sum_on(Stream, DType dtype, const std::vector<SumTask>& tasks) { sum(dtype, tasks); }
  // Allocates what sum_squares needs, which its first call would otherwise wait for.
  virtual void prepare_for_squares() {}
  virtual void sum_squares(DType dtype, const std::vector<SquaresTask>& tasks) = 0;
  virtual void checksum(const std::vector<ChecksumTask>& tasks) = 0;
  virtual void count(const std::vector<CountTask>& tasks) {
    for (const CountTask& task : tasks) run_count(task);
  }
  virtual void update(const UpdateBatch& batch) = 0;
  virtual void transcode(const CodecBatch& batch) = 0;

  virtual void write_keys(const KeysTask& task) = 0;
  // Fails with a TrainingError if the reports differ in their first `words` words. A GPU says so at
  // a later check, and until then its kernels do nothing.
  virtual void compare(const Board& board, int64_t words, const Explain& explain) = 0;
  // The same, but a difference is only written to `finding`, unless that already has one.
  virtual void find_difference(const Board& board, int64_t words, Finding* finding) = 0;

  // Here because the engine and its transport both charge it, and it outlasts a change of plan.
  Stopwatch stopwatch;
};

}  // namespace fastdp
