// The small kernels that move reports, compare them, and keep the ranks in step.
#include "cuda/barrier.cuh"
#include "cuda/elements.cuh"

namespace fastdp::cuda {
namespace {

struct CopyArguments {
  Alarm alarm;
  char* to;
  const char* from;
  int64_t bytes;
};

__global__ void copy_kernel(const __grid_constant__ CopyArguments arguments) {
  if (*arguments.alarm.halted) return;
  const int64_t threads = blockDim.x;
  const Share share{blockIdx.x * threads + threadIdx.x, gridDim.x * threads};
  const auto copy_run = [&](int64_t i, auto lanes) {
    Run<char, decltype(lanes)::value> run{};
    if (arguments.from) run.load(arguments.from, i);
    run.store(arguments.to, i);
  };
  for_each_run<kVectorBytes>(share, arguments.bytes, aligned(arguments.to, arguments.from),
                             copy_run);
}

struct UploadArguments {
  Alarm alarm;
  char* to;
  int bytes;
  char data[1024];
};

__global__ void upload_kernel(const __grid_constant__ UploadArguments arguments) {
  if (*arguments.alarm.halted) return;
  for (int i = threadIdx.x; i < arguments.bytes; i += blockDim.x) {
    arguments.to[i] = arguments.data[i];
  }
}

struct CompareArguments {
  Alarm alarm;
  Board board;
  int64_t words;
  uint64_t explanation;
};

__global__ void compare_kernel(const __grid_constant__ CompareArguments arguments) {
  const Board& board = arguments.board;
  const auto first_unlike_rank = [&](int64_t word) {
    for (int rank = 1; rank < board.ranks; ++rank) {
      if (board.words[rank * board.words_per_rank + word] != board.words[word]) return rank;
    }
    return 0;
  };
  bool unlike = false;
  for (int64_t word = threadIdx.x; word < arguments.words; word += blockDim.x) {
    unlike |= first_unlike_rank(word) != 0;
  }
  if (!__syncthreads_or(unlike) || threadIdx.x != 0) return;
  // Training is over, so one thread may take its time to find the lowest.
  int64_t word = 0;
  while (first_unlike_rank(word) == 0) ++word;
  const int rank = first_unlike_rank(word);
  fail(arguments.alarm, Verdict::kDiffer, arguments.explanation,
       {word, rank, board.words[word], board.words[rank * board.words_per_rank + word]});
}

struct CheckpointArguments {
  Alarm alarm;
  uint64_t number;
};

__global__ void checkpoint_kernel(const __grid_constant__ CheckpointArguments arguments) {
  if (threadIdx.x != 0) return;
  halt_if_stopped(arguments.alarm);
  // Release: a host that sees this and then says stop has not halted the work that follows.
  across_system(arguments.alarm.status->checkpoint)
      .store(arguments.number, ::cuda::memory_order_release);
}

struct BarrierArguments {
  Alarm alarm;
  Barrier barrier;
  Counter counter;
};

__global__ void signal_kernel(const __grid_constant__ BarrierArguments arguments) {
  signal(arguments.alarm, arguments.barrier, arguments.counter);
}

__global__ void await_kernel(const __grid_constant__ BarrierArguments arguments) {
  await(arguments.alarm, arguments.barrier, arguments.counter);
}

}  // namespace

void launch_copy(const Queue& queue, void* to, const void* from, int64_t bytes) {
  if (bytes == 0) return;
  const int64_t blocks = std::min<int64_t>(bytes / (kVectorBytes * queue.threads) + 1, kMaxSlices);
  launch("launching a copy", copy_kernel, queue, static_cast<int>(blocks),
         {queue.alarm, static_cast<char*>(to), static_cast<const char*>(from), bytes});
}

void launch_upload(const Queue& queue, void* to, const void* host, int64_t bytes) {
  UploadArguments arguments{queue.alarm, nullptr, 0, {}};
  for (int64_t done = 0; done < bytes; done += arguments.bytes) {
    arguments.to = static_cast<char*>(to) + done;
    arguments.bytes = static_cast<int>(std::min<int64_t>(bytes - done, sizeof arguments.data));
    memcpy(arguments.data, static_cast<const char*>(host) + done, arguments.bytes);
    launch("launching an upload", upload_kernel, queue, 1, arguments);
  }
}

void launch_compare(const Queue& queue, const Board& board, int64_t words, uint64_t explanation) {
  launch("launching a comparison", compare_kernel, queue, 1,
         {queue.alarm, board, words, explanation});
}

void launch_checkpoint(const Queue& queue, uint64_t number) {
  launch("launching a checkpoint", checkpoint_kernel, queue, 1, {queue.alarm, number});
}

void launch_signal(const Queue& queue, const Barrier& barrier, Counter counter) {
  launch("launching a signal", signal_kernel, queue, 1, {queue.alarm, barrier, counter});
}

void launch_await(const Queue& queue, const Barrier& barrier, Counter counter) {
  launch("launching a wait", await_kernel, queue, 1, {queue.alarm, barrier, counter});
}

void load_control_kernels() {
  load(copy_kernel);
  load(upload_kernel);
  load(compare_kernel);
  load(checkpoint_kernel);
  load(signal_kernel);
  load(await_kernel);
}

}  // namespace fastdp::cuda
