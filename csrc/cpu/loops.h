// The kernels' loops, for any instruction set. See lanes.h for what `Isa` supplies.
//
// Tasks are taken by value: the compiler then knows that no store can change them.
#pragma once

#include "cpu/kernels.h"
#include "cpu/lanes.h"

#define FASTDP_INLINE_LAMBDA __attribute__((always_inline))

namespace fastdp::cpu {

template <class Isa>
struct Loops {
  using Vector = Lanes<Isa>;
  static constexpr int kLanes = Isa::kLanes;

  // Calls body(index, lanes in use). The tail runs the same code as the rest, on padded vectors.
  template <class Body>
  static FASTDP_INLINE void for_each_vector(int64_t count, Body body) {
    int64_t i = 0;
    for (; i + kLanes <= count; i += kLanes) body(i, kLanes);
    if (i < count) body(i, static_cast<int>(count - i));
  }

  static FASTDP_INLINE float factor_of(const Sources& from) {
    return from.pending ? from.scale * *from.pending : from.scale;
  }

  template <class Stored, int kVectors>
  static FASTDP_INLINE void add_sources(const Sources& from, int64_t i, int n,
                                        Vector (&sums)[kVectors]) {
    using Elements = Access<Isa, Stored>;
    Elements::fetch_ahead(from.first, i);
    for (int v = 0; v < kVectors; ++v) {
      sums[v] = from.count ? Elements::load(from.first, i + v * kLanes, n) : 0.0f;
    }
    for (int s = 1; s < from.count; ++s) {
      const char* source = from.first + s * from.stride;
      Elements::fetch_ahead(source, i);
      for (int v = 0; v < kVectors; ++v)
        sums[v] = sums[v] + Elements::load(source, i + v * kLanes, n);
    }
  }

  // The sources' sum, for kVectors vectors in a row.
  template <class T, int kVectors>
  static FASTDP_INLINE void totals(const Sources& from, int64_t i, int n,
                                   Vector (&sums)[kVectors]) {
    visit_stored<T>(from.compression, [&](auto stored) FASTDP_INLINE_LAMBDA {
      add_sources<decltype(stored)>(from, i, n, sums);
    });
  }

  template <class T>
  static FASTDP_INLINE Vector total(const Sources& from, int64_t i, int n) {
    Vector sum[1];
    totals<T>(from, i, n, sum);
    return sum[0];
  }

  template <class T, class To>
  static void sum(const SumTask task, bool bypass_cache) {
    using Elements = Access<Isa, To>;
    const float factor = factor_of(task.from), keep = task.keep ? *task.keep : 0.0f;
    const bool streaming = std::is_same_v<To, float> && bypass_cache && !task.keep &&
                           reinterpret_cast<uintptr_t>(task.to) % sizeof(Vector) == 0;
    for_each_vector(task.count, [&](int64_t i, int n) FASTDP_INLINE_LAMBDA {
      Vector value = total<T>(task.from, i, n) * factor;
      if (task.keep) value = keep * Elements::load(task.to, i, n) + value;
      if (streaming && n == kLanes) {
        Isa::stream(reinterpret_cast<float*>(task.to) + i, value.v);
      } else {
        Elements::store(task.to, i, n, value);
      }
    });
    if (streaming) Isa::fence();
  }

  // Element i always goes to partial sum i % 16, so the result does not depend on kLanes.
  template <class T>
  static double sum_squares(const SquaresTask task) {
    constexpr int kPartials = 16;
    using Doubles = typename Isa::Doubles;
    constexpr int kHalf = kLanes / 2;
    Doubles partials[kPartials / kHalf] = {};
    const float factor = factor_of(task.from);
    const auto add = [&](int64_t i, int n, int first) FASTDP_INLINE_LAMBDA {
      const Vector value = total<T>(task.from, i, n) * factor;
      const Doubles low = Isa::low_doubles(value.v), high = Isa::high_doubles(value.v);
      partials[first / kHalf] += low * low;
      partials[first / kHalf + 1] += high * high;
    };
    int64_t i = 0;
    for (; i + kPartials <= task.count; i += kPartials) {
      for (int first = 0; first < kPartials; first += kLanes) add(i + first, kLanes, first);
    }
    double result = 0;
    for (int k = 0; k < kPartials; ++k) result += partials[k / kHalf][k % kHalf];
    for (; i < task.count; ++i) {
      const double value = (total<T>(task.from, i, 1) * factor).v[0];
      result += value * value;
    }
    return result;
  }

  static uint64_t checksum(const ChecksumTask& task, int64_t first_word) {
    const auto term = [&](int64_t index, int64_t bytes) FASTDP_INLINE_LAMBDA {
      uint32_t word = 0;
      __builtin_memcpy(&word, task.data + 4 * index, bytes);
      return checksum_term(word, first_word + index);
    };
    const int64_t words = task.bytes / 4;
    uint64_t result = task.bytes % 4 ? term(words, task.bytes % 4) : 0;
    for (int64_t index = 0; index < words; ++index) result += term(index, 4);
    return result;
  }

