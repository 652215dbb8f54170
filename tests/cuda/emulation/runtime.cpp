// A stand-in for the CUDA runtime. Each stream is a thread that falls behind at random.
#include <algorithm>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <future>
#include <map>
#include <numeric>
#include <random>

#include "cuda/emulation/emulation.h"
#include "native/check.h"

namespace {

constexpr int kGpus = 8;
constexpr size_t kMemoryBytes = size_t{1} << 30;

using Mark = std::shared_future<void>;

// A thread that runs work in order.
class Worker {
 public:
  ~Worker() {
    push(nullptr);
    thread_.join();
  }

  void push(std::function<void()> work) {
    ++unfinished_;
    const std::lock_guard lock(mutex_);
    queue_.push_back(std::move(work));
    wake_.notify_one();
  }

  // Ready when the work so far is done.
  Mark mark() {
    const auto reached = std::make_shared<std::promise<void>>();
    const Mark future = reached->get_future();
    push([reached] { reached->set_value(); });
    return future;
  }

  bool is_idle() const { return unfinished_ == 0; }

 private:
  std::function<void()> pop() {
    std::unique_lock lock(mutex_);
    wake_.wait(lock, [&] { return !queue_.empty(); });
    std::function<void()> work = std::move(queue_.front());
    queue_.pop_front();
    return work;
  }

  std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<std::function<void()>> queue_;
  std::atomic<int> unfinished_{0};
  std::thread thread_{[this] {
    for (; const std::function<void()> work = pop(); --unfinished_) work();
  }};
};

thread_local int current_gpu = 0;
thread_local std::minstd_rand dice{std::random_device{}()};

}  // namespace

struct CUstream_st {
  int gpu = current_gpu;
  Worker second_multiprocessor;
  Worker worker;
};

struct CUevent_st {
  int gpu = current_gpu;
  Mark latest;
};

namespace {

struct Allocation {
  size_t bytes;
  int gpu;
  int imports = 0;
};

struct Machine {
  std::mutex mutex;
  std::map<cudaStream_t, std::shared_ptr<CUstream_st>> streams;
  cudaStream_t default_streams[kGpus] = {};
  std::map<void*, Allocation> allocations;
};
Machine& machine = *new Machine;  // never destroyed: background threads outlive main

cudaStream_t new_stream() {
  const auto stream = std::make_shared<CUstream_st>();
  return machine.streams.emplace(stream.get(), stream).first->first;
}

CUstream_st& resolve(cudaStream_t stream) {
  if (stream) return *stream;
  const std::lock_guard lock(machine.mutex);
  cudaStream_t& legacy = machine.default_streams[current_gpu];
  return *(legacy ? legacy : legacy = new_stream());
}

void synchronize_gpu() {
  ++emulation::blocking_calls;
  std::vector<Mark> marks;
  std::unique_lock lock(machine.mutex);
  for (const auto& [handle, stream] : machine.streams) {
    if (stream->gpu == current_gpu) marks.push_back(stream->worker.mark());
  }
  lock.unlock();
  for (const Mark& mark : marks) mark.wait();
}

}  // namespace

void emulation::enqueue(cudaStream_t stream, std::function<void()> work) {
  CUstream_st& target = resolve(stream);
  CHECK(target.gpu == current_gpu, "GPU ", current_gpu, " is current, not ", target.gpu);
  target.worker.push([work = std::move(work)] {
    // Mostly prompt, and now and then late by many kernels.
    const unsigned delay = dice() % 64 == 0 ? 3000 : dice() % 8 == 0 ? dice() % 200 : 0;
    std::this_thread::sleep_for(std::chrono::microseconds(delay));
    work();
  });
}

// Blocks start in a random order, two at a time.
void emulation::launch(cudaStream_t stream, unsigned blocks, unsigned threads,
                       std::function<void()> kernel) {
  ++launches;
  enqueue(stream, [=, &second = resolve(stream).second_multiprocessor] {
    if (blocks == 1) return run_block(0, 1, threads, kernel);
    std::vector<unsigned> order(blocks);
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), dice);
    const auto run_half = [&](unsigned first) {
      for (unsigned i = first; i < blocks; i += 2) run_block(order[i], blocks, threads, kernel);
    };
    second.push([&] { run_half(1); });
    run_half(0);
    second.mark().wait();
  });
}

