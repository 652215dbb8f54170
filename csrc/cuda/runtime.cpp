#include "cuda/runtime.h"

#include <charconv>
#include <cstdlib>
#include <cstring>

#include "core/error.h"
#include "cuda/backend.h"
#include "cuda/nccl_api.h"

namespace fastdp::cuda {
namespace {

std::string dotted(int version) {
  return version == 0 ? "not found" : text(version / 1000, ".", version % 1000 / 10);
}

std::string remedy(cudaError_t result) {
  switch (result) {
    case cudaErrorInsufficientDriver:
    case cudaErrorUnsupportedPtxVersion:
    case cudaErrorCallRequiresNewerDriver:
      return " Install an NVIDIA driver for this runtime, or rebuild fastdp with the CUDA toolkit "
             "that torch.version.cuda names.";
    case cudaErrorNoKernelImageForDevice:
    case cudaErrorInvalidDeviceFunction:
      return text(" fastdp was built with ", build_description(),
                  ". Rebuild it with this GPU in TORCH_CUDA_ARCH_LIST, or with that unset.");
    case cudaErrorMemoryAllocation:
      return " The GPU is full, even after torch.cuda.empty_cache(). Use a smaller model.";
    case cudaErrorInitializationError:
      return " CUDA does not survive a fork. Start the ranks with torchrun or fastdp.spawn().";
    default:
      return "";
  }
}

}  // namespace

std::string build_description() {
  return text("CUDA ", dotted(CUDART_VERSION), " for ", FASTDP_CUDA_ARCHITECTURES);
}

std::string versions() {
  int driver = 0;
  cudaDriverGetVersion(&driver);
  return text("CUDA driver ", dotted(driver), ", CUDA runtime ", dotted(CUDART_VERSION), ", NCCL ",
              nccl::version());
}

void require(cudaError_t result, const char* call) {
  if (result == cudaSuccess) return;
  cudaGetLastError();  // or the next caller to ask this runtime would take the error for its own
  throw TrainingError(text(call, " failed with ", cudaGetErrorName(result), ": ",
                           cudaGetErrorString(result), " (", versions(), ").", remedy(result)));
}

int number_from_environment(const char* variable, int least, int usual) {
  const char* given = std::getenv(variable);
  if (!given || !*given) return usual;
  const char* end = given + std::strlen(given);
  int number = 0;
  const auto [stop, error] = std::from_chars(given, end, number);
  if (error == std::errc{} && stop == end && number >= least) return number;
  throw InputError(text(variable, " is '", given, "'. Set it to a whole number, ", least,
                        " or more, or leave it unset."));
}

OnGpu::OnGpu(int gpu) : gpu_(gpu) {
  require(cudaGetDevice(&previous_), "cudaGetDevice");
  if (previous_ != gpu_) require(cudaSetDevice(gpu_), "cudaSetDevice");
}

OnGpu::~OnGpu() {
  if (previous_ != gpu_) cudaSetDevice(previous_);
}

}  // namespace fastdp::cuda
