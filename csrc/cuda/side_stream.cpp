#include "cuda/side_stream.h"

#include <algorithm>
#include <cstring>

#include "cuda/background.h"
#include "cuda/runtime.h"

namespace fastdp::cuda {
namespace {

// Memory is usually free again when its last owner's destructor returns.
constexpr Seconds kReleaseWait{0.5};

}  // namespace

SideStream::SideStream(int gpu) : gpu_(gpu) {
  // A bucket should leave as soon as it is full, not after the backward kernels queued before it.
  int lowest = 0, highest = 0;
  require(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "cudaDeviceGetStreamPriorityRange");
  // Non-blocking, or it would take turns with the legacy default stream, which is torch's.
  require(cudaStreamCreateWithPriority(&stream_, cudaStreamNonBlocking, highest),
          "cudaStreamCreateWithPriority");
  require(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming), "cudaEventCreateWithFlags");
  prepare_background();
}

SideStream::~SideStream() {
  in_background(gpu_, kReleaseWait, [stream = stream_, event = event_] {
    cudaEventDestroy(event);
    cudaStreamDestroy(stream);
    return true;
  });
}

// A wait refers to the record that preceded it, so the one event can be recorded again at once.
void SideStream::order(cudaStream_t from, cudaStream_t to) {
  require(cudaEventRecord(event_, from), "cudaEventRecord");
  require(cudaStreamWaitEvent(to, event_, 0), "cudaStreamWaitEvent");
}

Buffer SideStream::allocate(int64_t bytes, std::function<bool()> may_free,
                            const std::function<void()>& make_room) {
  void* data = nullptr;
  const size_t size = std::max<int64_t>(bytes, 1);  // an empty buffer needs an address too
  cudaError_t result = cudaMalloc(&data, size);
  if (result == cudaErrorMemoryAllocation && make_room) {
    cudaGetLastError();  // or the next launch would report it
    make_room();
    result = cudaMalloc(&data, size);
  }
  require(result, text("cudaMalloc of ", size, " bytes").c_str());
  const auto release = [self = shared_from_this(), may_free](char* start) {
    // Nobody waits for other ranks here: they may keep their model for as long as they like.
    const bool held = may_free && !may_free();
    in_background(self->gpu_, held ? Seconds{0} : kReleaseWait, [self, may_free, start] {
      if (!self->is_idle() || (may_free && !may_free())) return false;
      cudaFree(start);  // waits for the caller's streams, which may still be reading the weights
      return true;
    });
  };
  const Buffer buffer{{static_cast<char*>(data), release}, bytes, gpu_};
  require(cudaMemsetAsync(data, 0, size, stream_), "cudaMemsetAsync");
  return buffer;
}

Buffer SideStream::allocate_mapped(int64_t bytes) {
  void* data = nullptr;
  require(cudaHostAlloc(&data, bytes, cudaHostAllocMapped | cudaHostAllocPortable),
          "cudaHostAlloc");
  std::memset(data, 0, bytes);
  const auto release = [self = shared_from_this()](char* start) {
    self->when_idle([start] { cudaFreeHost(start); });
  };
  return {{static_cast<char*>(data), release}, bytes};
}

void SideStream::when_idle(std::function<void()> release) noexcept {
  in_background(gpu_, kReleaseWait, [self = shared_from_this(), release = std::move(release)] {
    if (!self->is_idle()) return false;
    release();
    return true;
  });
}

}  // namespace fastdp::cuda
