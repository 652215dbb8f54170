// Calling the CUDA runtime: errors, settings, and the current GPU.
#pragma once

#include <cuda_runtime_api.h>

#include <string>

namespace fastdp::cuda {

// Such as "CUDA driver 13.0, CUDA runtime 13.0, NCCL 2.28.9".
std::string versions();

// Throws a TrainingError that names the call, the versions and, if it is known, the fix.
void require(cudaError_t result, const char* call);

// The variable's value, or `usual` if it is unset. Throws unless it is a whole number >= `least`.
int number_from_environment(const char* variable, int least, int usual);

// Makes a GPU current for this thread, and puts the caller's back: torch shares that setting.
class OnGpu {
 public:
  explicit OnGpu(int gpu);
  ~OnGpu();
  OnGpu(const OnGpu&) = delete;
  OnGpu& operator=(const OnGpu&) = delete;

 private:
  int gpu_;
  int previous_;
};

}  // namespace fastdp::cuda
