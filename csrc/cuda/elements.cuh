// Moves elements between memory and fp32 registers, 128 bits at a time where it can.
//
// Nothing is read through __restrict__ or __ldg: other ranks write this memory.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstring>
#include <type_traits>

#include "cuda/launch.cuh"

namespace fastdp::cuda {

inline constexpr int kVectorBytes = sizeof(uint4);
// Of a task that only moves or adds, for each thread.
inline constexpr int64_t kBytesPerThread = 4 * kVectorBytes;
template <class T>
inline constexpr int kLanes = kVectorBytes / sizeof(T);

__device__ inline float widen(float x) { return x; }
__device__ inline float widen(BFloat16 x) { return __bfloat162float(__ushort_as_bfloat16(x.bits)); }
__device__ inline float widen(Float16 x) { return __half2float(__ushort_as_half(x.bits)); }

// Rounds to nearest, ties to even.
template <class T>
__device__ T narrow(float x) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return {__bfloat16_as_ushort(__float2bfloat16_rn(x))};
  } else if constexpr (std::is_same_v<T, Float16>) {
    return {__half_as_ushort(__float2half_rn(x))};
  } else {
    return x;
  }
}

// N elements in a row: one, half an aligned vector, or a whole number of them.
template <class T, int N>
struct Run {
  using Vector = std::conditional_t<(N * sizeof(T) < kVectorBytes), uint2, uint4>;
  using Unit = std::conditional_t<N == 1, T, Vector>;
  static constexpr int kUnits = N * sizeof(T) / sizeof(Unit);
  static constexpr int kPerUnit = N / kUnits;

  T elements[N];

  __device__ float get(int lane) const { return widen(elements[lane]); }
  __device__ void set(int lane, float value) { elements[lane] = narrow<T>(value); }

  __device__ void load(const void* array, int64_t index) {
    const Unit* units = reinterpret_cast<const Unit*>(static_cast<const T*>(array) + index);
    for (int u = 0; u < kUnits; ++u) {
      const Unit unit = units[u];
      memcpy(elements + u * kPerUnit, &unit, sizeof unit);
    }
  }

  __device__ void store(void* array, int64_t index) const {
    Unit* units = reinterpret_cast<Unit*>(static_cast<T*>(array) + index);
    if constexpr (N == 1) {
      units[0] = elements[0];
    } else {
      for (int u = 0; u < kUnits; ++u) {
        Unit unit;
        memcpy(&unit, elements + u * kPerUnit, sizeof unit);
        __stwb(units + u, unit);  // an ordinary store, but one that the compiler cannot split up
      }
    }
  }
};

template <class... Addresses>
__device__ bool aligned(Addresses... addresses) {
  return (... | (uintptr_t)addresses) % kVectorBytes == 0;
}

// Calls body(index, lanes) for this thread's share of `count` elements. `lanes` is a constant: N if
// the arrays are aligned, and 1 for the tail or if they are not.
template <int N, class Body>
__device__ void for_each_run(const ThreadPosition& position, int64_t count, bool is_aligned,
                             Body body) {
  const int64_t whole = is_aligned ? count / N * N : 0;
#pragma unroll 1
  for (int64_t i = position.thread * N; i < whole; i += position.threads * N) {
    body(i, std::integral_constant<int, N>{});
  }
#pragma unroll 1
  for (int64_t i = whole + position.thread; i < count; i += position.threads) {
    body(i, std::integral_constant<int, 1>{});
  }
}

}  // namespace fastdp::cuda
