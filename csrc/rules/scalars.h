// What an update rule needs besides the element's own values.
#pragma once

#ifdef __CUDACC__
#define FASTDP_INLINE __host__ __device__ __forceinline__
#define FASTDP_INLINE_LAMBDA
#ifdef __CUDA_ARCH__
#define FASTDP_UNROLL _Pragma("unroll")
#else
#define FASTDP_UNROLL
#endif
#else
// Forced, so that no out-of-line copy built for AVX-512 can be linked into the portable path.
#define FASTDP_INLINE inline __attribute__((always_inline))
#define FASTDP_INLINE_LAMBDA __attribute__((always_inline))
#define FASTDP_UNROLL _Pragma("GCC unroll 16")
#endif

namespace fastdp {

// No rule keeps more values per element than this, a master weight aside.
inline constexpr int kMaxStates = 3;

// One parameter's coefficients for one step. They are worked out in double, as torch does.
struct Scalars {
  float rate;    // learning rate, with Adam's first bias correction folded in
  float sign;    // -1 to maximize, else 1
  float decay;   // coupled weight decay, added to the gradient
  float shrink;  // decoupled weight decay, as a factor on the weight
  float keep1;   // share of the first moment that survives a step
  float take1;   // share of the gradient that enters it
  float keep2;   // the same pair for the second moment
  float take2;
  float eps;
  float correction;  // 1 / sqrt(Adam's second bias correction)
  bool nesterov;
  bool l1;  // decay by sign(w), not w
};

}  // namespace fastdp
