#include "cpu/kernels.h"

#include <cstdlib>

#include "core/error.h"

namespace fastdp::cpu {

std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> supported;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq")) {
    supported.push_back(&kAvx512);
  }
  // Every processor with AVX2 also has the fp16 conversions.
  if (__builtin_cpu_supports("avx2")) supported.push_back(&kAvx2);
#endif
  supported.push_back(&kPortable);
  return supported;
}

const Kernels& chosen_kernels() {
  const char* variable = std::getenv("FASTDP_CPU_KERNELS");
  const std::string wanted = variable ? variable : "";
  std::string names;
  for (const Kernels* kernels : supported_kernels()) {
    if (wanted.empty() || wanted == kernels->name) return *kernels;
    names += text(names.empty() ? "" : ", ", kernels->name);
  }
  throw InputError(text("FASTDP_CPU_KERNELS is '", wanted, "', but this processor runs: ", names));
}

}  // namespace fastdp::cpu
