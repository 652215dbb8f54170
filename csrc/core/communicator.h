// A collective library, such as NCCL or Gloo.
#pragma once

#include <string>
#include <vector>

#include "core/device.h"
#include "core/forecast.h"

namespace fastdp {

struct Transfer {
  Collective collective;
  DType dtype;  // kByte unless it sums gradients
  Buffer data;
  Subgroup subgroup = {};

  TransferShape shape() const { return {collective, dtype, data.bytes, subgroup}; }
};

// What goes to one other rank, and where as many bytes from it go.
struct Exchange {
  int rank;
  Buffer sent, received;
};

// In-place collectives on device memory. Each starts after the device's work so far, and the
// device's work after wait() sees its result. Where `data` has parts, they are equal in size
// and in rank order.
class Communicator {
 public:
  virtual ~Communicator() = default;
  // Collective: readies the library for transfers of these shapes. Their memory is all zeros.
  virtual void warm_up(const std::vector<Transfer>&) {}
  // Allreduces for reports: the maximum of 64-bit integers, and the sum of doubles.
  virtual void maximum(const Buffer& data) = 0;
  virtual void total(const Buffer& data) = 0;
  // Sums. The other ranks' parts are left undefined.
  virtual void reduce_scatter(const Buffer& data, DType dtype) = 0;
  virtual void all_reduce(const Buffer& data, DType dtype) = 0;
  virtual void all_gather(const Buffer& data) = 0;
  virtual void all_to_all(const std::vector<Exchange>& exchanges) = 0;
  // From rank 0.
  virtual void broadcast(const Buffer& data) = 0;
  virtual void wait() = 0;
  // Needs to wait only for the oldest collective that has not been waited for.
  virtual void wait_for_oldest() { wait(); }
  virtual void abort(const std::string& reason) noexcept = 0;

  // Every transport over this communicator adds to one sequence of collectives.

  // Returns the transfer's number in that sequence, counting from 1.
  uint64_t start(const Transfer& transfer);
  void wait_for(uint64_t number);
  Forecast forecast;

 private:
  uint64_t started_ = 0, finished_ = 0;
};

}  // namespace fastdp
