// The codec's kernel. Four neighbouring threads share a block, and each has four of its columns.
#include "core/codec_task.h"
#include "cuda/elements.cuh"

namespace fastdp::cuda {
namespace {

constexpr int kColumnsPerThread = 4;
constexpr int kThreadsPerBlock = rules::kBlockColumns / kColumnsPerThread;
constexpr int64_t kElementsPerThread = 2 * rules::kBlockRows * kColumnsPerThread;

struct CodecArguments {
  StopFlags flags;
  const uint64_t* key;
  Table<CodecTask> table;
};

// See rules/codec.h and core/codec_task.h for the members.
struct ColumnWorker {
  using Floats = float;
  using Ints = int32_t;
  using Words = uint32_t;
  static constexpr int kVectors = kColumnsPerThread;
  using Values = float[rules::kBlockRows][kVectors];

  static __device__ uint32_t columns(int v) {
    return threadIdx.x % kThreadsPerBlock * kColumnsPerThread + v;
  }
  static __device__ int32_t bits_of(float x) { return __float_as_int(x); }
  static __device__ float from_bits(uint32_t bits) { return __uint_as_float(bits); }
  static __device__ int32_t truncated(float x) { return static_cast<int32_t>(x); }
  static __device__ float to_floats(int32_t x) { return static_cast<float>(x); }

  // The four always come here together. The rest of their warp may have run out of blocks.
  static __device__ uint32_t largest(int32_t x) {
    const unsigned mask = 0xfu << threadIdx.x % 32 / kThreadsPerBlock * kThreadsPerBlock;
    for (int distance = 1; distance < kThreadsPerBlock; distance *= 2) {
      const int32_t theirs = __shfl_xor_sync(mask, x, distance);
      x = theirs > x ? theirs : x;
    }
    return x;
  }

  template <class T>
  static __device__ void load(const char* array, int count, Values& values) {
    if (count == kBlockCount && aligned(array)) {
#pragma unroll
      for (int row = 0; row < rules::kBlockRows; ++row) {
        Run<T, kVectors> run;
        run.load(array, row * rules::kBlockColumns + columns(0));
        for (int v = 0; v < kVectors; ++v) values[row][v] = run.get(v);
      }
      return;
    }
#pragma unroll
    for (int i = 0; i < rules::kBlockRows * kVectors; ++i) {
      const int row = i / kVectors, at = row * rules::kBlockColumns + columns(i % kVectors);
      values[row][i % kVectors] = at < count ? widen(reinterpret_cast<const T*>(array)[at]) : 0.0f;
    }
  }

  template <class T>
  static __device__ void store(char* array, int count, const Values& values) {
    if (count == kBlockCount && aligned(array)) {
#pragma unroll
      for (int row = 0; row < rules::kBlockRows; ++row) {
        Run<T, kVectors> run;
        for (int v = 0; v < kVectors; ++v) run.set(v, values[row][v]);
        run.store(array, row * rules::kBlockColumns + columns(0));
      }
      return;
    }
#pragma unroll
    for (int i = 0; i < rules::kBlockRows * kVectors; ++i) {
      const int row = i / kVectors, at = row * rules::kBlockColumns + columns(i % kVectors);
      if (at < count) reinterpret_cast<T*>(array)[at] = narrow<T>(values[row][i % kVectors]);
    }
  }

  template <class Column>
  static __device__ void load_codes(const char* array, uint32_t (&codes)[kVectors]) {
    Run<Column, kVectors> run;
    run.load(array, columns(0));
    for (int v = 0; v < kVectors; ++v) codes[v] = run.elements[v];
  }

  template <class Column>
  static __device__ void store_codes(char* array, const uint32_t (&codes)[kVectors]) {
    Run<Column, kVectors> run;
    for (int v = 0; v < kVectors; ++v) run.elements[v] = codes[v];
    run.store(array, columns(0));
  }

  static __device__ void store_scale(uint16_t* to, uint16_t scale) {
    if (columns(0) == 0) *to = scale;
  }
};

template <CodecForm kForm, class T, int kBits>
__global__ void __launch_bounds__(kMaxThreads)
    codec_kernel(const __grid_constant__ CodecArguments arguments) {
  if (*arguments.flags.halted) return;
  const int index = arguments.table.task_of(blockIdx.x);
  const CodecTask& task = arguments.table.tasks[index];
  const ThreadPosition position = arguments.table.position_in(index, blockIdx.x);
  const uint32_t key = key_of(task, arguments.key);
#pragma unroll 1
  for (int64_t block = position.thread / kThreadsPerBlock; block * kBlockCount < task.count;
       block += position.threads / kThreadsPerBlock) {
    const int64_t left = task.count - block * kBlockCount;
    transcode_block<kForm, T, kBits, ColumnWorker>(task, key, block,
                                                   left < kBlockCount ? left : kBlockCount);
  }
}

using CodecKernel = void (*)(CodecArguments);

CodecKernel kernel_for(CodecForm form, DType dtype, int bits) {
  return visit_codec(form, dtype, bits, [](auto known, auto element, auto width) -> CodecKernel {
    return codec_kernel<decltype(known)::value, decltype(element), decltype(width)::value>;
  });
}

}  // namespace

void launch_transcode(const Queue& queue, const CodecBatch& batch) {
  const CodecKernel kernel = kernel_for(batch.form, batch.dtype, batch.bits);
  CodecArguments arguments{queue.flags, batch.key, {}};
  for_each_table(
      queue, batch.tasks, &CodecTask::count, kElementsPerThread, kMaxSlices, arguments.table,
      [&] { launch("launching the codec", kernel, queue, arguments.table.slices(), arguments); });
}

void load_codec_kernels() {
  for (const CodecForm form : {CodecForm::kEncode, CodecForm::kSum, CodecForm::kDecode}) {
    for (const DType dtype : {DType::kFloat32, DType::kBFloat16, DType::kFloat16}) {
      for (const int bits : {4, 8}) load(kernel_for(form, dtype, bits));
    }
  }
}

}  // namespace fastdp::cuda
