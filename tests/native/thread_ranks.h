// CPU ranks that are threads of one process, over either kind of transport.
#pragma once

#include "core/collective_transport.h"
#include "core/host_memory.h"
#include "cpu/shared_memory_transport.h"
#include "native/thread_communicator.h"

namespace fastdp::test {

inline cpu::SharedMemoryTransport::Memory memory_for_threads(const Plan& plan) {
  return cpu::SharedMemoryTransport::Memory::make(plan, 1, [&](int64_t bytes) {
    std::vector<Buffer> buffers;
    for (int rank = 0; rank < plan.ranks; ++rank) buffers.push_back(map_private(bytes));
    return buffers;
  });
}

inline Group group_for_thread(int rank, int ranks) {
  Group group;
  group.rank = rank;
  group.size = ranks;
  group.timeout = Seconds(60);
  return group;
}

enum class CpuWay { kPeer, kCollective };
inline constexpr CpuWay kCpuWays[] = {CpuWay::kPeer, CpuWay::kCollective};

struct CpuRank {
  std::shared_ptr<const Plan> plan;
  int rank;
  std::shared_ptr<cpu::CpuDevice> device;
  std::shared_ptr<Transport> transport = nullptr;
  std::shared_ptr<ThreadCommunicator> communicator = nullptr;
};

// Calls body(const CpuRank&) on a thread per rank.
template <class Body>
void on_cpu_ranks(CpuWay way, const std::shared_ptr<const Plan>& plan, Body body,
                  const cpu::Kernels& kernels = cpu::chosen_kernels()) {
  const auto memory = memory_for_threads(*plan);
  ThreadNetwork network(plan->ranks);
  on_each_rank(plan->ranks, [&](int rank) {
    CpuRank self{plan, rank, std::make_shared<cpu::CpuDevice>(kernels)};
    if (way == CpuWay::kPeer) {
      self.transport = std::make_shared<cpu::SharedMemoryTransport>(
          self.device, *plan, group_for_thread(rank, plan->ranks), memory);
    } else {
      self.communicator = std::make_shared<ThreadCommunicator>(network, rank);
      self.transport = make_collective_transport(self.device, *plan, rank, self.communicator);
    }
    body(self);
  });
}

}  // namespace fastdp::test
