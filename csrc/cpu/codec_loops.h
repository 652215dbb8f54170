// The codec's loops, for any instruction set. See lanes.h for what `Isa` supplies.
#pragma once

#include "core/codec_task.h"
#include "cpu/lanes.h"

namespace fastdp::cpu {

// One thread has a whole block. See rules/codec.h and core/codec_task.h for the members.
template <class Isa>
struct BlockWorker {
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;
  using Ints = decltype(Words{} < Words{});
  static constexpr int kLanes = Isa::kLanes, kVectors = rules::kBlockColumns / kLanes;
  using Values = Floats[rules::kBlockRows][kVectors];

  static FASTDP_INLINE Words columns(int v) {
    Words result;
    FASTDP_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) result[lane] = v * kLanes + lane;
    return result;
  }
  static FASTDP_INLINE Ints bits_of(Floats x) { return (Ints)x; }
  static FASTDP_INLINE float from_bits(uint32_t bits) { return ((Floats)(Words{} + bits))[0]; }
  static FASTDP_INLINE Ints truncated(Floats x) { return __builtin_convertvector(x, Ints); }
  static FASTDP_INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
  static FASTDP_INLINE uint32_t largest(Ints x) { return Isa::largest((Words)x); }

  // Calls body(vector, index, lanes in use), with a constant count for a whole block.
  template <class Vectors, class Body>
  static FASTDP_INLINE void for_each_vector(Vectors& values, int count, Body body) {
    FASTDP_UNROLL
    for (int i = 0; i < kBlockCount; i += kLanes) {
      const int left = count - i, lanes = left > kLanes ? kLanes : left < 0 ? 0 : left;
      body(values[i / rules::kBlockColumns][i / kLanes % kVectors], i, lanes);
    }
  }

  template <class T>
  static FASTDP_INLINE void load(const char* array, int count, Values& values) {
    for_each_vector(values, count, [&](Floats& value, int i, int lanes) FASTDP_INLINE_LAMBDA {
      if (i * sizeof(T) % kLineBytes == 0) Access<Isa, T>::fetch_ahead(array, i);
      value = Access<Isa, T>::load(array, i, lanes).v;
    });
  }

  template <class T>
  static FASTDP_INLINE void store(char* array, int count, const Values& values) {
    for_each_vector(values, count, [&](Floats value, int i, int lanes) FASTDP_INLINE_LAMBDA {
      if (i * sizeof(T) % kLineBytes == 0) Access<Isa, T>::fetch_ahead(array, i);
      Access<Isa, T>::store(array, i, lanes, value);
    });
  }

  template <class Column>
  static FASTDP_INLINE void load_codes(const char* array, Words (&codes)[kVectors]) {
    Access<Isa, Column>::fetch_ahead(array, 0);
    for (int v = 0; v < kVectors; ++v) {
      const auto bits = Access<Isa, Column>::load_bits(array, v * kLanes, kLanes);
      if constexpr (sizeof(Column) == 4) {
        codes[v] = bits;
      } else {
        codes[v] = Isa::extend(bits);
      }
    }
  }

  template <class Column>
  static FASTDP_INLINE void store_codes(char* array, const Words (&codes)[kVectors]) {
    Access<Isa, Column>::fetch_ahead(array, 0);
    for (int v = 0; v < kVectors; ++v) {
      if constexpr (sizeof(Column) == 4) {
        Access<Isa, Column>::store_bits(array, v * kLanes, kLanes, codes[v]);
      } else {
        Access<Isa, Column>::store_bits(array, v * kLanes, kLanes, Isa::shorten(codes[v]));
      }
    }
  }

  static FASTDP_INLINE void store_scale(uint16_t* to, uint16_t scale) { *to = scale; }

 private:
  static constexpr int kLineBytes = 64;
};

template <class Isa>
struct CodecLoops {
  // The task is taken by value: the compiler then knows that no store can change it.
  template <CodecForm kForm, class T, int kBits>
  static void loop(const CodecTask task, uint32_t key) {
    const int64_t whole = task.count / kBlockCount;
    for (int64_t block = 0; block < whole; ++block) {
      transcode_block<kForm, T, kBits, BlockWorker<Isa>>(task, key, block, kBlockCount);
    }
    if (const int rest = task.count % kBlockCount) {
      transcode_block<kForm, T, kBits, BlockWorker<Isa>>(task, key, whole, rest);
    }
  }

  static void transcode(const CodecBatch& batch, const CodecTask& task) {
    visit_codec(batch.form, batch.dtype, batch.bits, [&](auto form, auto element, auto bits) {
      loop<decltype(form)::value, decltype(element), decltype(bits)::value>(
          task, key_of(task, batch.key));
    });
  }
};

}  // namespace fastdp::cpu
