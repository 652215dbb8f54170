// Launchers for the kernels. Each queues work and returns; the queue's GPU must be current.
//
// Tasks travel as kernel arguments, so there is no staging buffer to guard and nothing to wait for.
#pragma once

#include <cuda_runtime_api.h>

#include <vector>

#include "core/peer_transport.h"
#include "cuda/status.h"

namespace fastdp::cuda {

inline constexpr int kMaxThreads = 256;

// Per multiprocessor, of the update kernel: enough loads in flight to saturate memory, and enough
// registers not to spill.
inline constexpr int kResidentBlocks = 3;

struct Queue {
  cudaStream_t stream;
  StopFlags flags;
  int threads;  // per block: a power of two, from 4 to kMaxThreads
};

// update.cu

void launch_count(const Queue& queue, const std::vector<CountTask>& tasks);
void launch_update(const Queue& queue, const UpdateBatch& batch);

// sum.cu

// Doubles of device memory that launch_sum_squares needs.
extern const int64_t kSquaresScratch;

void launch_sum(const Queue& queue, DType dtype, const std::vector<SumTask>& tasks);
void launch_sum_squares(const Queue& queue, DType dtype, const std::vector<SquaresTask>& tasks,
                        double* scratch);
void launch_checksum(const Queue& queue, const std::vector<ChecksumTask>& tasks);

// codec.cu

void launch_transcode(const Queue& queue, const CodecBatch& batch);

// control.cu. Copies are kernels too, so that they stop with the rest: a failed rank no longer
// waits, and must not run ahead and overwrite a report that another rank has yet to read.

void launch_copy(const Queue& queue, const std::vector<CopyTask>& tasks);
void launch_upload(const Queue& queue, void* to, const void* host, int64_t bytes);
void launch_keys(const Queue& queue, const KeysTask& task);
void launch_compare(const Queue& queue, const Board& board, int64_t words, uint64_t explanation);
void launch_find_difference(const Queue& queue, const Board& board, int64_t words,
                            Finding* finding);
// Halts the device if the host has said stop, and tells the host that the stream has got here.
void launch_marker(const Queue& queue, uint64_t number);
// Raises our counter, and waits for the other ranks'.
void launch_barrier(const Queue& queue, const Barrier& barrier, Counter counter);

// CUDA loads a kernel at its first launch and may wait for running kernels to do so. If those spin
// for another rank, that is a deadlock. So each file's kernels are loaded at the start.
void load_update_kernels();
void load_sum_kernels();
void load_codec_kernels();
void load_control_kernels();

}  // namespace fastdp::cuda
