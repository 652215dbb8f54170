// The stand-in for the CUDA runtime: which GPUs there are, and errors.
#include <algorithm>
#include <cstring>
#include <string_view>
#include <utility>

#include "cuda/simulation/runtime.h"

using namespace simulation;

namespace {

constexpr int kMultiprocessors = 6;

std::atomic<bool> started[kMaxGpus];
thread_local cudaError_t last_error = cudaSuccess;

// CUDA_VISIBLE_DEVICES decides only how many there are: simulated GPUs are all alike.
int visible_gpus() {
  const char* variable = getenv("CUDA_VISIBLE_DEVICES");
  if (!variable) return settings.gpus;
  const std::string_view list = variable;
  if (list.empty() || list[0] == '-') return 0;
  return std::min<int>(settings.gpus, std::count(list.begin(), list.end(), ',') + 1);
}

}  // namespace

thread_local int simulation::current_gpu = 0;

cudaError_t simulation::refuse(cudaError_t error) { return last_error = error; }
void simulation::start_current_gpu() {
  started[current_gpu].store(true, std::memory_order_relaxed);
}

extern "C" {

// The only call that torch makes to the driver itself.
int cuDevicePrimaryCtxGetState(int gpu, unsigned*, int* active) {
  *active = started[gpu];
  return 0;
}

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }
const char* cudaGetErrorName(cudaError_t) { return "a simulated error"; }
const char* cudaGetErrorString(cudaError_t error) {
  if (error == cudaErrorNotSupported) return "tests/cuda/simulation does not have this";
  return error == cudaErrorMemoryAllocation ? "out of memory" : "refused";
}

cudaError_t cudaDriverGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaGetDevice(int* gpu) { return *gpu = current_gpu, cudaSuccess; }
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return *can = 0, cudaSuccess; }

cudaError_t cudaGetDeviceCount(int* count) {
  *count = visible_gpus();
  return *count > 0 ? cudaSuccess : refuse(cudaErrorNoDevice);
}

cudaError_t cudaSetDevice(int gpu) {
  if (gpu < 0 || gpu >= visible_gpus()) return refuse(cudaErrorInvalidDevice);
  current_gpu = gpu;
  start_current_gpu();
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int gpu) {
  *properties = {};
  std::strcpy(properties->name, "Simulated GPU");
  properties->uuid.bytes[0] = static_cast<char>(gpu + 1);
  properties->major = 9;
  properties->totalGlobalMem = kMemoryBytes;
  properties->multiProcessorCount = kMultiprocessors;
  properties->warpSize = 32;
  properties->maxThreadsPerBlock = properties->maxThreadsPerMultiProcessor = 1024;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  *value = 0;  // a feature that these GPUs lack
  if (which == cudaDevAttrMultiProcessorCount) *value = kMultiprocessors;
  if (which == cudaDevAttrMaxThreadsPerBlock) *value = settings.threads_per_block;
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, const void*) {
  const bool is_lacking = current_gpu == settings.gpu_without_kernels;
  return is_lacking ? refuse(cudaErrorNoKernelImageForDevice) : cudaSuccess;
}

// fastdp's kernels come through shim.h. One of torch's has no source here, and must fail rather
// than be skipped.
cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) {
  return refuse(cudaErrorNotSupported);
}
cudaError_t __cudaLaunchKernel() { return refuse(cudaErrorNotSupported); }
cudaError_t __cudaGetKernel() { return refuse(cudaErrorNotSupported); }
}
