#include "cuda/gpu_peer_transport.h"

#include <algorithm>
#include <utility>

#include "cuda/backend.h"
#include "cuda/ipc.h"
#include "cuda/runtime.h"

namespace fastdp::cuda {
namespace {

// Large enough that a round's launches cost little beside its bytes.
constexpr int64_t kChunkBytes = 16 << 20;

// Tells our kernels which ranks have left, and the other ranks when we do. Leaving is no failure
// in itself: only a kernel knows whether it is still waiting for that rank.
class PeerLink final : public Link {
 public:
  PeerLink(std::shared_ptr<LocalRanks> local_ranks, Buffer gone)
      : local_ranks_(std::move(local_ranks)), gone_(std::move(gone)) {}

  std::string poll() override {
    for (int rank = 0; rank < gone_.bytes / int64_t{sizeof(uint32_t)}; ++rank) {
      // Release: a kernel that sees this sees whatever that rank signalled before it left.
      if (local_ranks_->has_left(rank)) __atomic_store_n(gone() + rank, 1, __ATOMIC_RELEASE);
    }
    return "";
  }

  void abort(const std::string& reason) noexcept override { local_ranks_->leave(reason); }

  uint32_t* gone() const { return gone_.as<uint32_t>(); }

 private:
  std::shared_ptr<LocalRanks> local_ranks_;
  Buffer gone_;
};

// It may outlive the group, whose callbacks it must not hold.
Explain explain_barrier(std::shared_ptr<LocalRanks> local_ranks, int rank, Seconds timeout) {
  return std::make_shared<Explain::element_type>([=](const Difference& awaited) {
    if (awaited.value == static_cast<uint64_t>(Fault::kGone)) {
      return local_ranks->explain_departure(awaited.rank);
    }
    const char* action = awaited_action(static_cast<Counter>(awaited.word));
    return gave_up(rank, timeout, text("rank ", awaited.rank, " ", action));
  });
}

class GpuPeerTransport final : public PeerTransport {
 public:
  GpuPeerTransport(std::shared_ptr<CudaDevice> device, const Plan& plan, const Group& group,
                   std::shared_ptr<LocalRanks> local_ranks, std::vector<Buffer> counters,
                   PeerMemory memory, Buffer shard)
      : PeerTransport(device, plan, group.rank, std::move(memory), std::move(shard)),
        gpu_(std::move(device)),
        counters_(std::move(counters)),
        addresses_(gpu_->allocate(group.size * sizeof(uint64_t*))),
        explain_(explain_barrier(local_ranks, group.rank, group.timeout)),
        link_(std::make_shared<PeerLink>(local_ranks,
                                         gpu_->allocate_mapped(group.size * sizeof(uint32_t)))) {
    std::vector<uint64_t*> addresses;
    for (const Buffer& buffer : counters_) addresses.push_back(buffer.as<uint64_t>());
    gpu_->upload(addresses_.at(0), addresses.data(), addresses_.bytes);
    barrier_ = {addresses_.as<uint64_t*>(),
                link_->gone(),
                group.rank,
                group.size,
                0,
                static_cast<int64_t>(std::min(group.timeout.count(), 1e9) * 1e9),
                gpu_->watchdog()->remember(explain_)};
    gpu_->watchdog()->watch(link_);
  }

  // Our queued kernels may have yet to signal, and still need the watchdog to tell them who has
  // left.
  ~GpuPeerTransport() override {
    gpu_->stream()->when_idle([link = link_, watchdog = gpu_->watchdog()] {
      if (watchdog->has_failed()) watchdog->fail(nullptr);  // so that the others hear the reason
      link->abort("");
    });
  }

  void abandon(const std::string& reason) noexcept override { gpu_->abandon(reason); }

 private:
  void meet(Counter counter, uint64_t value) override {
    const OnGpu on(gpu_->gpu());
    barrier_.value = value;
    launch_barrier(gpu_->queue(), barrier_, counter);
  }

  std::shared_ptr<CudaDevice> gpu_;
  std::vector<Buffer> counters_;
  Buffer addresses_;
  Explain explain_;
  std::shared_ptr<PeerLink> link_;
  Barrier barrier_;
};

}  // namespace

std::shared_ptr<Transport> make_gpu_peer_transport(std::shared_ptr<CudaDevice> device,
                                                   const Plan& plan, const Group& group,
                                                   std::shared_ptr<LocalRanks> local_ranks,
                                                   const ShareMemory& share,
                                                   const Allocate& allocate) {
  const OnGpu on(device->gpu());
  std::vector<Buffer> counters = share(kCounters * group.size * sizeof(uint64_t));
  test_access(*device, group, counters);
  PeerMemory memory = PeerMemory::make(plan, kChunkBytes, share);
  Buffer shard = allocate && plan.shard_bytes > 0 ? allocate(plan.shard_bytes)
                                                  : device->allocate(plan.shard_bytes);
  device->zero(shard.at(0), shard.bytes);
  return std::make_shared<GpuPeerTransport>(device, plan, group, std::move(local_ranks),
                                            std::move(counters), std::move(memory),
                                            std::move(shard));
}

std::shared_ptr<Transport> make_peer_transport(std::shared_ptr<Device> device, const Plan& plan,
                                               const Group& group, const Allocate& allocate) {
  const std::shared_ptr<CudaDevice> gpu = CudaDevice::from(device);
  const auto local_ranks = std::make_shared<LocalRanks>(group);
  const auto share = [&](int64_t bytes) { return share_by_ipc(*gpu, group, local_ranks, bytes); };
  return make_gpu_peer_transport(gpu, plan, group, local_ranks, share, allocate);
}

}  // namespace fastdp::cuda
