// Stand-ins for a GPU, the CUDA runtime and NCCL, so that csrc/cuda runs unchanged on a CPU. The
// native tests link them, and tests/cuda/simulate preloads them under torch.
//
// They show wrong arithmetic, indices and ordering. They cannot show a wrong memory scope, a fault
// in real IPC or NCCL, or anything about speed.
#pragma once

#include <cuda_runtime_api.h>

#include <atomic>
#include <functional>

namespace simulation {

// Each starts from the environment if that has it: `lag_us` from FASTDP_SIMULATED_LAG_US.
#define FASTDP_SIMULATION_SETTINGS(X)                                                            \
  X(gpus, 8)                                                                                     \
  X(threads_per_block, 4)                                                                        \
  X(lag_us, 0)               /* queued work starts no sooner than this after it was queued */    \
  X(memory_mib, 8192)        /* that a process can get from cudaMalloc */                        \
  X(gpu_without_kernels, -1) /* the build has no code for it */                                  \
  X(gpu_refusing_ipc, -1)    /* it cannot open another's memory */                               \
  X(gpu_with_dead_ipc, -1)   /* its mappings open, but reach nobody's memory */                  \
  X(network_delay_us, 0)     /* of what rank 0 sends. An abort loses what is still on its way */ \
  X(nccl_queue_depth, 1024)  /* with this many unfinished, a blocking launch waits */            \
  X(nccl_reports_lost_ranks, 0) /* 1 as over sockets. Over NVLink, NCCL just waits */

// What a test may change, while no stream is busy.
struct Settings {
  Settings();
#define FASTDP_DECLARE(name, usual) std::atomic<int> name{usual};
  FASTDP_SIMULATION_SETTINGS(FASTDP_DECLARE)
#undef FASTDP_DECLARE
};
extern Settings settings;

// The stream that claims to be capturing a graph, if any.
extern std::atomic<cudaStream_t> capturing_stream;

// By this thread so far: calls that can wait for the GPU, kernel launches, and NCCL's connections.
extern thread_local int blocking_calls, launches, connections;

// By this process so far. A group of NCCL calls is one launch.
struct Totals {
  std::atomic<int> blocking_calls{0}, kernel_launches{0}, nccl_launches{0};
  std::atomic<int> nccl_max_ctas{0};  // the option of the latest communicator, if it had one
};
extern Totals totals;

// Allocations, mappings, streams, events and communicators that have not been released.
extern std::atomic<int> live_objects;

// streams.cpp

// Runs `work` on the stream's thread, in order and after a delay that is partly random.
void enqueue(cudaStream_t stream, std::function<void()> work);
// The stream's GPU must be current, as it must for a real launch.
void launch(cudaStream_t stream, unsigned blocks, unsigned threads, std::function<void()> kernel);
// Ends the process if a word of `arguments` points to memory that torch has written on another
// stream, and `stream` has not waited for that.
void check_order(cudaStream_t stream, const char* kernel, const void* arguments, size_t bytes);

// blocks.cpp

// Runs one block on this thread, with a fiber for each of its CUDA threads.
void run_block(unsigned block, unsigned blocks, unsigned threads,
               const std::function<void()>& kernel);
// From a fiber: waits for the block, and returns how many of its threads voted.
unsigned synchronize_block(bool vote);
void synchronize_shuffle();  // among the block's threads that have not ended
// From a fiber: lets the others run.
void yield_thread();

}  // namespace simulation

extern thread_local uint3 threadIdx, blockIdx, blockDim, gridDim;
