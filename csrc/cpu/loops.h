// The kernels' loops, for any instruction set. See lanes.h for what `Isa` supplies.
//
// Tasks are taken by value: the compiler then knows that no store can change them.
#pragma once

#include "cpu/codec_loops.h"
#include "cpu/kernels.h"
#include "cpu/lanes.h"

namespace fastdp::cpu {

template <class Isa>
struct Loops {
  using Vector = Lanes<Isa>;
  static constexpr int kLanes = Isa::kLanes;
  // With narrow vectors the instructions set the pace, so two share the hints and branches.
  static constexpr int kRunVectors = kLanes < 16 ? 2 : 1;
  static constexpr int64_t kTile = 256;  // elements

  // Calls body(index, vectors, lanes in use), where `vectors` is a constant. The tail runs the same
  // code as the rest, on padded vectors.
  template <class Body>
  static FASTDP_INLINE void for_each_run(int64_t start, int64_t count, Body body) {
    int64_t i = start;
    for (; i + kRunVectors * kLanes <= count; i += kRunVectors * kLanes) {
      body(i, std::integral_constant<int, kRunVectors>{}, kLanes);
    }
    for (; i < count; i += kLanes) {
      body(i, std::integral_constant<int, 1>{}, count - i < kLanes ? count - i : kLanes);
    }
  }

  static FASTDP_INLINE bool can_stream(const char* to) {
    return reinterpret_cast<uintptr_t>(to) % sizeof(Vector) == 0;
  }

  static void copy(const CopyTask& task) {
    const auto [from, to, bytes, bypasses_cache] = task;
    if (!from) return static_cast<void>(__builtin_memset(to, 0, bytes));
    int64_t done = 0;
    if (bypasses_cache && can_stream(to)) {
      for (; done + int64_t{sizeof(Vector)} <= bytes; done += sizeof(Vector)) {
        Access<Isa, float>::fetch_ahead(from + done, 0);
        Isa::stream(reinterpret_cast<float*>(to + done),
                    Access<Isa, float>::load(from + done, 0, kLanes).v);
      }
      Isa::fence();
    }
    __builtin_memcpy(to + done, from + done, bytes - done);
  }

  // kSources is from.count, or -1 for any. The usual counts then keep their arrays in registers.
  template <class Stored, class To, int kSources>
  static void sum(const SumTask task) {
    using Terms = Access<Isa, Stored>;
    using Results = Access<Isa, To>;
    const Sources& from = task.from;
    const int sources = kSources < 0 ? from.count : kSources;
    const float factor = from.pending ? from.scale * *from.pending : from.scale;
    const float keep = task.keep ? *task.keep : 0.0f;
    const bool streaming =
        std::is_same_v<To, float> && task.bypasses_cache && !task.keep && can_stream(task.to);
    const char* const arrays[] = {from.array(0), sources > 1 ? from.array(1) : nullptr};
    for_each_run(0, task.count, [&](int64_t i, auto vectors, int n) FASTDP_INLINE_LAMBDA {
      Vector sums[vectors()];
      for (int v = 0; v < vectors(); ++v) sums[v] = 0.0f;
      for (int s = 0; s < sources; ++s) {
        const char* array = kSources < 0 ? from.array(s) : arrays[s];
        Terms::fetch_ahead(array, i);
        for (int v = 0; v < vectors(); ++v) {
          const Vector term = Terms::load(array, i + v * kLanes, n);
          sums[v] = s == 0 ? term : sums[v] + term;
        }
      }
      if (!streaming) Results::fetch_ahead(task.to, i);
      for (int v = 0; v < vectors(); ++v) {
        const int64_t at = i + v * kLanes;
        Vector value = sums[v] * factor;
        if (task.keep) value = keep * Results::load(task.to, at, n) + value;
        if (streaming && n == kLanes) {
          Isa::stream(reinterpret_cast<float*>(task.to) + at, value.v);
        } else {
          Results::store(task.to, at, n, value);
        }
      }
    });
    if (streaming) Isa::fence();
  }

  // Element i always goes to partial sum i % 16, so the result does not depend on kLanes.
  template <class T>
  static double sum_squares(const SquaresTask task) {
    constexpr int kPartials = 16;
    using Elements = Access<Isa, T>;
    using Doubles = typename Isa::Doubles;
    constexpr int kHalf = kLanes / 2;
    Doubles partials[kPartials / kHalf] = {};
    int64_t i = 0;
    for (; i + kPartials <= task.count; i += kPartials) {
      Elements::fetch_ahead(task.data, i);
      for (int first = 0; first < kPartials; first += kLanes) {
        const Vector value = Elements::load(task.data, i + first, kLanes);
        const Doubles low = Isa::low_doubles(value.v), high = Isa::high_doubles(value.v);
        partials[first / kHalf] += low * low;
        partials[first / kHalf + 1] += high * high;
      }
    }
    double result = 0;
    for (int k = 0; k < kPartials; ++k) result += partials[k / kHalf][k % kHalf];
    for (; i < task.count; ++i) {
      const double value = Elements::load(task.data, i, 1).v[0];
      result += value * value;
    }
    return result;
  }