cudaError_t cudaDriverGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }
const char* cudaGetErrorName(cudaError_t) { return "an emulated error"; }
const char* cudaGetErrorString(cudaError_t) { return "refused"; }
cudaError_t cudaGetDevice(int* gpu) { return *gpu = current_gpu, cudaSuccess; }
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, const void*) { return cudaSuccess; }
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }

cudaError_t cudaSetDevice(int gpu) {
  if (gpu < 0 || gpu >= kGpus) return cudaErrorInvalidDevice;
  return current_gpu = gpu, cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  CHECK(which == cudaDevAttrMaxThreadsPerBlock || which == cudaDevAttrMultiProcessorCount, which);
  *value = which == cudaDevAttrMultiProcessorCount ? 6 : +emulation::settings.threads_per_block;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* lowest, int* highest) {
  return *lowest = 0, *highest = -5, cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int) {
  CHECK(flags == cudaStreamNonBlocking, "streams that wait for the default one are not emulated");
  ++emulation::live_objects;
  const std::lock_guard lock(machine.mutex);
  return *stream = new_stream(), cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  std::unique_lock lock(machine.mutex);
  const auto removed = machine.streams.extract(stream);
  lock.unlock();
  --emulation::live_objects;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  const bool capturing = stream && stream == emulation::settings.capturing;
  return *status = capturing ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone,
         cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  ++emulation::blocking_calls;  // only ever part of a wait
  return resolve(stream).worker.is_idle() ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  ++emulation::blocking_calls;
  return resolve(stream).worker.mark().wait(), cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  ++emulation::live_objects;
  return *event = new CUevent_st, cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  --emulation::live_objects;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  if (resolve(stream).gpu != event->gpu) return cudaErrorInvalidResourceHandle;
  return event->latest = resolve(stream).worker.mark(), cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  if (event->latest.valid()) resolve(stream).worker.push([mark = event->latest] { mark.wait(); });
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  return emulation::enqueue(stream, [=] { std::memset(to, value, bytes); }), cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t stream) {
  if (bytes > 0) emulation::enqueue(stream, [=] { std::memcpy(to, from, bytes); });
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** data, size_t bytes) {
  ++emulation::blocking_calls;
  if (bytes > kMemoryBytes || posix_memalign(data, 256, bytes)) return cudaErrorMemoryAllocation;
  std::memset(*data, 0xff, bytes);  // NaN in every type
  ++emulation::live_objects;
  const std::lock_guard lock(machine.mutex);
  machine.allocations[*data] = {bytes, current_gpu};
  return cudaSuccess;
}

cudaError_t cudaFree(void* data) {
  synchronize_gpu();
  const std::lock_guard lock(machine.mutex);
  CHECK(machine.allocations.at(data).imports == 0, "memory was freed while another rank maps it");
  machine.allocations.erase(data);
  std::free(data);
  --emulation::live_objects;
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** data, size_t bytes, unsigned) { return cudaMalloc(data, bytes); }
cudaError_t cudaFreeHost(void* data) { return cudaFree(data); }

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* handle, void* data) {
  const std::lock_guard lock(machine.mutex);
  if (!machine.allocations.count(data)) return cudaErrorInvalidValue;
  return std::memcpy(handle->reserved, &data, sizeof data), cudaSuccess;
}

cudaError_t cudaIpcOpenMemHandle(void** data, cudaIpcMemHandle_t handle, unsigned) {
  if (current_gpu == emulation::settings.gpu_refusing_ipc) return cudaErrorPeerAccessUnsupported;
  std::memcpy(data, handle.reserved, sizeof *data);
  const std::lock_guard lock(machine.mutex);
  Allocation& allocation = machine.allocations.at(*data);
  if (allocation.gpu == current_gpu) return cudaErrorDeviceUninitialized;  // one's own
  ++emulation::live_objects;
  if (current_gpu == emulation::settings.gpu_with_dead_ipc) {
    *data = std::calloc(allocation.bytes, 1);
  } else {
    ++allocation.imports;
  }
  return cudaSuccess;
}

cudaError_t cudaIpcCloseMemHandle(void* data) {
  const std::lock_guard lock(machine.mutex);
  if (machine.allocations.count(data)) {
    --machine.allocations.at(data).imports;
  } else {
    std::free(data);
  }
  --emulation::live_objects;
  return cudaSuccess;
}
