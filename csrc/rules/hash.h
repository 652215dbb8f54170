// The hash behind the checksums of weights and the codec's random rounding.
#pragma once

#include <cstdint>

#include "rules/scalars.h"

namespace fastdp {

inline constexpr uint32_t kGoldenRatio = 0x9e3779b9u;  // its fraction, times 2^32

// MurmurHash3's finalizer, of the word keyed by its place.
template <class Word>  // uint32_t, or a vector of them
FASTDP_INLINE Word keyed_hash(Word word, Word index) {
  Word x = word ^ (index + 1) * kGoldenRatio;
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return x ^ x >> 16;
}

}  // namespace fastdp
