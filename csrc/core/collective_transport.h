// The transport over a collective library: reduce-scatter, update, all-gather; or allreduce,
// update.
#pragma once

#include <memory>

#include "core/forecast.h"
#include "core/transport.h"

namespace fastdp {

// In-place collectives on device memory. Each starts after the device's work so far, and the
// device's work after wait() sees its result. Where `data` has parts, they are equal in size
// and in rank order.
class Communicator {
 public:
  virtual ~Communicator() = default;
  // Collective: readies the library for the plan's buckets. Both arenas are all zeros.
  virtual void warm_up(const Plan&, const Buffer& /*gradients*/, const Buffer& /*weights*/) {}
  // Sums. The other ranks' parts are left undefined.
  virtual void reduce_scatter(const Buffer& data, DType dtype) = 0;
  virtual void all_reduce(const Buffer& data, DType dtype) = 0;
  virtual void all_gather(const Buffer& data) = 0;
  // From rank 0.
  virtual void broadcast(const Buffer& data) = 0;
  virtual void wait() = 0;
  // Needs to wait only for the oldest collective that has not been waited for.
  virtual void wait_for_oldest() { wait(); }
  virtual void abort(const std::string& reason) noexcept = 0;

  // Here because every transport over this communicator adds to one sequence of operations.
  Forecast forecast;
};

std::shared_ptr<Transport> make_collective_transport(std::shared_ptr<Device> device,
                                                     const Plan& plan, int rank,
                                                     std::shared_ptr<Communicator> communicator);

}  // namespace fastdp
