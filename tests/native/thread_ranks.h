// The shared-memory transport's memory, for ranks that are threads of one process.
#pragma once

#include "core/host_memory.h"
#include "cpu/shared_memory_transport.h"

namespace fastdp::test {

inline cpu::SharedMemoryTransport::Memory memory_for_threads(const Plan& plan) {
  const auto share = [&](int64_t bytes) {
    std::vector<Buffer> buffers;
    for (int rank = 0; rank < plan.ranks; ++rank) buffers.push_back(map_private(bytes));
    return buffers;
  };
  return {PeerArenas::make(plan, share), share(cpu::SharedMemoryTransport::control_bytes(plan)),
          [](int) { return true; }};
}

inline Group group_for_thread(int rank, int ranks) {
  Group group;
  group.rank = rank;
  group.size = ranks;
  group.timeout = Seconds(60);
  return group;
}

}  // namespace fastdp::test
