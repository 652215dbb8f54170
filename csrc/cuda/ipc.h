// GPU memory that every rank of one machine maps, through CUDA IPC.
#pragma once

#include <memory>
#include <vector>

#include "cuda/cuda_device.h"
#include "cuda/local_ranks.h"

namespace fastdp::cuda {

// Collective: each rank allocates zeroed memory and gets every rank's, in rank order. Throws
// UnavailableError on every rank if any cannot. Ours is freed only when no other rank maps it.
std::vector<Buffer> share_by_ipc(CudaDevice& device, const Group& group,
                                 const std::shared_ptr<LocalRanks>& local_ranks, int64_t bytes);

// Collective. Drivers can grant access that does not work, so every rank writes to the first
// 8 * group.size bytes of every arena and reads them all back. Leaves them zero. Throws as above.
void test_access(CudaDevice& device, const Group& group, const std::vector<Buffer>& arenas);

}  // namespace fastdp::cuda
