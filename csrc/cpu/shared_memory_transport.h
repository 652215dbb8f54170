// The `peer` transport on CPUs: the counters are atomics in shared memory.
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
    // Collective. `threads` must be the same on every rank.
    static Memory make(const Plan& plan, int threads, const ShareMemory& share);

    PeerMemory staging;
    // By rank. The shards are shared, so that one rank can read a gradient alone.
    std::vector<Buffer> shards, controls;
    std::function<bool(int rank)> is_alive = [](int) { return true; };
  };

  SharedMemoryTransport(std::shared_ptr<CpuDevice> device, const Plan& plan, const Group& group,
                        Memory memory);

  OneSided* one_sided() override { return this; }
  void abandon(const std::string& reason) noexcept override;

 protected:
  void meet(Counter counter, uint64_t value) override;
  // The two halves of that.
  virtual void signal(Counter counter, uint64_t value);
  virtual void await(Counter counter, uint64_t value);

 private:
  struct Control;

  void publish_shard() override { signal(Counter::kPublished, ++published_); }
  void await_shards() override { await(Counter::kPublished, published_); }
  const Buffer& shard_of(int rank) const override { return shards_.at(rank); }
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
  std::vector<Buffer> shards_, controls_;
  std::function<bool(int)> is_alive_;
  uint64_t published_ = 0;
};

// Collective. Throws UnavailableError on every rank unless all can share memory.
std::shared_ptr<Transport> make_shared_memory_transport(std::shared_ptr<CpuDevice> device,
                                                        const Plan& plan, const Group& group);

}  // namespace fastdp::cpu
