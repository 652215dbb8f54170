#include "cpu/cpu_device.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>

#include "core/host_memory.h"

namespace fastdp::cpu {
namespace {

// Fixed, so that sums are split in the same places whatever the number of threads.
constexpr int64_t kChunk = 1 << 16;
// A copy larger than this would only push the next layer's data out of the cache.
constexpr int64_t kBypassCacheBytes = 1 << 20;

struct Chunk {
  size_t task;
  int64_t start;
  int64_t count;
};

template <class Task>
std::vector<Chunk> cut(const std::vector<Task>& tasks, int64_t Task::* length) {
  std::vector<Chunk> chunks;
  chunks.reserve(tasks.size());
  for (size_t task = 0; task < tasks.size(); ++task) {
    const int64_t count = tasks[task].*length;
    for (int64_t start = 0; start < count; start += kChunk) {
      chunks.push_back({task, start, std::min(kChunk, count - start)});
    }
  }
  return chunks;
}

// Returns body(chunk) for each chunk. torch has loaded OpenMP before us, so these are its threads.
template <class Body>
auto run(const std::vector<Chunk>& chunks, [[maybe_unused]] int threads, Body body) {
  std::vector<decltype(body(chunks[0]))> results(chunks.size());
#ifdef _OPENMP
  int64_t total = 0;
  for (const Chunk& chunk : chunks) total += chunk.count;
#pragma omp parallel for schedule(dynamic) num_threads(threads) if (threads > 1 && total > kChunk)
#endif
  for (size_t i = 0; i < chunks.size(); ++i) results[i] = body(chunks[i]);
  return results;
}

Sources advanced(Sources sources, DType dtype, int64_t elements) {
  if (sources.count > 0) sources.first += elements * size_of(stored_as(dtype, sources.compression));
  return sources;
}

}  // namespace

Buffer CpuDevice::allocate(int64_t bytes) {
  Buffer buffer = map_private(bytes);
  madvise(buffer.at(0), bytes, MADV_HUGEPAGE);  // only a hint
  return buffer;
}

void CpuDevice::zero(void* to, int64_t bytes) {
  if (bytes > 0) std::memset(to, 0, bytes);
}

void CpuDevice::copy(void* to, const void* from, int64_t bytes) {
  if (bytes > 0) std::memcpy(to, from, bytes);
}

void CpuDevice::sum(DType dtype, const std::vector<SumTask>& tasks) {
  const int64_t size = size_of(dtype);
  run(cut(tasks, &SumTask::count), threads_, [&](const Chunk& chunk) {
    const SumTask& task = tasks[chunk.task];
    char* const to = task.to + chunk.start * size_of(stored_as(dtype, task.compression));
    kernels_.sum(
        dtype,
        {advanced(task.from, dtype, chunk.start), to, task.keep, chunk.count, task.compression},
        task.count * size >= kBypassCacheBytes);
    return 0;
  });
}

void CpuDevice::sum_squares(DType dtype, const std::vector<SquaresTask>& tasks) {
  const std::vector<Chunk> chunks = cut(tasks, &SquaresTask::count);
  const std::vector<double> sums = run(chunks, threads_, [&](const Chunk& chunk) {
    const Sources from = advanced(tasks[chunk.task].from, dtype, chunk.start);
    return kernels_.sum_squares(dtype, {from, chunk.count, nullptr});
  });
  for (size_t i = 0; i < chunks.size(); ++i) *tasks[chunks[i].task].out += sums[i];
}

void CpuDevice::checksum(const std::vector<ChecksumTask>& tasks) {
  const std::vector<Chunk> chunks = cut(tasks, &ChecksumTask::bytes);
  const std::vector<uint64_t> sums = run(chunks, threads_, [&](const Chunk& chunk) {
    return kernels_.checksum({tasks[chunk.task].data + chunk.start, chunk.count, nullptr},
                             chunk.start / 4);
  });
  for (size_t i = 0; i < chunks.size(); ++i) *tasks[chunks[i].task].out += sums[i];
}

CpuDevice::Unlike CpuDevice::update(const UpdateBatch& batch, const Replicas& replicas) {
  const int64_t size = size_of(batch.dtype), state_size = batch.master ? 4 : size;
  const std::vector<Chunk> chunks = cut(batch.tasks, &UpdateTask::count);
  const std::vector<int> unlike = run(chunks, threads_, [&](const Chunk& chunk) {
    UpdateTask task = batch.tasks[chunk.task];
    task.count = chunk.count;
    task.gradient = advanced(task.gradient, batch.dtype, chunk.start);
    task.weight += chunk.start * size;
    if (task.master) task.master += chunk.start;
    for (char*& state : task.state) {
      if (state) state += chunk.start * state_size;
    }
    return kernels_.update(batch.formula, batch.dtype, batch.master, task, replicas);
  });
  for (size_t i = 0; i < chunks.size(); ++i) {
    if (unlike[i] >= 0) return {batch.tasks[chunks[i].task].parameter, unlike[i]};
  }
  return {};
}

void CpuDevice::compare(const Board& board, int64_t words, const Explain& explain) {
  for (int64_t word = 0; word < words; ++word) {
    for (int rank = 1; rank < board.ranks; ++rank) {
      const uint64_t first = board.words[word];
      const uint64_t value = board.words[rank * board.words_per_rank + word];
      if (value != first) throw TrainingError((*explain)({word, rank, first, value}));
    }
  }
}

}  // namespace fastdp::cpu
