// A vector of floats for the update rules, and its conversions to and from the stored types.
//
// `Isa` is defined in an unnamed namespace by each kernels_*.cpp, which keeps everything that is
// instantiated here private to the file that was compiled for that instruction set. It supplies:
//   kLanes; the vector types Floats, Words (32-bit) and Halves (16-bit);
//   Shorts (signed 16-bit), with twice as many lanes; average(Shorts, Shorts), unsigned and rounded
//   up; blend(low, high), with the lower half of each of the first Words and the upper of the
//   second; Doubles and Pairs (64-bit words), with half as many lanes; low_doubles(Floats) and
//   high_doubles(Floats); square_root(Floats); widen_half(Halves); narrow_half(Floats);
//   extend(Halves) to Words and shorten(Words), all below 2^16, to Halves;
//   largest(Words), over lanes that are all below 2^31;
//   stream(to, Floats), an aligned store past the cache; and fence(), which orders such stores.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/dtype.h"
#include "rules/scalars.h"

namespace fastdp::cpu {

template <class Isa>
struct Lanes {
  using Floats = typename Isa::Floats;
  Floats v;

  Lanes() = default;
  FASTDP_INLINE Lanes(Floats value) : v(value) {}
  FASTDP_INLINE Lanes(float value) : v(value - Floats{}) {}

  friend FASTDP_INLINE Lanes operator+(Lanes a, Lanes b) { return a.v + b.v; }
  friend FASTDP_INLINE Lanes operator-(Lanes a, Lanes b) { return a.v - b.v; }
  friend FASTDP_INLINE Lanes operator*(Lanes a, Lanes b) { return a.v * b.v; }
  friend FASTDP_INLINE Lanes operator/(Lanes a, Lanes b) { return a.v / b.v; }
  friend FASTDP_INLINE Lanes square_root(Lanes a) { return Isa::square_root(a.v); }
  friend FASTDP_INLINE Lanes larger(Lanes old, Lanes next) {
    return next.v < old.v ? old.v : next.v;
  }
  friend FASTDP_INLINE Lanes sign_of(Lanes a) {
    const Floats zero{};
    return a.v > zero ? zero + 1.0f : a.v < zero ? zero - 1.0f : zero;
  }
};

// Moves up to kLanes elements of type T at a time. Lanes past `count` read as zero.
template <class Isa, class T>
struct Access {
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;
  using Bits = std::conditional_t<sizeof(T) == 4, Words, typename Isa::Halves>;

  static FASTDP_INLINE Bits load_bits(const char* array, int64_t index, int count) {
    Bits bits{};
    __builtin_memcpy(&bits, array + index * sizeof(T), count * sizeof(T));
    return bits;
  }

  static FASTDP_INLINE void store_bits(char* array, int64_t index, int count, Bits bits) {
    __builtin_memcpy(array + index * sizeof(T), &bits, count * sizeof(T));
  }

  static FASTDP_INLINE Lanes<Isa> widen(Bits bits) {
    if constexpr (std::is_same_v<T, float>) {
      return (Floats)bits;
    } else if constexpr (std::is_same_v<T, BFloat16>) {
      return (Floats)(Isa::extend(bits) << 16);
    } else {
      return Isa::widen_half(bits);
    }
  }

  // Rounds to nearest, ties to even.
  static FASTDP_INLINE Bits narrow(Lanes<Isa> value) {
    if constexpr (std::is_same_v<T, float>) {
      return (Words)value.v;
    } else if constexpr (std::is_same_v<T, BFloat16>) {
      return Isa::shorten(to_bfloat16(value.v));
    } else {
      return Isa::narrow_half(value.v);
    }
  }

  // widen(narrow(value)), in fewer instructions.
  static FASTDP_INLINE Floats rounded(Lanes<Isa> value) {
    if constexpr (std::is_same_v<T, BFloat16>) {
      return (Floats)(to_bfloat16(value.v) << 16);
    } else {
      return widen(narrow(value)).v;
    }
  }

  static FASTDP_INLINE Lanes<Isa> load(const char* array, int64_t index, int count) {
    return widen(load_bits(array, index, count));
  }

  static FASTDP_INLINE void store(char* array, int64_t index, int count, Lanes<Isa> value) {
    store_bits(array, index, count, narrow(value));
  }

  // A hint, harmless past the array's end. The hardware's own prefetching stops at each page.
  static FASTDP_INLINE void fetch_ahead(const char* array, int64_t index) {
    const uintptr_t address = reinterpret_cast<uintptr_t>(array) + index * sizeof(T) + kBytesAhead;
    __builtin_prefetch(reinterpret_cast<const void*>(address));
  }

 private:
  static constexpr int64_t kBytesAhead = 1024;

  static FASTDP_INLINE Words to_bfloat16(Floats value) {
    const Words bits = (Words)value;
    return value == value ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : Words{} + 0x7fc0;
  }
};

// 2 * kLanes elements of bf16, as the even ones and the odd ones. Unlike Access, it moves no
// element to another lane, and it rounds both vectors at once.
template <class Isa>
struct Interleaved {
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;
  using Shorts = typename Isa::Shorts;

  static FASTDP_INLINE Lanes<Isa> load(const char* array, int64_t index, bool is_odd) {
    Words bits;
    __builtin_memcpy(&bits, array + index * sizeof(BFloat16), sizeof bits);
    return (Floats)(is_odd ? bits & 0xffff0000 : bits << 16);
  }

  // As Access::narrow, for results of arithmetic: a NaN among them shows in its upper half.
  static FASTDP_INLINE Shorts narrow(Lanes<Isa> even, Lanes<Isa> odd) {
    const Shorts upper = Isa::blend((Words)even.v >> 16, (Words)odd.v);
    const Shorts lower = Isa::blend((Words)even.v, (Words)odd.v << 16);
    // -1 where lower + 0x7fff + (upper & 1) carries.
    const Shorts carries = Isa::average(lower, (upper & 1) | 0x7ffe) >> 15;
    return (upper & 0x7fff) > 0x7f80 ? Shorts{} + 0x7fc0 : upper - carries;
  }

  static FASTDP_INLINE void store(char* array, int64_t index, Shorts bits) {
    __builtin_memcpy(array + index * sizeof(BFloat16), &bits, sizeof bits);
  }
};

}  // namespace fastdp::cpu
