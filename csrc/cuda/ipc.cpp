#include "cuda/ipc.h"

#include "cuda/runtime.h"

namespace fastdp::cuda {
namespace {

// CUDA carves smaller allocations out of shared blocks, and a handle would expose the whole block.
constexpr int64_t kBlockBytes = 2 << 20;

// Runs `body`. If it fails on any rank, all throw.
template <class Body>
void on_all_ranks(const Group& group, Body body) {
  std::string problem;
  try {
    body();
  } catch (const TrainingError& error) {
    problem = text("cannot share GPU memory: ", error.what());
  }
  group.require_none(problem);
}

Buffer import(CudaDevice& device, const std::shared_ptr<LocalRanks>& local_ranks,
              const std::string& exported, int64_t bytes) {
  cudaIpcMemHandle_t handle;
  exported.copy(handle.reserved, sizeof handle.reserved);
  void* data = nullptr;
  require(cudaIpcOpenMemHandle(&data, handle, cudaIpcMemLazyEnablePeerAccess),
          "cudaIpcOpenMemHandle");
  local_ranks->add_imports(1);
  const auto close = [stream = device.stream(), local_ranks](char* start) {
    stream->when_idle([local_ranks, start] {
      cudaIpcCloseMemHandle(start);
      local_ranks->add_imports(-1);  // only now may the owner free it
    });
  };
  return {{static_cast<char*>(data), close}, bytes, device.gpu()};
}

}  // namespace

std::vector<Buffer> share_by_ipc(CudaDevice& device, const Group& group,
                                 const std::shared_ptr<LocalRanks>& local_ranks, int64_t bytes) {
  const OnGpu on(device.gpu());
  std::vector<Buffer> arenas(group.size);
  cudaIpcMemHandle_t handle{};
  on_all_ranks(group, [&] {
    const auto may_free = [local_ranks] { return !local_ranks->others_have_imports(); };
    const int64_t blocks = bytes / kBlockBytes + 1;
    arenas[group.rank] = device.allocate(blocks * kBlockBytes, may_free).slice(0, bytes);
    require(cudaIpcGetMemHandle(&handle, arenas[group.rank].at(0)), "cudaIpcGetMemHandle");
  });
  const auto handles = group.all_gather({handle.reserved, sizeof handle.reserved});
  // Nobody gets past this, and so nobody frees, until every import has been counted.
  on_all_ranks(group, [&] {
    for (int rank = 0; rank < group.size; ++rank) {
      if (rank != group.rank) arenas[rank] = import(device, local_ranks, handles[rank], bytes);
    }
  });
  return arenas;
}

void test_access(CudaDevice& device, const Group& group, const std::vector<Buffer>& arenas) {
  const auto token = [](uint64_t writer, uint64_t holder) { return ~(writer << 32 | holder); };
  const int64_t bytes = group.size * sizeof(uint64_t);
  on_all_ranks(group, [&] {
    for (int holder = 0; holder < group.size; ++holder) {
      const uint64_t word = token(group.rank, holder);
      device.upload(arenas[holder].as<uint64_t>() + group.rank, &word, sizeof word);
    }
    device.finish();
  });
  on_all_ranks(group, [&] {
    const Buffer copy = device.allocate(bytes);
    std::vector<uint64_t> words(group.size);
    for (int holder = 0; holder < group.size; ++holder) {
      device.copy(copy.at(0), arenas[holder].at(0), bytes);  // by a kernel, as in training
      device.download(words.data(), copy.at(0), bytes);
      for (int writer = 0; writer < group.size; ++writer) {
        if (words[writer] == token(writer, holder)) continue;
        throw TrainingError(text("what rank ", writer, " wrote to the GPU of rank ", holder,
                                 " did not read back. An IOMMU or PCIe ACS can cause that."));
      }
    }
  });
  on_all_ranks(group, [&] {
    device.zero(arenas[group.rank].at(0), bytes);
    device.finish();
  });
}

}  // namespace fastdp::cuda
