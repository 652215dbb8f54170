// The 8-bit and 4-bit codec, written once for CPU and CUDA, which give the same bytes.
//
// A block is 64 values and one scale: their largest magnitude, rounded up to a bf16. A value's code
// is a whole number of steps of scale / 127 or scale / 7. It is rounded up or down at random, in
// such a way that it is right on average. So a zero stays zero, and a value far below a step still
// gets through now and then.
//
// The block is read as 4 rows of 16 columns. A column's four codes share a word of 32 or 16 bits,
// with row 0 lowest, so that vectors of any width can pack them by shifts alone.
#pragma once

#include <cstdint>
#include <type_traits>

#include "rules/hash.h"

namespace fastdp::rules {

inline constexpr int kBlockRows = 4, kBlockColumns = 16, kBlockCount = kBlockRows * kBlockColumns;

// `Worker` is what handles one block, or some columns of it. It supplies:
//   Floats, Ints and Words (32-bit, signed and not), which are scalars or vectors;
//   kVectors, how many of those it has in a row, and columns(v), the columns in one of them;
//   bits_of(Floats), from_bits(uint32_t), truncated(Floats) and to_floats(Ints);
//   largest(Ints), over all lanes, and all workers of the block.
template <int kBits, class Worker>
struct Codec {
  using Floats = typename Worker::Floats;
  using Ints = typename Worker::Ints;
  using Words = typename Worker::Words;
  static constexpr int kVectors = Worker::kVectors;
  using Values = Floats[kBlockRows][kVectors];
  using Codes = Words[kVectors];
  using Column = std::conditional_t<kBits == 8, uint32_t, uint16_t>;  // a word, as it is stored

  // Returns the scale. `key` and `block` choose the random rounding.
  static FASTDP_INLINE uint16_t encode(const Values& values, uint32_t key, uint32_t block,
                                       Codes& codes) {
    Ints magnitudes{};  // as integers, so that a NaN is the largest
    for_each([&](int row, int v) FASTDP_INLINE_LAMBDA {
      const Ints magnitude = Worker::bits_of(values[row][v]) & 0x7fffffff;
      magnitudes = magnitude > magnitudes ? magnitude : magnitudes;
    });
    const uint32_t largest = Worker::largest(magnitudes);
    const uint32_t scale = ((largest < kLeastScale ? kLeastScale : largest) + 0xffff) & ~0xffffu;
    for (int v = 0; v < kVectors; ++v) codes[v] = Words{};
    if (__builtin_expect(scale >= kInfinity, false)) return encode_overflow(values, codes);

    // In fixed point, with 16 bits below the step. The offsets of a block are one random number
    // plus multiples of the golden ratio: each is uniform, and they cost an addition.
    const float factor = kSteps * 65536.0f / Worker::from_bits(scale);
    const uint32_t random = keyed_hash(key ^ largest, block);
    for_each([&](int row, int v) FASTDP_INLINE_LAMBDA {
      const Words places = (Worker::columns(v) + row * kBlockColumns) * kGoldenRatio;
      const Words fixed = (Words)Worker::truncated(values[row][v] * factor);
      codes[v] |= ((fixed + ((places + random) >> 16)) >> 16 & kMask) << row * kBits;
    });
    return scale >> 16;
  }

  // Gives the values times `factor`.
  static FASTDP_INLINE void decode(const Codes& codes, uint16_t scale, float factor,
                                   Values& values) {
    const float step = Worker::from_bits(uint32_t{scale} << 16) * (factor * (1.0f / kSteps));
    for_each([&](int row, int v) FASTDP_INLINE_LAMBDA {
      const Ints code = (Ints)(codes[v] << (32 - (row + 1) * kBits)) >> (32 - kBits);
      values[row][v] = Worker::to_floats(code) * step;
    });
  }

  static FASTDP_INLINE void add(const Values& term, Values& sum) {
    for_each([&](int row, int v) FASTDP_INLINE_LAMBDA { sum[row][v] += term[row][v]; });
  }

  // Calls body(row, v) for each of a worker's vectors.
  template <class Body>
  static FASTDP_INLINE void for_each(Body body) {
    FASTDP_UNROLL
    for (int i = 0; i < kBlockRows * kVectors; ++i) body(i / kVectors, i % kVectors);
  }

 private:
  static constexpr int kSteps = (1 << (kBits - 1)) - 1;
  static constexpr uint32_t kMask = (1 << kBits) - 1;
  static constexpr uint32_t kInfinity = 0x7f800000;
  static constexpr uint32_t kLeastScale = 27 << 23;  // 2^-100, below which `factor` could overflow

  // With an infinite scale, an infinity arrives as itself and the rest of its block as NaN.
  static FASTDP_INLINE uint16_t encode_overflow(const Values& values, Codes& codes) {
    for_each([&](int row, int v) FASTDP_INLINE_LAMBDA {
      const Ints bits = Worker::bits_of(values[row][v]);
      const Words sign = (Words)(bits >> 31 | 1) & kMask;
      codes[v] |= ((bits & 0x7fffffff) == int32_t{kInfinity} ? sign : Words{}) << row * kBits;
    });
    return kInfinity >> 16;
  }
};

}  // namespace fastdp::rules