  static uint64_t checksum(const ChecksumTask& task, int64_t first_word) {
    using Words = typename Isa::Words;
    using Pairs = typename Isa::Pairs;
    const auto [data, bytes, out] = task;
    Words indices;
    for (int lane = 0; lane < kLanes; ++lane) indices[lane] = first_word + lane;
    // Each pair of terms is added as one number, high << 32 | low, and the highs again by
    // themselves.
    Pairs pairs{}, highs{};
    int64_t i = 0;
    for (; 4 * (i + kLanes) <= bytes; i += kLanes, indices += kLanes) {
      Access<Isa, float>::fetch_ahead(data, i);
      const Pairs terms =
          (Pairs)keyed_hash(Access<Isa, float>::load_bits(data, i, kLanes), indices);
      pairs += terms;
      highs += terms >> 32;
    }
    uint64_t result = 0;
    for (int k = 0; k < kLanes / 2; ++k) result += pairs[k] - (highs[k] << 32) + highs[k];
    for (; 4 * i < bytes; ++i) {
      uint32_t word = 0;
      __builtin_memcpy(&word, data + 4 * i, bytes - 4 * i < 4 ? bytes - 4 * i : 4);
      result += keyed_hash<uint32_t>(word, first_word + i);
    }
    return result;
  }

  // Without masters bf16 has so few bytes that the instructions set the pace. Returns how many
  // elements it has updated: all but a tail.
  template <class Formula>
  static FASTDP_INLINE int64_t update_interleaved(const UpdateTask& task, float factor) {
    using Elements = Interleaved<Isa>;
    using Hints = Access<Isa, BFloat16>;
    int64_t i = 0;
    for (; i + 2 * kLanes <= task.count; i += 2 * kLanes) {
      Hints::fetch_ahead(task.gradient, i);
      Hints::fetch_ahead(task.weight, i);
      for (int k = 0; k < Formula::kStates; ++k) Hints::fetch_ahead(task.state[k], i);
      Vector w[2], h[2][kMaxStates];
#pragma GCC unroll 2
      for (int odd = 0; odd < 2; ++odd) {
        for (int k = 0; k < Formula::kStates; ++k)
          h[odd][k] = Elements::load(task.state[k], i, odd);
        w[odd] = rules::updated<Formula>(task.scalars, Elements::load(task.weight, i, odd),
                                         Elements::load(task.gradient, i, odd) * factor, h[odd]);
      }
      for (int k = 0; k < Formula::kStates; ++k) {
        Elements::store(task.state[k], i, Elements::narrow(h[0][k], h[1][k]));
      }
      const auto weights = Elements::narrow(w[0], w[1]);
      Elements::store(task.weight, i, weights);
      if (!task.copy) continue;
      Hints::fetch_ahead(task.copy, i);
      Elements::store(task.copy, i, weights);
    }
    return i;
  }

  // Whether all these masters lie less than half a step from their bf16 weights, and so round to
  // them.
  static FASTDP_INLINE bool are_near(const char* weights, const char* masters, int64_t start,
                                     int64_t end) {
    using Words = typename Isa::Words;
    constexpr uint32_t kNearest = 0x7fff;
    Words farthest{};
    for (int64_t i = start; i < end; i += kLanes) {
      const Words distance = Access<Isa, float>::load_bits(masters, i, kLanes) -
                             (Words)Access<Isa, BFloat16>::load(weights, i, kLanes).v + kNearest;
      farthest = distance > farthest ? distance : farthest;
    }
    return Isa::largest((Words)(farthest > 2 * kNearest) & 1) == 0;
  }

  // With masters too the instructions set the pace. So a tile is checked at once, and rounded after
  // it has been updated. Returns where it has stopped: at the tail, or at a tile
  // in which a weight may have been written.
  template <class Formula>
  static FASTDP_INLINE int64_t update_masters(const UpdateTask& task, float factor, int64_t start) {
    using Weights = Access<Isa, BFloat16>;
    using Floats = Access<Isa, float>;
    char* const master = reinterpret_cast<char*>(task.master);
    for (; start + kTile <= task.count && are_near(task.weight, master, start, start + kTile);
         start += kTile) {
      for (int64_t i = start; i < start + kTile; i += kLanes) {
        Weights::fetch_ahead(task.gradient, i);
        Weights::fetch_ahead(task.weight, i);
        Floats::fetch_ahead(master, i);
        Vector h[kMaxStates];
        for (int k = 0; k < Formula::kStates; ++k) {
          Floats::fetch_ahead(task.state[k], i);
          h[k] = Floats::load(task.state[k], i, kLanes);
        }
        const Vector gradient = Weights::load(task.gradient, i, kLanes) * factor;
        const Vector w =
            rules::updated<Formula>(task.scalars, Floats::load(master, i, kLanes), gradient, h);
        Floats::store(master, i, kLanes, w);
        for (int k = 0; k < Formula::kStates; ++k) Floats::store(task.state[k], i, kLanes, h[k]);
      }
      for (int64_t i = start; i < start + kTile; i += kLanes) {
        const auto bits = Weights::narrow(Floats::load(master, i, kLanes));
        Weights::store_bits(task.weight, i, kLanes, bits);
        if (task.copy) Weights::store_bits(task.copy, i, kLanes, bits);
      }
    }
    return start;
  }

