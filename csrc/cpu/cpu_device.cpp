#include "cpu/cpu_device.h"

#include <sys/mman.h>

#include <algorithm>
#include <optional>

#include "core/host_memory.h"

namespace fastdp::cpu {
namespace {

// Fixed, so that sums of squares are split in the same places whatever the number of threads.
constexpr int64_t kSliceCount = 1 << 16;

struct Slice {
  size_t task;
  int64_t start;
  int64_t count;
};

template <class Task>
std::vector<Slice> cut(const std::vector<Task>& tasks, int64_t Task::* length, int64_t most) {
  std::vector<Slice> slices;
  slices.reserve(tasks.size());
  for (size_t task = 0; task < tasks.size(); ++task) {
    const int64_t count = tasks[task].*length;
    for (int64_t start = 0; start < count; start += most) {
      slices.push_back({task, start, std::min(most, count - start)});
    }
  }
  return slices;
}

// Calls body(index) for each slice. torch has loaded OpenMP before us, so these are its threads.
template <class Body>
void run(const std::vector<Slice>& slices, [[maybe_unused]] int threads, Body body) {
#ifdef _OPENMP
  int64_t total = 0;
  for (const Slice& slice : slices) total += slice.count;
  if (threads > 1 && total > kSliceCount) {
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (size_t i = 0; i < slices.size(); ++i) body(i);
    return;
  }
#endif
  for (size_t i = 0; i < slices.size(); ++i) body(i);
}

// Calls body(task, start, count) for work whose result does not depend on where it is cut. Threads
// get slices small enough that all have a share in one chunk of a transport's.
template <class Task, class Body>
void for_each_slice(const std::vector<Task>& tasks, int64_t Task::* length, int threads,
                    Body body) {
  if (threads == 1) {
    for (const Task& task : tasks) {
      if (task.*length > 0) body(task, 0, task.*length);
    }
    return;
  }
  const std::vector<Slice> slices = cut(tasks, length, kSliceCount / 4);
  run(slices, threads,
      [&](size_t i) { body(tasks[slices[i].task], slices[i].start, slices[i].count); });
}

// Adds body(task, slice) to each task's `out`, in the order of the slices.
template <class Task, class Body>
void add_up(const std::vector<Task>& tasks, int64_t Task::* length, int threads, Body body) {
  const std::vector<Slice> slices = cut(tasks, length, kSliceCount);
  std::vector<std::remove_pointer_t<decltype(Task::out)>> sums(slices.size());
  run(slices, threads, [&](size_t i) { sums[i] = body(tasks[slices[i].task], slices[i]); });
  for (size_t i = 0; i < slices.size(); ++i) *tasks[slices[i].task].out += sums[i];
}

std::optional<Difference> first_difference(const Board& board, int64_t words) {
  for (int64_t word = 0; word < words; ++word) {
    if (const Difference d = difference_in(board, word); d.rank != 0) return d;
  }
  return std::nullopt;
}

}  // namespace

Buffer CpuDevice::allocate(int64_t bytes) {
  Buffer buffer = map_private(bytes);
  madvise(buffer.at(0), bytes, MADV_HUGEPAGE);  // only a hint
  return buffer;
}

// Otherwise each page that we went on to write would leave its old copy with the child. A system
// that refuses costs only that memory.
Buffer CpuDevice::allocate_staging(int64_t bytes) {
  Buffer buffer = allocate(bytes);
  madvise(buffer.at(0), bytes, MADV_WIPEONFORK);
  return buffer;
}

void CpuDevice::copy(const std::vector<CopyTask>& tasks) {
  for_each_slice(
      tasks, &CopyTask::bytes, threads_, [&](const CopyTask& task, int64_t start, int64_t bytes) {
        kernels_.copy(
            {task.from ? task.from + start : nullptr, task.to + start, bytes, task.bypasses_cache});
      });
}

void CpuDevice::sum(DType dtype, const std::vector<SumTask>& tasks) {
  for_each_slice(tasks, &SumTask::count, threads_, [&](SumTask task, int64_t start, int64_t count) {
    const int64_t offset = start * size_of(stored_as(dtype, task.from.compression));
    if (task.from.first) task.from.first += offset;
    if (task.from.own) task.from.own += offset;
    task.to += start * size_of(stored_as(dtype, task.compression));
    task.count = count;
    kernels_.sum(dtype, task);
  });
}

void CpuDevice::sum_squares(DType dtype, const std::vector<SquaresTask>& tasks) {
  add_up(tasks, &SquaresTask::count, threads_, [&](const SquaresTask& task, const Slice& slice) {
    return kernels_.sum_squares(dtype,
                                {task.data + slice.start * size_of(dtype), slice.count, nullptr});
  });
}

void CpuDevice::checksum(const std::vector<ChecksumTask>& tasks) {
  add_up(tasks, &ChecksumTask::bytes, threads_, [&](const ChecksumTask& task, const Slice& slice) {
    return kernels_.checksum({task.data + slice.start, slice.count, nullptr}, slice.start / 4);
  });
}

void CpuDevice::update(const UpdateBatch& batch) {
  for_each_slice(batch.tasks, &UpdateTask::count, threads_,
                 [&](const UpdateTask& task, int64_t start, int64_t count) {
                   kernels_.update(batch.formula, batch.dtype, batch.master,
                                   slice_of(task, batch.dtype, start, count));
                 });
}

void CpuDevice::transcode(const CodecBatch& batch) {
  for_each_slice(batch.tasks, &CodecTask::count, threads_,
                 [&](const CodecTask& task, int64_t start, int64_t count) {
                   kernels_.transcode(batch, slice_of(task, batch, start, count));
                 });
}

void CpuDevice::write_keys(const KeysTask& task) {
  const int64_t count = key_count(task.words, task.flags);
  for (int64_t i = 0; i < count; ++i) task.keys[i] = key_at(task, i);
}

void CpuDevice::compare(const Board& board, int64_t words, const Explain& explain) {
  if (const auto difference = first_difference(board, words)) {
    throw TrainingError((*explain)(*difference));
  }
}

void CpuDevice::find_difference(const Board& board, int64_t words, Finding* finding) {
  if (finding->found) return;
  if (const auto difference = first_difference(board, words)) *finding = {1, *difference};
}

}  // namespace fastdp::cpu
