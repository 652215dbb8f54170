// Compiler vector types only, which become SSE2 on x86-64 and NEON on Arm.
#include "cpu/loops.h"

namespace fastdp::cpu {
namespace {

struct Portable {
  static constexpr int kLanes = 4;
  using Floats = float __attribute__((vector_size(16)));
  using Words = uint32_t __attribute__((vector_size(16)));
  using Pairs = uint64_t __attribute__((vector_size(16)));
  using Halves = uint16_t __attribute__((vector_size(8)));
  using Shorts = int16_t __attribute__((vector_size(16)));
  using Doubles = double __attribute__((vector_size(16)));

  // fp32 has 13 more mantissa bits than fp16, and its exponent's bias is 112 higher.
  static constexpr uint32_t kRebias = 112 << 23;
  static constexpr uint32_t kSmallestNormal = 113 << 23;
  static constexpr uint32_t kOverflow = 143 << 23;  // 65536
  static constexpr uint32_t kInfinity = 255u << 23;

  static Floats square_root(Floats x) {
    for (int lane = 0; lane < kLanes; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
    return x;
  }

  static Doubles low_doubles(Floats x) { return Doubles{x[0], x[1]}; }
  static Doubles high_doubles(Floats x) { return Doubles{x[2], x[3]}; }
  static Words extend(Halves x) { return __builtin_convertvector(x, Words); }
  static Halves shorten(Words x) { return __builtin_convertvector(x, Halves); }

  static Shorts average(Shorts a, Shorts b) {
    using Unsigned = uint16_t __attribute__((vector_size(16)));
    return (Shorts)((Unsigned)(a | b) - ((Unsigned)(a ^ b) >> 1));
  }
  static Shorts blend(Words low, Words high) {
    return (Shorts)((low & 0xffff) | (high & 0xffff0000));
  }

  static Floats widen_half(Halves x) {
    const Words bits = extend(x), magnitude = bits & 0x7fff;
    const Words subnormal = (Words)(__builtin_convertvector(magnitude, Floats) * 0x1p-24f);
    const Words normal = (magnitude << 13) + kRebias;
    const Words special = magnitude << 13 | kInfinity;
    const Words result = magnitude < 0x400 ? subnormal : magnitude < 0x7c00 ? normal : special;
    return (Floats)(result | (bits & 0x8000) << 16);
  }

  static Halves narrow_half(Floats x) {
    const Words bits = (Words)x, magnitude = bits & 0x7fffffff;
    // Floats near 0.5 are 2^-24 apart, as fp16 subnormals are, so this addition does the rounding.
    const Words subnormal = (Words)((Floats)magnitude + 0.5f) & 0x7ff;
    const Words normal = (magnitude - kRebias + 0xfff + (magnitude >> 13 & 1)) >> 13;
    const Words special = magnitude > kInfinity ? Words{} + 0x7e00 : Words{} + 0x7c00;
    const Words result = magnitude < kSmallestNormal ? subnormal
                         : magnitude < kOverflow     ? normal
                                                     : special;
    return shorten(result | (bits >> 16 & 0x8000));
  }

  static uint32_t largest(Words x) {
    const uint32_t low = x[0] > x[1] ? x[0] : x[1], high = x[2] > x[3] ? x[2] : x[3];
    return low > high ? low : high;
  }

  static void stream(float* to, Floats x) { __builtin_memcpy(to, &x, sizeof x); }
  static void fence() {}
};

}  // namespace

constexpr Kernels kPortable = Loops<Portable>::table("portable");

}  // namespace fastdp::cpu
