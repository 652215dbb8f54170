// Times the `peer` transport's update on one GPU, for each size of grid. The other ranks' arenas
// are in this GPU's own memory, so this shows how many blocks fill that, and nothing about links.
#include "core/hyper.h"
#include "cuda/gpu_ranks.h"
#include "cuda/tests.h"

namespace fastdp::test {
namespace {

constexpr int64_t kElements = kSimulated ? 1 << 10 : 1 << 24;
constexpr int64_t kArrayBytes = kElements * sizeof(float);
constexpr int kRepeats = 20;

template <class T>
Buffer uploaded(Device& device, const std::vector<T>& values) {
  const Buffer buffer = device.allocate(values.size() * sizeof(T));
  device.upload(buffer.at(0), values.data(), buffer.bytes);
  return buffer;
}

void time_grids(cuda::CudaDevice& gpu, int ranks) {
  const Buffer inbox = gpu.allocate(ranks * kArrayBytes), states = gpu.allocate(2 * kArrayBytes);
  const Buffer weights = gpu.allocate(ranks * kArrayBytes);
  std::vector<int64_t> distances;
  for (int other = 1; other < ranks; ++other) distances.push_back(other * kArrayBytes);
  const Buffer offsets = uploaded(gpu, distances);

  // A barrier of this rank alone, so that the kernel's ending is part of the time.
  const Buffer counters = gpu.allocate(kCounters * sizeof(uint64_t));
  const Buffer table = uploaded(gpu, std::vector{counters.as<uint64_t>()});
  const Buffer words = gpu.allocate(2 * sizeof(uint32_t));
  const cuda::Barrier alone{
      table.as<uint64_t*>(), words.as<uint32_t>(), words.as<uint32_t>() + 1, 0, 1, 1, 0, 0};

  const Hyper adam{Rule::kAdam, 1e-3, 0.01, 0.9, 0.999, 0, 1e-8};
  const UpdateTask task{{inbox.at(0), kArrayBytes, ranks},
                        weights.at(0),
                        nullptr,
                        {states.at(0), states.at(kArrayBytes)},
                        kElements,
                        adam.scalars(1),
                        0};
  const UpdateBatch batch{adam.formula(), DType::kFloat32, false, true, {task}};

  for (const double per_multiprocessor : {0.5, 1.0, 2.0, 3.0, 6.0, 12.0}) {
    const int blocks = static_cast<int>(per_multiprocessor * gpu.multiprocessors());
    const cuda::Replication replication{{offsets.as<int64_t>(), ranks - 1}, alone, true, blocks};
    const auto seconds_for = [&](int repeats) {
      const auto start = std::chrono::steady_clock::now();
      for (int i = 0; i < repeats; ++i) launch_update(gpu.queue(), batch, &replication);
      cuda::require(cudaStreamSynchronize(gpu.queue().stream), "cudaStreamSynchronize");
      return Seconds(std::chrono::steady_clock::now() - start).count();
    };
    seconds_for(3);
    // Reads each source, the weight and two moments. Writes the moments and each replica.
    const double bytes = (2.0 * ranks + 5) * kArrayBytes * kRepeats;
    std::printf("{\"ranks\": %d, \"blocks\": %d, \"is_default\": %s, \"gb_per_s\": %.4g}\n", ranks,
                blocks, per_multiprocessor == cuda::kResidentBlocks ? "true" : "false",
                bytes / seconds_for(kRepeats) / 1e9);
    std::fflush(stdout);
  }
  gpu.check();
}

}  // namespace

void time_peer_grid() {
  const auto gpu = cuda::CudaDevice::from(cuda::make_device(gpu_of(0), Group{}));
  const cuda::OnGpu on(gpu->gpu());
  for (const int ranks : {2, 8}) time_grids(*gpu, ranks);
}

}  // namespace fastdp::test
