// The kernels that add: packing and unpacking, sums of squares, and checksums.
#include "cuda/barrier.cuh"
#include "cuda/elements.cuh"

namespace fastdp::cuda {
namespace {

// Enough for one large task to keep the memory busy. Fixed, so a norm is the same on every GPU.
constexpr int kMaxReducedSlices = 1024;

template <class Task>
struct Arguments {
  StopFlags flags;
  Table<Task> table;
};

struct SquaresArguments : Arguments<SquaresTask> {
  double* partials;  // one per slice
};

__device__ float factor_of(const Sources& from) {
  return from.pending ? from.scale * *from.pending : from.scale;
}

// Adds the sources to `value` in rank order.
template <class T, int N>
__device__ void add_sources(const Sources& from, int64_t index, float (&value)[N]) {
  // An addition waits for its load, so several loads are issued before the first addition.
  constexpr int kLoadsInFlight = 4;
#pragma unroll 1
  for (int first = 0; first < from.count; first += kLoadsInFlight) {
    Run<T, N> runs[kLoadsInFlight]{};
#pragma unroll
    for (int k = 0; k < kLoadsInFlight; ++k) {
      if (first + k < from.count) runs[k].load(from.array(first + k), index);
    }
#pragma unroll
    for (int k = 0; k < kLoadsInFlight; ++k) {
      if (first + k >= from.count) break;
      for (int lane = 0; lane < N; ++lane) value[lane] += runs[k].get(lane);
    }
  }
}

// The sources' sum, times `factor`.
template <class T, int N>
__device__ void load_value(const Sources& from, float factor, int64_t index, float (&value)[N]) {
  // Adding to -0 changes no value, not even another -0.
  for (int lane = 0; lane < N; ++lane) value[lane] = from.count > 0 ? -0.0f : 0.0f;
  visit_stored<T>(from.compression,
                  [&](auto stored) { add_sources<decltype(stored)>(from, index, value); });
  for (int lane = 0; lane < N; ++lane) value[lane] *= factor;
}

// For a whole block, once per kernel. Adds in a fixed tree; thread 0 gets the total.
template <class T>
__device__ T block_sum(T value) {
  __shared__ T values[kMaxThreads];
  values[threadIdx.x] = value;
  for (unsigned half = blockDim.x / 2; half > 0; half /= 2) {
    __syncthreads();  // the upper half has been written
    if (threadIdx.x < half) values[threadIdx.x] = value += values[threadIdx.x + half];
  }
  return value;
}

template <class T>
__global__ void __launch_bounds__(kMaxThreads)
    sum_kernel(const __grid_constant__ Arguments<SumTask> arguments) {
  if (is_halted(arguments.flags)) return;  // on a caller's stream, it may be set at this moment
  const int index = arguments.table.task_of(blockIdx.x);
  const SumTask& task = arguments.table.tasks[index];
  const float factor = factor_of(task.from), keep = task.keep ? *task.keep : 0.0f;
  const auto sum_run = [&](int64_t i, auto lanes) {
    constexpr int N = decltype(lanes)::value;
    visit_stored<T>(task.compression, [&](auto to) {
      Run<decltype(to), N> run{};
      float values[N];
      if (task.keep) run.load(task.to, i);
      load_value<T>(task.from, factor, i, values);
      for (int lane = 0; lane < N; ++lane) {
        run.set(lane, task.keep ? keep * run.get(lane) + values[lane] : values[lane]);
      }
      run.store(task.to, i);
    });
  };
  for_each_run<kLanes<T>>(arguments.table.position_in(index, blockIdx.x), task.count,
                          aligned(task.from.first, task.from.stride, task.from.own, task.to),
                          sum_run);
}

template <class T>
__global__ void __launch_bounds__(kMaxThreads)
    square_kernel(const __grid_constant__ SquaresArguments arguments) {
  if (*arguments.flags.halted) return;
  const int index = arguments.table.task_of(blockIdx.x);
  const SquaresTask& task = arguments.table.tasks[index];
  double sum = 0;
  const auto square_run = [&](int64_t i, auto lanes) {
    Run<T, decltype(lanes)::value> run;
    run.load(task.data, i);
    for (int lane = 0; lane < decltype(lanes)::value; ++lane) {
      // A float's square is exact in double, so fusing changes no bit and halves the fp64 work.
      const double value = run.get(lane);
      sum = fma(value, value, sum);
    }
  };
  for_each_run<kLanes<T>>(arguments.table.position_in(index, blockIdx.x), task.count,
                          aligned(task.data), square_run);
  sum = block_sum(sum);
  if (threadIdx.x == 0) arguments.partials[blockIdx.x] = sum;
}

// A block per task. A second pass, since atomic additions would come in a new order every time.
__global__ void __launch_bounds__(kMaxThreads)
    total_kernel(const __grid_constant__ SquaresArguments arguments) {
  if (*arguments.flags.halted) return;
  const int* slices = arguments.table.first_slice + blockIdx.x;
  double sum = 0;
  for (int slice = slices[0] + threadIdx.x; slice < slices[1]; slice += blockDim.x) {
    sum += arguments.partials[slice];
  }
  sum = block_sum(sum);
  if (threadIdx.x == 0) *arguments.table.tasks[blockIdx.x].out = sum;
}

__global__ void __launch_bounds__(kMaxThreads)
    checksum_kernel(const __grid_constant__ Arguments<ChecksumTask> arguments) {
  if (*arguments.flags.halted) return;
  const int index = arguments.table.task_of(blockIdx.x);
  const ChecksumTask& task = arguments.table.tasks[index];
  uint64_t sum = 0;
  const auto add_run = [&](int64_t byte, auto lanes) {
    if constexpr (decltype(lanes)::value == 1) {
      if (byte % 4 != 0) return;  // the thread with a word's first byte takes all of it
      uint32_t word = 0;
      for (int k = 0; k < 4 && byte + k < task.bytes; ++k) {
        word |= uint32_t{static_cast<uint8_t>(task.data[byte + k])} << 8 * k;
      }
      sum += checksum_term<uint32_t>(word, byte / 4);
    } else {
      Run<uint32_t, kLanes<uint32_t>> words;
      words.load(task.data, byte / 4);
      for (int lane = 0; lane < kLanes<uint32_t>; ++lane) {
        sum += checksum_term<uint32_t>(words.elements[lane], byte / 4 + lane);
      }
    }
  };
  for_each_run<kVectorBytes>(arguments.table.position_in(index, blockIdx.x), task.bytes,
                             aligned(task.data), add_run);
  sum = block_sum(sum);
  // Integers, so the order does not matter.
  if (threadIdx.x == 0) atomicAdd(reinterpret_cast<unsigned long long*>(task.out), sum);
}

auto sum_kernel_for(DType dtype) {
  return visit_dtype(dtype, [](auto element) -> void (*)(Arguments<SumTask>) {
    return sum_kernel<decltype(element)>;
  });
}

auto square_kernel_for(DType dtype) {
  return visit_dtype(dtype, [](auto element) -> void (*)(SquaresArguments) {
    return square_kernel<decltype(element)>;
  });
}

}  // namespace

const int64_t kSquaresScratch = int64_t{Table<SquaresTask>::kCapacity} * kMaxReducedSlices;

void launch_sum(const Queue& queue, DType dtype, const std::vector<SumTask>& tasks) {
  Arguments<SumTask> arguments{queue.flags, {}};
  for_each_table(queue, tasks, &SumTask::count, kBytesPerThread / size_of(dtype), kMaxSlices,
                 arguments.table, [&] {
                   launch("launching a pack", sum_kernel_for(dtype), queue,
                          arguments.table.slices(), arguments);
                 });
}

void launch_sum_squares(const Queue& queue, DType dtype, const std::vector<SquaresTask>& tasks,
                        double* scratch) {
  SquaresArguments arguments{{queue.flags, {}}, scratch};
  for_each_table(queue, tasks, &SquaresTask::count, kBytesPerThread / size_of(dtype),
                 kMaxReducedSlices, arguments.table, [&] {
                   launch("launching a norm", square_kernel_for(dtype), queue,
                          arguments.table.slices(), arguments);
                   launch("launching a norm", total_kernel, queue, arguments.table.size, arguments);
                 });
}

void launch_checksum(const Queue& queue, const std::vector<ChecksumTask>& tasks) {
  Arguments<ChecksumTask> arguments{queue.flags, {}};
  for_each_table(queue, tasks, &ChecksumTask::bytes, 4 * kBytesPerThread, kMaxReducedSlices,
                 arguments.table, [&] {
                   launch("launching a checksum", checksum_kernel, queue, arguments.table.slices(),
                          arguments);
                 });
}

void load_sum_kernels() {
  for (const DType dtype : {DType::kFloat32, DType::kBFloat16, DType::kFloat16}) {
    load(sum_kernel_for(dtype));
    load(square_kernel_for(dtype));
  }
  load(total_kernel);
  load(checksum_kernel);
}

}  // namespace fastdp::cuda
