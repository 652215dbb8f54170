// The small kernels that move reports, compare them, and keep the ranks in step.
#include "cuda/barrier.cuh"
#include "cuda/elements.cuh"

namespace fastdp::cuda {
namespace {

struct CopyArguments {
  StopFlags flags;
  char* to;
  const char* from;
  int64_t bytes;
};

__global__ void copy_kernel(const __grid_constant__ CopyArguments arguments) {
  if (*arguments.flags.halted) return;
  const int64_t threads = blockDim.x;
  const ThreadPosition position{blockIdx.x * threads + threadIdx.x, gridDim.x * threads};
  const auto copy_run = [&](int64_t i, auto lanes) {
    Run<char, decltype(lanes)::value> run{};
    if (arguments.from) run.load(arguments.from, i);
    run.store(arguments.to, i);
  };
  for_each_run<kVectorBytes>(position, arguments.bytes, aligned(arguments.to, arguments.from),
                             copy_run);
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

struct CompareArguments {
  StopFlags flags;
  Board board;
  int64_t words;
  uint64_t explanation;
};

__global__ void compare_kernel(const __grid_constant__ CompareArguments arguments) {
  const Board& board = arguments.board;
  const auto first_differing_rank = [&](int64_t word) {
    for (int rank = 1; rank < board.ranks; ++rank) {
      if (board.words[rank * board.words_per_rank + word] != board.words[word]) return rank;
    }
    return 0;
  };
  bool differs = false;
  for (int64_t word = threadIdx.x; word < arguments.words; word += blockDim.x) {
    differs |= first_differing_rank(word) != 0;
  }
  if (!__syncthreads_or(differs) || threadIdx.x != 0) return;
  // Training is over, so one thread may take its time to find the lowest.
  int64_t word = 0;
  while (first_differing_rank(word) == 0) ++word;
  const int rank = first_differing_rank(word);
  fail(arguments.flags, Fault::kDiffer, arguments.explanation,
       {word, rank, board.words[word], board.words[rank * board.words_per_rank + word]});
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

__global__ void signal_kernel(const __grid_constant__ BarrierArguments arguments) {
  signal(arguments.flags, arguments.barrier, arguments.counter);
}

__global__ void await_kernel(const __grid_constant__ BarrierArguments arguments) {
  await(arguments.flags, arguments.barrier, arguments.counter);
}

__global__ void barrier_kernel(const __grid_constant__ BarrierArguments arguments) {
  signal(arguments.flags, arguments.barrier, arguments.counter);
  await(arguments.flags, arguments.barrier, arguments.counter);
}

}  // namespace

void launch_copy(const Queue& queue, void* to, const void* from, int64_t bytes) {
  if (bytes == 0) return;
  const int64_t blocks = std::min<int64_t>(bytes / (kVectorBytes * queue.threads) + 1, kMaxSlices);
  launch("launching a copy", copy_kernel, queue, static_cast<int>(blocks),
         {queue.flags, static_cast<char*>(to), static_cast<const char*>(from), bytes});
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

void launch_compare(const Queue& queue, const Board& board, int64_t words, uint64_t explanation) {
  launch("launching a comparison", compare_kernel, queue, 1,
         {queue.flags, board, words, explanation});
}

void launch_marker(const Queue& queue, uint64_t number) {
  launch("launching a marker", marker_kernel, queue, 1, {queue.flags, number});
}

void launch_signal(const Queue& queue, const Barrier& barrier, Counter counter) {
  launch("launching a signal", signal_kernel, queue, 1, {queue.flags, barrier, counter});
}

void launch_await(const Queue& queue, const Barrier& barrier, Counter counter) {
  launch("launching a wait", await_kernel, queue, 1, {queue.flags, barrier, counter});
}

void launch_barrier(const Queue& queue, const Barrier& barrier, Counter counter) {
  launch("launching a barrier", barrier_kernel, queue, 1, {queue.flags, barrier, counter});
}

void load_control_kernels() {
  load(copy_kernel);
  load(upload_kernel);
  load(compare_kernel);
  load(marker_kernel);
  load(signal_kernel);
  load(await_kernel);
  load(barrier_kernel);
}

}  // namespace fastdp::cuda
