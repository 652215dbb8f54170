// Stand-ins for a GPU, the CUDA runtime and NCCL, so that csrc/cuda runs unchanged on a CPU.
//
// They show wrong arithmetic, indices and ordering. They cannot show a wrong memory scope, a fault
// in real IPC or NCCL, or anything about speed.
#pragma once

#include <cuda_runtime_api.h>

#include <atomic>
#include <functional>

namespace emulation {

// What a test may change, while no stream is busy.
struct Settings {
  std::atomic<int> threads_per_block{4};
  std::atomic<int> gpu_refusing_ipc{-1};
  std::atomic<int> gpu_with_dead_ipc{-1};  // its mappings open, but reach nobody's memory
  std::atomic<int> network_delay_us{0};    // an abort loses what is still on its way
  std::atomic<cudaStream_t> capturing{nullptr};
};
inline Settings settings;

// By this thread so far: calls that can wait for the GPU, and kernel launches.
inline thread_local int blocking_calls = 0;
inline thread_local int launches = 0;

// Allocations, mappings, streams, events and communicators that have not been released.
inline std::atomic<int> live_objects{0};

// Runs `work` on the stream's thread, in order and after a random delay. The stream's GPU must be
// current, as it must for a real launch.
void enqueue(cudaStream_t stream, std::function<void()> work);
void launch(cudaStream_t stream, unsigned blocks, unsigned threads, std::function<void()> kernel);

// blocks.cpp

// Runs one block on this thread, with a fiber for each of its CUDA threads.
void run_block(unsigned block, unsigned blocks, unsigned threads,
               const std::function<void()>& kernel);
// From a fiber: waits for the block, and returns how many of its threads voted.
unsigned synchronize_block(bool vote);
// From a fiber: lets the others run.
void yield_thread();

}  // namespace emulation

extern thread_local uint3 threadIdx, blockIdx, blockDim, gridDim;
