// The work that a device's kernels do, as plain data. Every pointer is to the device's memory and
// is aligned to its element type, nothing more. Counts are in elements and may be 0.
#pragma once

#include <cstdint>
#include <type_traits>
#include <vector>

#include "core/dtype.h"
#include "core/hyper.h"
#include "rules/hash.h"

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
  // If there is one, this array stands in for that with the index `own_index`.
  int own_index = 0;
  const char* own = nullptr;

  FASTDP_INLINE const char* array(int index) const {
    return own && index == own_index ? own : first + index * stride;
  }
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
  bool bypasses_cache = false;  // a hint: `to` is not in the cache, and will not be read soon
};

// The arrays do not overlap, and may have any alignment. A null `from` reads as zeros.
struct CopyTask {
  const char* from;
  char* to;
  int64_t bytes;
  bool bypasses_cache = false;
};

// *out = the sum of the squares, in double: so it is finite exactly when every element is.
struct SquaresTask {
  const char* data;
  int64_t count;
  double* out;  // zero beforehand
};

// *out += the sum of keyed_hash over the bytes' little-endian 32-bit words, the last one padded
// with zeros. That is one-to-one, so a change in one word always shows, and far from linear, so
// other changes cancel once in about 2^32 times. `data` may have any alignment.
struct ChecksumTask {
  const char* data;
  int64_t bytes;
  uint64_t* out;
};

// What an update needs to know of a step whose settings are on the device.
struct Coefficients {
  Scalars scalars;
  float unscale;  // 1 / the loss scale
  bool is_skipped;
};

// Counts a step, unless *found_inf says to skip it, and works out its coefficients.
struct CountTask {
  Hyper hyper;
  // Each of these may be null.
  const float* lr;  // takes the place of hyper.lr
  const float* loss_scale;
  const float* found_inf;
  float* step;  // updates so far. If it is null, this update is number `number`.
  float number;
  Coefficients* out;
};

FASTDP_INLINE void run_count(const CountTask& task) {
  Hyper hyper = task.hyper;
  if (task.lr) hyper.lr = *task.lr;
  const bool is_skipped = task.found_inf && *task.found_inf != 0;
  const float number = task.step ? *task.step + 1 : task.number;
  if (task.step && !is_skipped) *task.step = number;
  *task.out = {hyper.scalars(number), task.loss_scale ? 1 / *task.loss_scale : 1, is_skipped};
}

// With a master, the update starts from it wherever it rounds to the weight, and from the weight
// elsewhere. That takes in weights that the script loaded or edited, and a master that is still 0.
struct UpdateTask {
  const char* gradient;
  char* weight;
  float* master;
  char* state[kMaxStates];
  int64_t count;
  Scalars scalars;
  // Factors on the gradient and on scalars.rate that are known only on the device. Null is 1.
  const float* pending = nullptr;
  const float* rate = nullptr;
  char* copy = nullptr;  // if given, it also gets the new weight
  // If given, it takes the place of `scalars`, and may say to change nothing.
  const Coefficients* counted = nullptr;
  bool stores_gradient = false;  // times `pending`, as a GradScaler expects of a fused step
};

FASTDP_INLINE bool is_skipped(const UpdateTask& task) {
  return task.counted && task.counted->is_skipped;
}

FASTDP_INLINE Scalars scalars_of(const UpdateTask& task) {
  Scalars scalars = task.scalars;
  if (task.counted) scalars = task.counted->scalars;
  if (task.rate) scalars.rate *= *task.rate;
  return scalars;
}

// The task for `count` of its elements, from `start`.
inline UpdateTask slice_of(UpdateTask task, DType dtype, int64_t start, int64_t count) {
  const int64_t offset = start * size_of(dtype);
  task.count = count;
  task.gradient += offset;
  task.weight += offset;
  if (task.copy) task.copy += offset;
  if (task.master) task.master += start;
  for (char*& state : task.state) {
    if (state) state += task.master ? start * size_of(DType::kFloat32) : offset;
  }
  return task;
}

// Tasks that one kernel serves.
struct UpdateBatch {
  rules::FormulaId formula;
  DType dtype;
  bool master;  // never with kFloat32
  std::vector<UpdateTask> tasks;
};

}  // namespace fastdp
