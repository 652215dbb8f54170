// The transport over a collective library. A replicated bucket is all-reduced in an arena. A
// sharded one is reduce-scattered, and its weights all-gathered, through a ring of staging slots.
#pragma once

#include <memory>

#include "core/communicator.h"
#include "core/transport.h"

namespace fastdp {

// Device memory from elsewhere, such as torch's allocator: aligned to 16 bytes, and with no work
// queued on it. It must not be reused until the device has finished.
using Allocate = std::function<Buffer(int64_t bytes)>;

// The arena, the shard and the staging slots come from `allocate`, if that is given.
std::shared_ptr<Transport> make_collective_transport(std::shared_ptr<Device> device,
                                                     const Plan& plan, int rank,
                                                     std::shared_ptr<Communicator> communicator,
                                                     const Allocate& allocate = nullptr);

}  // namespace fastdp
