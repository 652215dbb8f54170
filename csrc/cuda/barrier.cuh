// Failing from inside a kernel, and the `peer` transport's counters.
#pragma once

#include <cuda/atomic>
#include <cuda/std/chrono>

#include "cuda/kernels.h"

namespace fastdp::cuda {

// For words that the host or another GPU also uses.
template <class T>
__device__ auto across_system(const T& word) {
  return ::cuda::atomic_ref<T, ::cuda::thread_scope_system>(const_cast<T&>(word));
}

// For words that only this GPU's kernels use.
template <class T>
__device__ auto across_device(T& word) {
  return ::cuda::atomic_ref<T, ::cuda::thread_scope_device>(word);
}

// Relaxed: the word guards no data, and later kernels see it by stream order.
__device__ inline bool is_halted(const StopFlags& flags) {
  return across_device(*flags.halted).load(::cuda::memory_order_relaxed) != 0;
}

// Returns whether this thread was the first to halt the device.
__device__ inline bool halt(const StopFlags& flags) {
  return across_device(*flags.halted).exchange(1, ::cuda::memory_order_relaxed) == 0;
}

__device__ inline void halt_if_stopped(const StopFlags& flags) {
  if (across_system(flags.status->stop).load(::cuda::memory_order_relaxed)) halt(flags);
}

// Only the first failure is reported: whatever follows it may be its effect.
__device__ inline void fail(const StopFlags& flags, Fault fault, uint64_t explanation,
                            const Difference& difference) {
  if (!halt(flags)) return;
  flags.status->explanation = explanation;
  flags.status->difference = difference;
  // Release: a host that sees the fault sees its two fields.
  across_system(flags.status->fault)
      .store(static_cast<uint32_t>(fault), ::cuda::memory_order_release);
}

__device__ inline auto counter_at(const Barrier& barrier, int holder, Counter counter, int rank) {
  return across_system(barrier.counters[holder][static_cast<int>(counter) * barrier.ranks + rank]);
}

// For a whole block. A halted rank never signals: it may have skipped the work that this announces.
__device__ inline void signal(const StopFlags& flags, const Barrier& barrier, Counter counter) {
  if (is_halted(flags)) return;
  for (int holder = threadIdx.x; holder < barrier.ranks; holder += blockDim.x) {
    // Release: whoever sees the value sees the stores of our earlier kernels, and is free to
    // overwrite what they read.
    counter_at(barrier, holder, counter, barrier.rank)
        .store(barrier.value, ::cuda::memory_order_release);
  }
}

// For one thread. Halts the device if `rank` does not get there.
__device__ inline void await_rank(const StopFlags& flags, const Barrier& barrier, Counter counter,
                                  int rank) {
  namespace chrono = ::cuda::std::chrono;
  constexpr unsigned kSpinsPerCheck = 64;  // a check reads host memory
  const auto count = counter_at(barrier, barrier.rank, counter, rank);
  const auto start = chrono::system_clock::now();
  Fault fault = Fault::kNone;
  // Acquire pairs with signal's release. The counter is read again after a fault is reached,
  // because a rank may signal and then leave, which is no fault.
  for (unsigned spins = 1; count.load(::cuda::memory_order_acquire) < barrier.value; ++spins) {
    if (fault != Fault::kNone) {
      return fail(
          flags, fault, barrier.explanation,
          {static_cast<int64_t>(counter), barrier.rank, rank, 0, static_cast<uint64_t>(fault)});
    }
    __nanosleep(100);
    if (spins % kSpinsPerCheck != 0) continue;
    halt_if_stopped(flags);
    if (is_halted(flags)) return;
    // Acquire: that last look at the counter must come after this one.
    if (across_system(barrier.gone[rank]).load(::cuda::memory_order_acquire)) {
      fault = Fault::kGone;
    } else if (chrono::system_clock::now() - start > chrono::nanoseconds(barrier.timeout_ns)) {
      fault = Fault::kLate;
    }
  }
}

// For a whole block. Later kernels see what its threads acquired, by stream order.
__device__ inline void await(const StopFlags& flags, const Barrier& barrier, Counter counter) {
  for (int rank = threadIdx.x; rank < barrier.ranks && !is_halted(flags); rank += blockDim.x) {
    await_rank(flags, barrier, counter, rank);
  }
}

}  // namespace fastdp::cuda
