// Included ahead of each .cu file, so that a C++ compiler accepts it. Vector types, half-precision
// conversions, atomics and the clock are the toolkit's own, which also work on the host.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <typeinfo>

#include "cuda/simulation/simulation.h"

#undef __shared__
#undef __launch_bounds__
#undef __grid_constant__
#define __shared__ static thread_local  // a system thread runs one block at a time
#define __launch_bounds__(...)
#define __grid_constant__

inline void __syncthreads() { simulation::synchronize_block(false); }
inline int __syncthreads_or(bool vote) { return simulation::synchronize_block(vote) > 0; }
inline int __syncthreads_and(bool vote) { return simulation::synchronize_block(!vote) == 0; }
// Stricter than CUDA's: all of the block's threads must come here, or end.
inline int __shfl_xor_sync(unsigned, int value, int distance) {
  __shared__ int values[256];
  values[threadIdx.x] = value;
  simulation::synchronize_shuffle();
  value = values[threadIdx.x ^ distance];
  simulation::synchronize_shuffle();
  return value;
}
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline void __nanosleep(unsigned) { simulation::yield_thread(); }
inline void __stwb(uint4* to, uint4 value) { *to = value; }
inline void __stwb(uint2* to, uint2 value) { *to = value; }
inline void atomicAdd(unsigned long long* to, unsigned long long value) {
  __atomic_fetch_add(to, value, __ATOMIC_RELAXED);
}

template <class Arguments>
std::function<void()> bind_copy(void (*kernel)(Arguments), void* arguments, cudaStream_t stream) {
  simulation::check_order(stream, typeid(Arguments).name(), arguments, sizeof(Arguments));
  return [kernel, copy = *static_cast<Arguments*>(arguments)] { kernel(copy); };
}

// Like the real one, it copies the arguments before it returns.
template <class Kernel>
cudaError_t cudaLaunchKernel(Kernel* kernel, dim3 grid, dim3 block, void** arguments, size_t,
                             cudaStream_t stream) {
  if (grid.x == 0 || block.x == 0) return cudaErrorInvalidConfiguration;
  simulation::launch(stream, grid.x, block.x, bind_copy(kernel, arguments[0], stream));
  return cudaSuccess;
}