  template <class Weight>
  static FASTDP_INLINE bool within_rounding(Vector ours, Vector theirs) {
    const auto size = [](Vector x) FASTDP_INLINE_LAMBDA { return larger(x, 0.0f - x); };
    constexpr float kTolerance = rounding_tolerance(kDTypeOf<Weight>);
    const Vector limit = kTolerance * larger(Vector(kRoundingFloor), size(ours));
    const auto close = (size(ours - theirs).v <= limit.v) | (ours.v == theirs.v);
    return !Isa::any((typename Isa::Words) ~close);
  }

  // Updates kVectors vectors of n lanes from element i. Returns a replica that was unlike, or -1.
  template <class Formula, class Weight, class State, int kVectors>
  static FASTDP_INLINE int update_run(const UpdateTask& task, const Replicas& replicas,
                                      float factor, int64_t i, int n) {
    using Weights = Access<Isa, Weight>;
    using States = Access<Isa, State>;
    using Bits = typename Weights::Bits;
    constexpr bool kMaster = !std::is_same_v<Weight, State>;
    char* const master = reinterpret_cast<char*>(task.master);

    Weights::fetch_ahead(task.weight, i);
    if constexpr (kMaster) States::fetch_ahead(master, i);
    for (int k = 0; k < Formula::kStates; ++k) States::fetch_ahead(task.state[k], i);
    Vector gradients[kVectors];
    totals<Weight>(task.gradient, i, n, gradients);

    Bits before[kVectors], after[kVectors];
#pragma GCC unroll 2
    for (int v = 0; v < kVectors; ++v) {
      const int64_t at = i + v * kLanes;
      before[v] = Weights::load_bits(task.weight, at, n);
      Vector w = Weights::widen(before[v]);
      if constexpr (kMaster) {
        const Vector precise = States::load(master, at, n);
        w = Weights::rounded(precise) == w.v ? precise.v : w.v;
      }
      Vector h[kMaxStates];
      for (int k = 0; k < Formula::kStates; ++k) h[k] = States::load(task.state[k], at, n);

      w = rules::updated<Formula>(task.scalars, w, gradients[v] * factor, h);

      for (int k = 0; k < Formula::kStates; ++k) States::store(task.state[k], at, n, h[k]);
      if constexpr (kMaster) States::store(master, at, n, w);
      after[v] = Weights::narrow(w);
      Weights::store_bits(task.weight, at, n, after[v]);
    }

    int unlike = -1;
    for (int r = 0; r < replicas.count; ++r) {
      // A store fetches the line anyway, so looking at it first costs no memory traffic.
      char* replica = task.weight + replicas.offsets[r];
      Weights::fetch_ahead(replica, i);
      Bits theirs[kVectors], changed{};
#pragma GCC unroll 2
      for (int v = 0; v < kVectors; ++v) {
        theirs[v] = Weights::load_bits(replica, i + v * kLanes, n);
        changed |= theirs[v] ^ before[v];
        Weights::store_bits(replica, i + v * kLanes, n, after[v]);
      }
      if (__builtin_expect(!Isa::any(changed), true)) continue;
#pragma GCC unroll 2
      for (int v = 0; v < kVectors; ++v) {
        if (!within_rounding<Weight>(Weights::widen(before[v]), Weights::widen(theirs[v]))) {
          unlike = r;
        }
      }
    }
    return unlike;
  }

  // The one kernel: sum the sources, scale, decay, update, write the destinations.
  template <class Formula, class Weight, class State>
  static int update(UpdateTask task, const Replicas replicas) {
    task.scalars = scalars_of(task);
    // With narrow vectors the instructions set the pace, so two share the hints and branches.
    constexpr int kVectors = kLanes < 16 ? 2 : 1;
    const float factor = factor_of(task.gradient);
    int unlike = -1;
    int64_t i = 0;
    for (; i + kVectors * kLanes <= task.count; i += kVectors * kLanes) {
      const int found =
          update_run<Formula, Weight, State, kVectors>(task, replicas, factor, i, kLanes);
      if (found >= 0) unlike = found;
    }
    for (; i < task.count; i += kLanes) {
      const int n = task.count - i < kLanes ? task.count - i : kLanes;
      const int found = update_run<Formula, Weight, State, 1>(task, replicas, factor, i, n);
      if (found >= 0) unlike = found;
    }
    return unlike;
  }

  static constexpr Kernels table(const char* name) {
    return {
        name,
        [](DType dtype, const SumTask& task, bool bypass_cache) {
          visit_dtype(dtype, [&](auto element) {
            using T = decltype(element);
            visit_stored<T>(task.compression,
                            [&](auto to) { sum<T, decltype(to)>(task, bypass_cache); });
          });
        },
        [](DType dtype, const SquaresTask& task) {
          return visit_dtype(dtype,
                             [&](auto element) { return sum_squares<decltype(element)>(task); });
        },
        checksum,
        [](rules::FormulaId id, DType dtype, bool master, const UpdateTask& task,
           const Replicas& replicas) {
          return rules::visit_formula(id, [&](auto formula) {
            return visit_precision(dtype, master, [&](auto weight, auto state) {
              return update<decltype(formula), decltype(weight), decltype(state)>(task, replicas);
            });
          });
        },
    };
  }
};

}  // namespace fastdp::cpu