  // Scales the gradient, decays, applies the rule, and writes the weight and its copy.
  template <class Formula, class Weight, class State>
  static void update(UpdateTask task) {
    using Weights = Access<Isa, Weight>;
    using States = Access<Isa, State>;
    constexpr bool kMaster = !std::is_same_v<Weight, State>;
    char* const master = reinterpret_cast<char*>(task.master);
    if (is_skipped(task)) return;
    task.scalars = scalars_of(task);
    const float factor = task.pending ? *task.pending : 1.0f;
    const auto update_run = [&](int64_t i, auto vectors, int n) FASTDP_INLINE_LAMBDA {
      Weights::fetch_ahead(task.weight, i);
      if constexpr (kMaster) States::fetch_ahead(master, i);
      for (int k = 0; k < Formula::kStates; ++k) States::fetch_ahead(task.state[k], i);
      Weights::fetch_ahead(task.gradient, i);
      constexpr int kVectors = decltype(vectors)::value;
      Vector gradients[kVectors];
      for (int v = 0; v < kVectors; ++v)
        gradients[v] = Weights::load(task.gradient, i + v * kLanes, n);
      typename Weights::Bits results[kVectors];
#pragma GCC unroll 2
      for (int v = 0; v < kVectors; ++v) {
        const int64_t at = i + v * kLanes;
        Vector w = Weights::load(task.weight, at, n);
        if constexpr (kMaster) {
          const Vector precise = States::load(master, at, n);
          w = Weights::rounded(precise) == w.v ? precise.v : w.v;
        }
        Vector h[kMaxStates];
        for (int k = 0; k < Formula::kStates; ++k) h[k] = States::load(task.state[k], at, n);

        w = rules::updated<Formula>(task.scalars, w, gradients[v] * factor, h);

        for (int k = 0; k < Formula::kStates; ++k) States::store(task.state[k], at, n, h[k]);
        if constexpr (kMaster) States::store(master, at, n, w);
        results[v] = Weights::narrow(w);
        Weights::store_bits(task.weight, at, n, results[v]);
      }
      if (!task.copy) return;
      Weights::fetch_ahead(task.copy, i);
      for (int v = 0; v < kVectors; ++v)
        Weights::store_bits(task.copy, i + v * kLanes, n, results[v]);
    };
    int64_t done = 0;
    if constexpr (std::is_same_v<State, BFloat16>) done = update_interleaved<Formula>(task, factor);
    while (done < task.count) {
      int64_t end = task.count;
      if constexpr (kMaster && std::is_same_v<Weight, BFloat16>) {
        done = update_masters<Formula>(task, factor, done);
        if (done + kTile < end) end = done + kTile;
      }
      for_each_run(done, end, update_run);
      done = end;
    }
    if (!task.stores_gradient) return;
    char* const gradient = const_cast<char*>(task.gradient);
    sum<Weight, Weight, 1>({{gradient, 0, 1, factor}, gradient, nullptr, task.count});
  }

  template <class Stored, class To>
  static void sum_any(const SumTask& task) {
    if constexpr (std::is_same_v<Stored, To>) {
      if (task.from.count == 1) return sum<Stored, To, 1>(task);
      if (task.from.count == 2) return sum<Stored, To, 2>(task);
    }
    sum<Stored, To, -1>(task);
  }

  static constexpr Kernels table(const char* name) {
    return {
        name,
        copy,
        [](DType dtype, const SumTask& task) {
          visit_dtype(stored_as(dtype, task.from.compression), [&](auto stored) {
            visit_dtype(stored_as(dtype, task.compression),
                        [&](auto to) { sum_any<decltype(stored), decltype(to)>(task); });
          });
        },
        [](DType dtype, const SquaresTask& task) {
          return visit_dtype(dtype,
                             [&](auto element) { return sum_squares<decltype(element)>(task); });
        },
        checksum,
        [](rules::FormulaId id, DType dtype, bool master, const UpdateTask& task) {
          rules::visit_formula(id, [&](auto formula) {
            visit_precision(dtype, master, [&](auto weight, auto state) {
              update<decltype(formula), decltype(weight), decltype(state)>(task);
            });
          });
        },
        CodecLoops<Isa>::transcode,
    };
  }
};

}  // namespace fastdp::cpu
