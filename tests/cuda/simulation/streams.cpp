// The stand-in for the CUDA runtime: streams and events. A stream is a thread that falls behind.
#include <algorithm>
#include <numeric>
#include <random>

#include "cuda/simulation/runtime.h"
#include "cuda/simulation/torch_writes.h"
#include "cuda/simulation/worker.h"

using namespace simulation;
using std::chrono::microseconds;

struct CUstream_st {
  int gpu = current_gpu;
  VectorClock clock;
  Worker second_multiprocessor;
  Worker worker;
};

struct CUevent_st {
  int gpu = current_gpu;
  VectorClock clock;
  Mark latest;  // not valid before the first record
};

namespace {

thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;

struct Streams {
  std::mutex mutex;
  std::map<cudaStream_t, std::shared_ptr<CUstream_st>> all;
  cudaStream_t defaults[kMaxGpus] = {};

  cudaStream_t add() {
    const auto stream = std::make_shared<CUstream_st>();
    return all.emplace(stream.get(), stream).first->first;
  }
};
Streams& streams = *new Streams;  // never destroyed: background threads outlive main

thread_local std::minstd_rand dice{std::random_device{}()};

CUstream_st& resolve(cudaStream_t stream) {
  if (stream && stream != cudaStreamLegacy) return *stream;
  const std::lock_guard lock(streams.mutex);
  cudaStream_t& legacy = streams.defaults[current_gpu];
  return *(legacy ? legacy : legacy = streams.add());
}

void record(CUevent_st& event, CUstream_st& stream) {
  torch_writes().copy(event.clock, stream.clock);
  event.latest = stream.worker.mark();
}

void wait_for(const CUevent_st& event) {
  if (event.latest.valid()) event.latest.wait();
  torch_writes().host_has_waited_for(event.clock);
}

}  // namespace

void simulation::enqueue(cudaStream_t stream, std::function<void()> work) {
  const auto due = Clock::now() + microseconds(settings.lag_us.load(std::memory_order_relaxed));
  resolve(stream).worker.push([due, work = std::move(work)] {
    std::this_thread::sleep_until(due);
    // Mostly prompt, and now and then late by many kernels.
    const unsigned delay = dice() % 64 == 0 ? 3000 : dice() % 8 == 0 ? dice() % 200 : 0;
    std::this_thread::sleep_for(microseconds(delay));
    work();
  });
}

// Blocks start in a random order, two at a time.
void simulation::launch(cudaStream_t stream, unsigned blocks, unsigned threads,
                        std::function<void()> kernel) {
  CUstream_st& target = resolve(stream);
  CHECK(target.gpu == current_gpu, "GPU ", current_gpu, " is current, not ", target.gpu);
  ++launches;
  totals.kernel_launches.fetch_add(1, std::memory_order_relaxed);
  enqueue(&target, [=, &second = target.second_multiprocessor] {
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

void simulation::check_order(cudaStream_t stream, const char* kernel, const void* arguments,
                             size_t bytes) {
  CHECK(torch_writes().covers(resolve(stream).clock, arguments, bytes),
        "MISSING STREAM WAIT: ", kernel,
        " uses memory that torch wrote on another stream, and has not waited for it");
}

extern "C" {

// These three serve python/aten_on_cpu.py.

// The script did not ask for this wait, so it orders nothing and is not counted.
void simulation_drain(cudaStream_t stream) { resolve(stream).worker.drain(); }

void simulation_record_write(cudaStream_t stream, const char* start, size_t bytes) {
  CUstream_st& writer = resolve(stream);
  torch_writes().record(&writer, writer.clock, start, bytes);
}

void simulation_stall(cudaStream_t stream, long us) {
  enqueue(stream, [us] { std::this_thread::sleep_for(microseconds(us)); });
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* lowest, int* highest) {
  return *lowest = 0, *highest = -5, cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int) {
  CHECK(flags == cudaStreamNonBlocking, "streams that wait for the default one are not simulated");
  ++live_objects;
  const std::lock_guard lock(streams.mutex);
  return *stream = streams.add(), cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  std::unique_lock lock(streams.mutex);
  const auto removed = streams.all.extract(stream);
  lock.unlock();  // its destructor waits for its work
  --live_objects;
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  CHECK(!capturing_stream || capture_mode == cudaStreamCaptureModeRelaxed,
        "cudaStreamQuery would spoil the graph that is being captured");
  count_blocking_call();  // only ever part of a wait
  CUstream_st& target = resolve(stream);
  if (!target.worker.is_idle()) return cudaErrorNotReady;
  torch_writes().host_has_waited_for(target.clock);
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  count_blocking_call();
  CUevent_st end;
  record(end, resolve(stream));
  wait_for(end);
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  count_blocking_call();
  std::vector<CUevent_st> ends;
  std::unique_lock lock(streams.mutex);
  for (const auto& [handle, stream] : streams.all) {
    if (stream->gpu != current_gpu) continue;
    if (stream->worker.is_idle()) {
      torch_writes().host_has_waited_for(stream->clock);
    } else {
      record(ends.emplace_back(), *stream);
    }
  }
  lock.unlock();
  for (const CUevent_st& end : ends) wait_for(end);
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  CUstream_st& waiter = resolve(stream);
  if (event->latest.valid()) waiter.worker.push([mark = event->latest] { mark.wait(); });
  torch_writes().merge(waiter.clock, event->clock);
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  ++live_objects;
  return *event = new CUevent_st, cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  --live_objects;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  CUstream_st& target = resolve(stream);
  if (target.gpu != event->gpu) return refuse(cudaErrorInvalidResourceHandle);
  return record(*event, target), cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  count_blocking_call();
  return wait_for(*event), cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  const Mark mark = event->latest;
  if (mark.valid() && mark.wait_for(microseconds(0)) != std::future_status::ready) {
    return cudaErrorNotReady;
  }
  return wait_for(*event), cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t from, cudaEvent_t to) {
  if (!from->latest.valid() || !to->latest.valid()) return refuse(cudaErrorInvalidResourceHandle);
  if (cudaEventQuery(from) || cudaEventQuery(to)) return cudaErrorNotReady;
  *ms = std::chrono::duration<float, std::milli>(to->latest.get() - from->latest.get()).count();
  return cudaSuccess;
}

// A test can make a stream claim that it is capturing, but no graph is ever recorded.

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return std::swap(*mode, capture_mode), cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t, cudaStreamCaptureMode) {
  return refuse(cudaErrorNotSupported);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  const bool capturing = stream && stream == capturing_stream;
  *status = capturing ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

#if CUDART_VERSION >= 13000
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long*, cudaGraph_t*, const cudaGraphNode_t**,
                                     const cudaGraphEdgeData**, size_t*) {
  return cudaStreamIsCapturing(stream, status);
}
#endif
}
