// What the parts of the stand-in for the CUDA runtime share.
#pragma once

#include "cuda/simulation/simulation.h"
#include "native/check.h"

namespace simulation {

inline constexpr int kMaxGpus = 16;
inline constexpr size_t kMemoryBytes = size_t{8} << 30;

extern thread_local int current_gpu;

// Keeps `error` for cudaGetLastError, and returns it.
cudaError_t refuse(cudaError_t error);

// torch asks which GPUs a process has used, to avoid starting the others.
void start_current_gpu();

inline void count_blocking_call() {
  ++blocking_calls;
  totals.blocking_calls.fetch_add(1, std::memory_order_relaxed);
}

}  // namespace simulation
