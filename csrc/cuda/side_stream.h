// The stream that all of fastdp's work on a GPU runs on, and the memory that this work uses.
#pragma once

#include <cuda_runtime_api.h>

#include <functional>
#include <memory>

#include "core/device.h"

namespace fastdp::cuda {

// Memory keeps its stream alive, and is freed only after the stream's work. Unless a call says
// otherwise, the stream's GPU must be current.
class SideStream : public std::enable_shared_from_this<SideStream> {
 public:
  explicit SideStream(int gpu);
  ~SideStream();

  int gpu() const { return gpu_; }
  cudaStream_t get() const { return stream_; }
  // Also true if the stream has failed, since nothing runs on it then.
  bool is_idle() const { return cudaStreamQuery(stream_) != cudaErrorNotReady; }

  // Orders the later work of `to` after the present work of `from`. One call at a time.
  void order(cudaStream_t from, cudaStream_t to);

  // Device memory, to be zeroed by the stream. It is not freed until `may_free`, if given, is true.
  // If the GPU is full, `make_room` runs before a second try.
  Buffer allocate(int64_t bytes, std::function<bool()> may_free = nullptr,
                  const std::function<void()>& make_room = nullptr);
  // Zeroed host memory that kernels reach at the same address.
  Buffer allocate_mapped(int64_t bytes);

  // For destructors, whichever GPU is current: in_background, once the stream is idle.
  void when_idle(std::function<void()> release) noexcept;

 private:
  int gpu_;
  cudaStream_t stream_ = nullptr;
  cudaEvent_t event_ = nullptr;
};

}  // namespace fastdp::cuda
