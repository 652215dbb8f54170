// The `peer` transport on GPUs: kernels raise and await the counters.
#pragma once

#include <memory>

#include "core/collective_transport.h"
#include "cuda/cuda_device.h"
#include "cuda/local_ranks.h"

namespace fastdp::cuda {

// Collective. make_peer_transport is this over CUDA IPC; ranks that are threads of one process
// cannot use IPC, and pass plain pointers.
std::shared_ptr<Transport> make_gpu_peer_transport(std::shared_ptr<CudaDevice> device,
                                                   const Plan& plan, const Group& group,
                                                   std::shared_ptr<LocalRanks> local_ranks,
                                                   const ShareMemory& share,
                                                   const Allocate& allocate = nullptr);

}  // namespace fastdp::cuda
