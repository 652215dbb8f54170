// Ranks that are threads of one process: on simulated GPUs, or all on one real GPU.
#pragma once

#include <condition_variable>
#include <mutex>

#include "cuda/backend.h"
#include "cuda/gpu_peer_transport.h"
#include "cuda/runtime.h"
#include "native/check.h"

namespace fastdp::test {

#ifdef FASTDP_SIMULATED
inline constexpr bool kSimulated = true;
#else
inline constexpr bool kSimulated = false;
#endif

// Simulated ranks each get a GPU that is not the current one, so a call that forgets to switch
// fails.
inline int gpu_of(int rank) { return kSimulated ? rank + 1 : 0; }

// Ends a test that needs hardware, with the status that CTest reads as skipped.
inline void skip_without_gpu() {
  if constexpr (!kSimulated) {
    int gpus = 0;
    const cudaError_t result = cudaGetDeviceCount(&gpus);
    if (result == cudaSuccess && gpus > 0) return;
    std::printf("skipped: no GPU (%s)\n", cudaGetErrorString(result));
    std::exit(77);
  }
}

// Calls body(group) on a thread per rank.
inline void run_ranks(int ranks, Seconds timeout, const std::function<void(const Group&)>& body) {
  std::mutex mutex;
  std::condition_variable changed;
  std::vector<std::vector<std::string>> sent(ranks);
  on_each_rank(ranks, [&](int rank) {
    const auto all_gather = [&, rank](const std::string& ours) {
      std::unique_lock lock(mutex);
      const size_t turn = sent[rank].size();
      sent[rank].push_back(ours);
      changed.notify_all();
      std::vector<std::string> all;
      for (const auto& theirs : sent) {
        changed.wait(lock, [&] { return theirs.size() > turn; });
        all.push_back(theirs[turn]);
      }
      return all;
    };
    body({rank, ranks, timeout, all_gather});
  });
}

// On one real GPU, allocating or freeing waits for other ranks' kernels, which may be waiting for
// ours. So ranks meet after they have set up and before they tear down.
inline void meet(const Group& group) { group.all_gather(""); }

enum class Way { kNccl, kPeer };

inline const char* name_of(Way way) { return way == Way::kNccl ? "nccl" : "peer"; }

// Real NCCL and real IPC both refuse two ranks in one process.
inline std::vector<Way> ways() {
  return kSimulated ? std::vector{Way::kNccl, Way::kPeer} : std::vector{Way::kPeer};
}

inline std::shared_ptr<Transport> connect(Way way, const std::shared_ptr<Device>& device,
                                          const Plan& plan, const Group& group) {
  if (way == Way::kNccl) {
    return make_collective_transport(device, plan, group.rank,
                                     cuda::make_nccl_communicator(device, group));
  }
  if (kSimulated) return cuda::make_peer_transport(device, plan, group);
  const auto share = [&](int64_t bytes) {
    const Buffer ours = device->allocate(bytes);
    std::vector<Buffer> all;
    for (const std::string& address : group.all_gather(text(reinterpret_cast<uintptr_t>(&ours)))) {
      all.push_back(*reinterpret_cast<const Buffer*>(std::stoull(address)));
    }
    meet(group);
    return all;
  };
  return cuda::make_gpu_peer_transport(cuda::CudaDevice::from(device), plan, group,
                                       std::make_shared<cuda::LocalRanks>(group), share);
}

// One of the script's streams. The default one stands for torch's.
class CallerStream {
 public:
  CallerStream(int gpu, bool is_default) : gpu_(gpu) {
    const cuda::OnGpu on(gpu_);
    if (!is_default) ok(cudaStreamCreateWithPriority(&stream_, cudaStreamNonBlocking, 0));
  }
  CallerStream(const CallerStream&) = delete;
  ~CallerStream() {
    wait();
    if (stream_) cudaStreamDestroy(stream_);
  }

  Stream handle() const { return reinterpret_cast<Stream>(stream_); }

  void copy(void* to, const void* from, int64_t bytes) const {
    const cuda::OnGpu on(gpu_);
    ok(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_));
  }
  void poison(const Buffer& buffer) const {
    const cuda::OnGpu on(gpu_);
    ok(cudaMemsetAsync(buffer.at(0), 0xff, buffer.bytes, stream_));
  }
  void wait() const {
    const cuda::OnGpu on(gpu_);
    ok(cudaStreamSynchronize(stream_));
  }
  std::string read(const Buffer& buffer) const {
    std::string bytes(buffer.bytes, '\0');
    copy(bytes.data(), buffer.at(0), buffer.bytes);
    wait();
    return bytes;
  }

 private:
  static void ok(cudaError_t result) { cuda::require(result, "a call of the test's"); }

  int gpu_;
  cudaStream_t stream_ = nullptr;
};

}  // namespace fastdp::test
