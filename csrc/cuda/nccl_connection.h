// The handle of an NCCL communicator, which the training thread, the watchdog and the threads that
// open and close it all use.
#pragma once

#include <functional>
#include <mutex>
#include <optional>
#include <vector>

#include "cuda/nccl_api.h"
#include "cuda/watchdog.h"

namespace fastdp::cuda {

// Calls return no result once the handle has been aborted or closed.
class NcclConnection final : public Link {
 public:
  using Call = std::function<nccl::Result(nccl::Comm*, cudaStream_t)>;

  explicit NcclConnection(int gpu) : gpu_(gpu) {}

  // Collective. `config` has the bytes of an ncclConfig_t. Unless that says otherwise, this blocks
  // until every rank has called it.
  std::optional<nccl::Result> open(const nccl::UniqueId& id, int ranks, int rank,
                                   std::string config);
  // Makes the calls as one group.
  std::optional<nccl::Result> launch(const std::vector<Call>& calls, cudaStream_t stream);
  std::optional<nccl::Result> state();
  // With the stream idle: sends what NCCL still holds, then frees everything.
  void close();

  std::string poll() override;
  void abort(const std::string& reason) noexcept override;

 private:
  std::optional<nccl::Result> state_while_locked();
  nccl::Comm* take();

  int gpu_;
  std::mutex in_nccl_;  // NCCL allows one thread at a time
  std::atomic<nccl::Comm*> comm_{nullptr};
  std::atomic<bool> ended_{false};
};

}  // namespace fastdp::cuda
