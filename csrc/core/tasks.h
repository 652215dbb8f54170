// The work that a device's kernels do, as plain data. Every pointer is to the device's memory and
// is aligned to its element type, nothing more. Counts are in elements and may be 0.
#pragma once

#include <cstdint>
#include <type_traits>
#include <vector>

#include "core/dtype.h"
#include "rules/rules.h"

namespace fastdp {

// `count` equally spaced arrays. Their value is their sum, taken in order in fp32, times
// (scale * *pending). With no arrays it is 0.
struct Sources {
  const char* first = nullptr;
  int64_t stride = 0;  // bytes
  int count = 0;
  float scale = 1;
  const float* pending = nullptr;  // clipping and loss scaling, known only on the device; null is 1
  Compression compression = Compression::kNone;  // only in a task for fp32
};

// Calls visit(Stored{}) with the type in which an array of T lies in memory. The kernels branch on
// this as they run, which costs less than building each of them three times.
template <class T, class Visitor>
FASTDP_INLINE void visit_stored(Compression compression, Visitor&& visit) {
  if constexpr (std::is_same_v<T, float>) {
    if (__builtin_expect(compression != Compression::kNone, false)) {
      return compression == Compression::kBFloat16 ? visit(BFloat16{}) : visit(Float16{});
    }
  }
  visit(T{});
}

// to = value(from), or *keep * to + value(from). `to` may be one of the sources.
struct SumTask {
  Sources from;
  char* to;
  const float* keep;
  int64_t count;
  Compression compression = Compression::kNone;  // of `to`
};

// *out = the sum of value(from)^2, in double: so it is finite exactly when every value is.
struct SquaresTask {
  Sources from;
  int64_t count;
  double* out;  // zero beforehand
};

// *out = the sum over the bytes' little-endian 32-bit words of checksum_term, the last word padded
// with zeros. `data` may have any alignment.
struct ChecksumTask {
  const char* data;
  int64_t bytes;
  uint64_t* out;  // zero beforehand
};

FASTDP_INLINE uint64_t checksum_term(uint32_t word, int64_t index) {
  return uint64_t{word} * (2 * static_cast<uint32_t>(index) + 1);
}

// With a master, the update starts from it wherever it rounds to the weight, and from the weight
// elsewhere. That takes in weights that the script loaded or edited, and a master that is still 0.
struct UpdateTask {
  Sources gradient;
  char* weight;
  float* master;
  char* state[kMaxStates];
  int64_t count;
  Scalars scalars;
  int parameter;
  const float* rate = nullptr;  // a factor on scalars.rate, known only on the device; null is 1
};

FASTDP_INLINE Scalars scalars_of(const UpdateTask& task) {
  Scalars scalars = task.scalars;
  if (task.rate) scalars.rate *= *task.rate;
  return scalars;
}

// Tasks that one kernel serves.
struct UpdateBatch {
  rules::FormulaId formula;
  DType dtype;
  bool master;   // never with kFloat32
  bool sharded;  // every rank must receive the result
  std::vector<UpdateTask> tasks;
};

// Where an update also stores: at each of these byte distances from the task's weight.
struct Replicas {
  const int64_t* offsets = nullptr;
  int count = 0;
};

}  // namespace fastdp
