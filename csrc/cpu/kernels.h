// The CPU kernels, built once for each instruction set. Each call is one task on one thread.
#pragma once

#include <string>
#include <vector>

#include "core/tasks.h"

namespace fastdp::cpu {

struct Kernels {
  const char* name;
  // `bypass_cache` suits a destination that this core will not read soon.
  void (*sum)(DType dtype, const SumTask& task, bool bypass_cache);
  double (*sum_squares)(DType dtype, const SquaresTask& task);
  // `first_word` is the index of the task's first word within its parameter.
  uint64_t (*checksum)(const ChecksumTask& task, int64_t first_word);
  // Returns the index of a replica that is more than rounding away from the task's weight, or -1.
  int (*update)(rules::FormulaId formula, DType dtype, bool master, const UpdateTask& task,
                const Replicas& replicas);
};

extern const Kernels kPortable, kAvx2, kAvx512;

// Those that this processor can run, the fastest first.
std::vector<const Kernels*> supported_kernels();
// The fastest, unless the environment variable FASTDP_CPU_KERNELS names another.
const Kernels& chosen_kernels();

}  // namespace fastdp::cpu
