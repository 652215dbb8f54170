// Launching a kernel, and spreading many tasks of different sizes over one grid.
#pragma once

#include <algorithm>
#include <vector>

#include "cuda/kernels.h"
#include "cuda/runtime.h"

namespace fastdp::cuda {

// Every kernel takes one struct, as a __grid_constant__ so that indexing it makes no local copy.
template <class Arguments>
void launch(const char* name, void (*kernel)(Arguments), const Queue& queue, int blocks,
            const Arguments& arguments) {
  static_assert(sizeof(Arguments) <= 32764, "CUDA's limit on the arguments of a kernel");
  void* pointers[] = {const_cast<Arguments*>(&arguments)};
  // CUDA 12's template cannot deduce a function type.
  require(cudaLaunchKernel<void(Arguments)>(kernel, dim3(blocks), dim3(queue.threads), pointers, 0,
                                            queue.stream),
          name);
}

template <class Arguments>
void load(void (*kernel)(Arguments)) {
  cudaFuncAttributes attributes;
  require(cudaFuncGetAttributes(&attributes, reinterpret_cast<const void*>(kernel)),
          "cudaFuncGetAttributes");
}

// One thread's place among all that work on a task.
struct ThreadPosition {
  int64_t thread;
  int64_t threads;
};

// A task is cut into slices, each one block's work. The slices of a task interleave.
template <class Task, int kBytes = 32000>
struct Table {
  static constexpr int kCapacity = kBytes / (sizeof(Task) + sizeof(int));

  int size;
  int first_slice[kCapacity + 1];
  Task tasks[kCapacity];

  __host__ __device__ int slices() const { return first_slice[size]; }

  __device__ int task_of(int slice) const {
    int low = 0, high = size;
    while (high - low > 1) {
      const int middle = (low + high) / 2;
      if (first_slice[middle] <= slice) {
        low = middle;
      } else {
        high = middle;
      }
    }
    return low;
  }

  __device__ ThreadPosition position_in(int task, int slice) const {
    const int64_t threads = blockDim.x;
    return {(slice - first_slice[task]) * threads + threadIdx.x,
            (first_slice[task + 1] - first_slice[task]) * threads};
  }
};

// Few enough that a full table's slices fit an int.
inline constexpr int kMaxSlices = 1 << 20;

// Fills `table` and calls run(), as often as it takes to serve all tasks. A slice
// gives each thread about `per_thread` of the task's `length`.
template <class Task, int kBytes, class Run>
void for_each_table(const Queue& queue, const std::vector<Task>& tasks, int64_t Task::* length,
                    int64_t per_thread, int max_slices, Table<Task, kBytes>& table, Run run) {
  const int64_t per_slice = per_thread * queue.threads;
  for (size_t start = 0; start < tasks.size(); start += table.kCapacity) {
    table.size = static_cast<int>(std::min<size_t>(table.kCapacity, tasks.size() - start));
    table.first_slice[0] = 0;
    for (int i = 0; i < table.size; ++i) {
      table.tasks[i] = tasks[start + i];
      const int64_t wanted = (table.tasks[i].*length + per_slice - 1) / per_slice;
      table.first_slice[i + 1] =
          table.first_slice[i] + static_cast<int>(std::clamp<int64_t>(wanted, 1, max_slices));
    }
    run();
  }
}

}  // namespace fastdp::cuda
