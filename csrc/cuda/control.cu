// The small kernels that copy, compare reports, and keep the ranks in step.
#include "cuda/barrier.cuh"
#include "cuda/elements.cuh"

namespace fastdp::cuda {
namespace {

struct CopyArguments {
  StopFlags flags;
  Table<CopyTask, 4000> table;  // most copies are of one report, and a launch sends all of this
};

__global__ void __launch_bounds__(kMaxThreads)
    copy_kernel(const __grid_constant__ CopyArguments arguments) {
  if (*arguments.flags.halted) return;
  const int index = arguments.table.task_of(blockIdx.x);
  const CopyTask& task = arguments.table.tasks[index];
  const auto copy_run = [&](int64_t i, auto lanes) {
    Run<char, decltype(lanes)::value> run{};
    if (task.from) run.load(task.from, i);
    run.store(task.to, i);
  };
  for_each_run<kVectorBytes>(arguments.table.position_in(index, blockIdx.x), task.bytes,
                             aligned(task.to, task.from), copy_run);
}

struct UploadArguments {
  StopFlags flags;
  char* to;
  int bytes;
  char data[1024];
};

__global__ void upload_kernel(const __grid_constant__ UploadArguments arguments) {
  if (*arguments.flags.halted) return;
  for (int i = threadIdx.x; i < arguments.bytes; i += blockDim.x) {
    arguments.to[i] = arguments.data[i];
  }
}

struct KeysArguments {
  StopFlags flags;
  KeysTask task;
};

__global__ void keys_kernel(const __grid_constant__ KeysArguments arguments) {
  if (*arguments.flags.halted) return;
  const KeysTask& task = arguments.task;
  const int64_t count = key_count(task.words, task.flags);
  for (int64_t i = threadIdx.x; i < count; i += blockDim.x) task.keys[i] = key_at(task, i);
}

struct CompareArguments {
  StopFlags flags;
  Board board;
  int64_t words;
  uint64_t explanation;
  Finding* finding;  // if given, a difference goes there and is no failure
};

__global__ void compare_kernel(const __grid_constant__ CompareArguments arguments) {
  const auto& [flags, board, words, explanation, finding] = arguments;
  if (*flags.halted) return;
  bool differs = false;
  for (int64_t word = threadIdx.x; word < words; word += blockDim.x) {
    differs |= difference_in(board, word).rank != 0;
  }
  if (!__syncthreads_or(differs) || threadIdx.x != 0) return;
  if (finding && across_system(finding->found).load(::cuda::memory_order_relaxed)) return;
  // This happens once, so one thread may take its time to find the lowest.
  int64_t word = 0;
  while (difference_in(board, word).rank == 0) ++word;
  if (!finding) return fail(flags, Fault::kDiffer, explanation, difference_in(board, word));
  finding->difference = difference_in(board, word);
  // Release: a host that sees this sees the difference.
  across_system(finding->found).store(1, ::cuda::memory_order_release);
}

struct MarkerArguments {
  StopFlags flags;
  uint64_t number;
};

__global__ void marker_kernel(const __grid_constant__ MarkerArguments arguments) {
  if (threadIdx.x != 0) return;
  halt_if_stopped(arguments.flags);
  // Release: a host that sees this and then says stop has not halted the work that follows.
  across_system(arguments.flags.status->marker)
      .store(arguments.number, ::cuda::memory_order_release);
}

struct BarrierArguments {
  StopFlags flags;
  Barrier barrier;
  Counter counter;
};

// One block does the waiting. Blocks that spun all over the GPU would keep out backward, and any
// NCCL kernel that another rank needs before it can get here.
__global__ void barrier_kernel(const __grid_constant__ BarrierArguments arguments) {
  signal(arguments.flags, arguments.barrier, arguments.counter);
  await(arguments.flags, arguments.barrier, arguments.counter);
}

}  // namespace

void launch_copy(const Queue& queue, const std::vector<CopyTask>& tasks) {
  CopyArguments arguments{queue.flags, {}};
  for_each_table(queue, tasks, &CopyTask::bytes, kBytesPerThread, kMaxSlices, arguments.table, [&] {
    launch("launching a copy", copy_kernel, queue, arguments.table.slices(), arguments);
  });
}

void launch_upload(const Queue& queue, void* to, const void* host, int64_t bytes) {
  UploadArguments arguments{queue.flags, nullptr, 0, {}};
  for (int64_t done = 0; done < bytes; done += arguments.bytes) {
    arguments.to = static_cast<char*>(to) + done;
    arguments.bytes = static_cast<int>(std::min<int64_t>(bytes - done, sizeof arguments.data));
    memcpy(arguments.data, static_cast<const char*>(host) + done, arguments.bytes);
    launch("launching an upload", upload_kernel, queue, 1, arguments);
  }
}

void launch_keys(const Queue& queue, const KeysTask& task) {
  launch("launching a report", keys_kernel, queue, 1, {queue.flags, task});
}

void launch_compare(const Queue& queue, const Board& board, int64_t words, uint64_t explanation) {
  launch("launching a comparison", compare_kernel, queue, 1,
         {queue.flags, board, words, explanation, nullptr});
}

void launch_find_difference(const Queue& queue, const Board& board, int64_t words,
                            Finding* finding) {
  launch("launching a comparison", compare_kernel, queue, 1,
         {queue.flags, board, words, 0, finding});
}

void launch_marker(const Queue& queue, uint64_t number) {
  launch("launching a marker", marker_kernel, queue, 1, {queue.flags, number});
}

void launch_barrier(const Queue& queue, const Barrier& barrier, Counter counter) {
  launch("launching a barrier", barrier_kernel, queue, 1, {queue.flags, barrier, counter});
}

void load_control_kernels() {
  load(copy_kernel);
  load(upload_kernel);
  load(keys_kernel);
  load(compare_kernel);
  load(marker_kernel);
  load(barrier_kernel);
}

}  // namespace fastdp::cuda
