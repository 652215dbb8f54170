// Folds all ranks' reports into one whose size does not depend on their number.
//
// Each rank turns its words into keys, and one allreduce takes each key's maximum. A key holds a
// value and the rank that has it, so the maximum also names a witness. That matters because no
// second collective can ask who differs: ranks that differ have by then queued transfers that do
// not match.
//
//   | word 0's four keys | word 1's | ... | a key for each bit of the words that are flags |
#pragma once

#include <cstdint>

#include "rules/rules.h"

namespace fastdp {

// A key is below 2^63, since Gloo has only signed integers. The key 0 is nobody's.
inline constexpr int kValueBits = 44, kRankBits = 19;
inline constexpr int kMostRanks = (1 << kRankBits) - 1;
inline constexpr uint64_t kValueMask = (uint64_t{1} << kValueBits) - 1;

// The last two differ exactly if any two ranks do. The first two make the message name the lowest
// ranks in the usual case that no two are alike.
enum Key { kLowestEvenRank, kLowestOddRank, kGreatestValue, kLeastValue, kKeysPerWord };

// The words of a report that are bitmaps, and of which only the OR over all ranks is wanted.
struct Flags {
  int64_t first_word = 0, words = 0;
};

FASTDP_INLINE int64_t key_count(int64_t words, const Flags& flags) {
  return kKeysPerWord * words + 64 * flags.words;
}

struct KeysTask {
  const uint64_t* report;
  int64_t words;
  Flags flags;
  int rank;
  uint64_t* keys;  // key_count(words, flags) of them
};

FASTDP_INLINE uint64_t key_at(const KeysTask& task, int64_t index) {
  if (const int64_t bit = index - kKeysPerWord * task.words; bit >= 0) {
    return task.report[task.flags.first_word + bit / 64] >> bit % 64 & 1;
  }
  const uint64_t word = task.report[index / kKeysPerWord];
  if (word == 0) return 0;  // an abstention
  const int key = index % kKeysPerWord;
  const uint64_t precedence = kMostRanks - task.rank;
  if (key < kGreatestValue) {
    return task.rank % 2 == key ? precedence << kValueBits | (word & kValueMask) : 0;
  }
  return ((key == kLeastValue ? ~word : word) & kValueMask) << kRankBits | precedence;
}

struct Witness {
  int rank;        // kMostRanks if there is none
  uint64_t value;  // the low kValueBits of its word
};

// `keys` are the maxima.
FASTDP_INLINE Witness witness_of(const uint64_t* keys, int64_t word, int key) {
  const uint64_t bits = keys[word * kKeysPerWord + key];
  if (key < kGreatestValue) return {kMostRanks - int(bits >> kValueBits), bits & kValueMask};
  const uint64_t value = bits >> kRankBits;
  return {kMostRanks - int(bits & kMostRanks), (key == kLeastValue ? ~value : value) & kValueMask};
}

}  // namespace fastdp
