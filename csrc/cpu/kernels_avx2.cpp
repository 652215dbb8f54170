#include <immintrin.h>

#include "cpu/loops.h"

namespace fastdp::cpu {
namespace {

struct Avx2 {
  static constexpr int kLanes = 8;
  using Floats = float __attribute__((vector_size(32)));
  using Words = uint32_t __attribute__((vector_size(32)));
  using Pairs = uint64_t __attribute__((vector_size(32)));
  using Halves = uint16_t __attribute__((vector_size(16)));
  using Shorts = int16_t __attribute__((vector_size(32)));
  using Doubles = double __attribute__((vector_size(32)));

  static Doubles low_doubles(Floats x) { return _mm256_cvtps_pd(_mm256_castps256_ps128(x)); }
  static Doubles high_doubles(Floats x) { return _mm256_cvtps_pd(_mm256_extractf128_ps(x, 1)); }
  static Floats square_root(Floats x) { return _mm256_sqrt_ps(x); }
  static Floats widen_half(Halves x) { return _mm256_cvtph_ps((__m128i)x); }
  static Halves narrow_half(Floats x) {
    return (Halves)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
  }
  static Words extend(Halves x) { return (Words)_mm256_cvtepu16_epi32((__m128i)x); }
  static Halves shorten(Words x) {
    return (Halves)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)x),
                                    _mm256_extracti128_si256((__m256i)x, 1));
  }
  static uint32_t largest(Words x) {
    __m128i m =
        _mm_max_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
    m = _mm_max_epi32(m, _mm_shuffle_epi32(m, 0x4e));
    return _mm_cvtsi128_si32(_mm_max_epi32(m, _mm_shuffle_epi32(m, 0xb1)));
  }
  static Shorts average(Shorts a, Shorts b) {
    return (Shorts)_mm256_avg_epu16((__m256i)a, (__m256i)b);
  }
  static Shorts blend(Words low, Words high) {
    return (Shorts)_mm256_blend_epi16((__m256i)low, (__m256i)high, 0xaa);
  }
  static void stream(float* to, Floats x) { _mm256_stream_ps(to, x); }
  static void fence() { _mm_sfence(); }
};

}  // namespace

constexpr Kernels kAvx2 = Loops<Avx2>::table("avx2");

}  // namespace fastdp::cpu
