// The CPU kernels, built once for each instruction set. Each call is one task on one thread.
#pragma once

#include <string>
#include <vector>

#include "core/codec_task.h"
#include "core/tasks.h"

namespace fastdp::cpu {

struct Kernels {
  const char* name;
  void (*copy)(const CopyTask& task);
  void (*sum)(DType dtype, const SumTask& task);
  double (*sum_squares)(DType dtype, const SquaresTask& task);
  // `first_word` is the index of the task's first word within its parameter.
  uint64_t (*checksum)(const ChecksumTask& task, int64_t first_word);
  void (*update)(rules::FormulaId formula, DType dtype, bool master, const UpdateTask& task);
  void (*transcode)(const CodecBatch& batch, const CodecTask& task);  // not the batch's own tasks
};

extern const Kernels kPortable, kAvx2, kAvx512;

// Those that this processor can run, the fastest first.
std::vector<const Kernels*> supported_kernels();
// The fastest, unless the environment variable FASTDP_CPU_KERNELS names another.
const Kernels& chosen_kernels();

}  // namespace fastdp::cpu
