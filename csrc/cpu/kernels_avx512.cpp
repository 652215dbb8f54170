#include <immintrin.h>

#include "cpu/loops.h"

namespace fastdp::cpu {
namespace {

// The zero-masking forms avoid a false "uninitialized" warning in GCC 12's plain ones.
struct Avx512 {
  static constexpr int kLanes = 16;
  static constexpr __mmask16 kAll = 0xffff;
  using Floats = float __attribute__((vector_size(64)));
  using Words = uint32_t __attribute__((vector_size(64)));
  using Pairs = uint64_t __attribute__((vector_size(64)));
  using Halves = uint16_t __attribute__((vector_size(32)));
  using Shorts = int16_t __attribute__((vector_size(64)));
  using Doubles = double __attribute__((vector_size(64)));

  static Doubles low_doubles(Floats x) {
    return _mm512_maskz_cvtps_pd(0xff, _mm512_maskz_extractf32x8_ps(0xff, x, 0));
  }
  static Doubles high_doubles(Floats x) {
    return _mm512_maskz_cvtps_pd(0xff, _mm512_maskz_extractf32x8_ps(0xff, x, 1));
  }
  static Floats square_root(Floats x) { return _mm512_maskz_sqrt_ps(kAll, x); }
  static Floats widen_half(Halves x) { return _mm512_maskz_cvtph_ps(kAll, (__m256i)x); }
  static Halves narrow_half(Floats x) {
    return (Halves)_mm512_maskz_cvtps_ph(kAll, x, _MM_FROUND_TO_NEAREST_INT);
  }
  static Words extend(Halves x) { return (Words)_mm512_maskz_cvtepu16_epi32(kAll, (__m256i)x); }
  static Halves shorten(Words x) { return (Halves)_mm512_maskz_cvtepi32_epi16(kAll, (__m512i)x); }
  static uint32_t largest(Words x) {
    const __m256i half = _mm256_max_epi32(_mm512_maskz_extracti32x8_epi32(0xff, (__m512i)x, 0),
                                          _mm512_maskz_extracti32x8_epi32(0xff, (__m512i)x, 1));
    __m128i m = _mm_max_epi32(_mm256_castsi256_si128(half), _mm256_extracti128_si256(half, 1));
    m = _mm_max_epi32(m, _mm_shuffle_epi32(m, 0x4e));
    return _mm_cvtsi128_si32(_mm_max_epi32(m, _mm_shuffle_epi32(m, 0xb1)));
  }
  static Shorts average(Shorts a, Shorts b) {
    return (Shorts)_mm512_avg_epu16((__m512i)a, (__m512i)b);
  }
  static Shorts blend(Words low, Words high) {
    return (Shorts)((low & 0xffff) | (high & 0xffff0000));
  }
  static void stream(float* to, Floats x) { _mm512_stream_ps(to, x); }
  static void fence() { _mm_sfence(); }
};

}  // namespace

constexpr Kernels kAvx512 = Loops<Avx512>::table("avx512");

}  // namespace fastdp::cpu
