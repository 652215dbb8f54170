// The `peer` transport on CPUs: the four counters are atomics in shared memory.
#pragma once

#include <atomic>
#include <functional>
#include <memory>

#include "core/peer_transport.h"
#include "cpu/cpu_device.h"

namespace fastdp::cpu {

class SharedMemoryTransport : public PeerTransport, private OneSided {
 public:
  struct Memory {
    PeerArenas arenas;
    std::vector<Buffer> controls;  // control_bytes(plan) each
    std::function<bool(int rank)> is_alive;
  };

  static int64_t control_bytes(const Plan& plan);

  SharedMemoryTransport(std::shared_ptr<CpuDevice> device, const Plan& plan, const Group& group,
                        Memory memory);

  OneSided* one_sided() override { return this; }
  bool compares_replicas() const override { return true; }
  void abandon(const std::string& reason) noexcept override;

 protected:
  void signal(Counter counter, uint64_t value) override;
  void await(Counter counter, uint64_t value) override;
  void update_replicas(const std::vector<const UpdateBatch*>& batches, const Replicas& replicas,
                       uint64_t value) override;

 private:
  struct Control;

  const Buffer& state_of(int rank) const override { return arenas().states.at(rank); }
  void publish_squares(const double* sums, bool weights) override;
  bool fetch_squares(int owner, double* sums, bool weights,
                     std::chrono::steady_clock::time_point deadline) override;

  Control& control(int rank) const;
  char* squares(int rank) const;
  // Why `rank` will never raise its counters again, or "".
  std::string trouble_with(int rank) const;

  std::shared_ptr<CpuDevice> cpu_;
  Group group_;
  int64_t squares_bytes_;
  std::vector<Buffer> controls_;
  std::function<bool(int)> is_alive_;
};

// Collective. Throws UnavailableError on every rank unless all can share memory.
std::shared_ptr<Transport> make_shared_memory_transport(std::shared_ptr<CpuDevice> device,
                                                        const Plan& plan, const Group& group);

}  // namespace fastdp::cpu
