#include "cuda/cuda_device.h"

#include <algorithm>
#include <utility>

#include "cuda/backend.h"
#include "cuda/background.h"
#include "cuda/runtime.h"

namespace fastdp::cuda {
namespace {

int attribute(cudaDeviceAttr which, int gpu) {
  int value = 0;
  require(cudaDeviceGetAttribute(&value, which, gpu), "cudaDeviceGetAttribute");
  return value;
}

// 0 is the legacy default stream, for torch and for us: neither is built with per-thread streams.
cudaStream_t uncaptured(Stream handle) {
  const auto stream = reinterpret_cast<cudaStream_t>(handle);
  cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
  require(cudaStreamIsCapturing(stream, &capture), "cudaStreamIsCapturing");
  if (capture == cudaStreamCaptureStatusNone) return stream;
  throw InputError(
      "fastdp cannot run inside a CUDA graph capture: a replay would repeat one step's learning "
      "rate and counters. Capture the model alone, with torch.cuda.make_graphed_callables() before "
      "fuse(), and call backward() and optimizer.step() outside the capture.");
}

// Our stream is never captured, but without this a query of it would spoil another's capture. The
// garbage collector may close a model in the middle of one.
cudaError_t query_beside_capture(cudaStream_t stream) {
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cudaThreadExchangeStreamCaptureMode(&mode);
  const cudaError_t state = cudaStreamQuery(stream);
  cudaThreadExchangeStreamCaptureMode(&mode);
  return state;
}

struct CudaEvent final : Event {
  explicit CudaEvent(int gpu) : gpu(gpu) {
    require(cudaEventCreateWithFlags(&handle, cudaEventDisableTiming), "cudaEventCreateWithFlags");
  }
  ~CudaEvent() override {
    in_background(gpu, Seconds{0}, [event = handle] { return cudaEventDestroy(event), true; });
  }

  int gpu;
  cudaEvent_t handle = nullptr;
};

}  // namespace

CudaDevice::CudaDevice(int gpu, const Group& group) : group_(group) {
  const OnGpu on(gpu);
  stream_ = std::make_shared<SideStream>(gpu);
  load_update_kernels();
  load_sum_kernels();
  load_codec_kernels();
  load_control_kernels();
  const Buffer status = stream_->allocate_mapped(sizeof(Status));
  watchdog_ = std::make_shared<Watchdog>(gpu, status, group.rank, group.timeout);
  halted_ = stream_->allocate(sizeof(uint32_t));
  queue_ = {stream_->get(),
            {halted_.as<uint32_t>(), status.as<Status>()},
            std::min(kMaxThreads, attribute(cudaDevAttrMaxThreadsPerBlock, gpu))};
}

std::shared_ptr<CudaDevice> CudaDevice::from(const std::shared_ptr<Device>& device) {
  if (auto gpu = std::dynamic_pointer_cast<CudaDevice>(device)) return gpu;
  throw InputError("this transport needs a model on a GPU. Pass transport=\"auto\" to fuse().");
}

Buffer CudaDevice::allocate(int64_t bytes, std::function<bool()> may_free) {
  const OnGpu on(gpu());
  const Buffer buffer = stream_->allocate(bytes, std::move(may_free), group_.release_cached_memory);
  finish();  // any stream, and any rank, may use the zeros from now on
  watchdog_->forget_unused();
  return buffer;
}

Buffer CudaDevice::allocate_mapped(int64_t bytes) {
  const OnGpu on(gpu());
  return stream_->allocate_mapped(bytes);
}

void CudaDevice::follow(Stream stream) {
  const OnGpu on(gpu());
  const std::lock_guard lock(ordering_);
  stream_->order(uncaptured(stream), queue_.stream);
}

void CudaDevice::lead(Stream stream) {
  const OnGpu on(gpu());
  const std::lock_guard lock(ordering_);
  stream_->order(queue_.stream, uncaptured(stream));
}

std::shared_ptr<Event> CudaDevice::make_event() {
  const OnGpu on(gpu());
  return std::make_shared<CudaEvent>(gpu());
}

void CudaDevice::record(Event* event) {
  const OnGpu on(gpu());
  require(cudaEventRecord(static_cast<CudaEvent*>(event)->handle, queue_.stream),
          "cudaEventRecord");
}

void CudaDevice::lead(Stream stream, const Event* event) {
  const OnGpu on(gpu());
  require(cudaStreamWaitEvent(uncaptured(stream), static_cast<const CudaEvent*>(event)->handle, 0),
          "cudaStreamWaitEvent");
}

// Polls, because cudaStreamSynchronize has no deadline and ignores Ctrl-C.
void CudaDevice::finish() {
  const OnGpu on(gpu());
  const std::function<std::string()> awaited = [&] {
    return text("GPU ", gpu(), group_.size > 1 ? ", which may be waiting for another rank" : "");
  };
  Backoff backoff(group_);
  cudaError_t state;
  while ((state = query_beside_capture(queue_.stream)) == cudaErrorNotReady) {
    check();
    backoff.pause(awaited);
  }
  require(state, "cudaStreamQuery");
  check();
}

bool CudaDevice::intact() {
  try {
    finish();
  } catch (const TrainingError&) {
    return watchdog_->failed_after_all_work();
  } catch (const DeadlineError&) {
    return false;
  }
  return true;
}

void CudaDevice::copy(const std::vector<CopyTask>& tasks) {
  const OnGpu on(gpu());
  launch_copy(queue_, tasks);
}

void CudaDevice::upload(void* to, const void* host, int64_t bytes) {
  const OnGpu on(gpu());
  launch_upload(queue_, to, host, bytes);
}

void CudaDevice::download(void* host, const void* from, int64_t bytes) {
  const OnGpu on(gpu());
  finish();  // with the stream idle, the two calls below have nothing to wait for but the copy
  require(cudaMemcpyAsync(host, from, bytes, cudaMemcpyDeviceToHost, queue_.stream),
          "cudaMemcpyAsync");
  require(cudaStreamSynchronize(queue_.stream), "cudaStreamSynchronize");
}

void CudaDevice::sum(DType dtype, const std::vector<SumTask>& tasks) {
  const OnGpu on(gpu());
  launch_sum(queue_, dtype, tasks);
}

void CudaDevice::sum_on(Stream stream, DType dtype, const std::vector<SumTask>& tasks) {
  const OnGpu on(gpu());
  launch_sum({uncaptured(stream), queue_.flags, queue_.threads}, dtype, tasks);
}

void CudaDevice::prepare_for_squares() {
  if (scratch_.bytes == 0) scratch_ = allocate(kSquaresScratch * sizeof(double));
}

void CudaDevice::sum_squares(DType dtype, const std::vector<SquaresTask>& tasks) {
  prepare_for_squares();
  const OnGpu on(gpu());
  const std::lock_guard lock(ordering_);  // its two kernels share the scratch memory
  launch_sum_squares(queue_, dtype, tasks, scratch_.as<double>());
}

void CudaDevice::checksum(const std::vector<ChecksumTask>& tasks) {
  const OnGpu on(gpu());
  launch_checksum(queue_, tasks);
}

void CudaDevice::count(const std::vector<CountTask>& tasks) {
  const OnGpu on(gpu());
  launch_count(queue_, tasks);
}

void CudaDevice::update(const UpdateBatch& batch) {
  const OnGpu on(gpu());
  launch_update(queue_, batch);
}

void CudaDevice::transcode(const CodecBatch& batch) {
  const OnGpu on(gpu());
  launch_transcode(queue_, batch);
}

void CudaDevice::write_keys(const KeysTask& task) {
  const OnGpu on(gpu());
  launch_keys(queue_, task);
}

void CudaDevice::compare(const Board& board, int64_t words, const Explain& explain) {
  const OnGpu on(gpu());
  launch_compare(queue_, board, words, watchdog_->remember(explain));
}

void CudaDevice::find_difference(const Board& board, int64_t words, Finding* finding) {
  const OnGpu on(gpu());
  launch_find_difference(queue_, board, words, finding);
}

void CudaDevice::abandon(const std::string& reason) noexcept {
  if (is_forked()) return;
  // On another thread: the reason may be that this one is capturing a graph, where a query fails.
  const auto deadline = std::chrono::steady_clock::now() + kGrace;
  const auto drained = std::make_shared<std::atomic<bool>>(false);
  in_background(gpu(), kGrace, [stream = stream_, watchdog = watchdog_, deadline, drained] {
    *drained = cudaStreamQuery(stream->get()) == cudaSuccess;
    return *drained || watchdog->has_failed() || std::chrono::steady_clock::now() > deadline;
  });
  watchdog_->fail(std::make_exception_ptr(TrainingError(reason)), *drained);
}

std::shared_ptr<Device> make_device(int gpu, const Group& group) {
  return std::make_shared<CudaDevice>(gpu, group);
}

void when_idle(const std::shared_ptr<Device>& device, std::function<void()> release) {
  CudaDevice::from(device)->stream()->when_idle(std::move(release));
}

std::pair<double, std::string> stream_state(const std::shared_ptr<Device>& device) {
  const std::shared_ptr<Watchdog> watchdog = CudaDevice::from(device)->watchdog();
  return {watchdog->stalled_for().count(), watchdog->failure_message()};
}

void rank_has_left(const std::shared_ptr<Device>& device, const std::string& reason) {
  CudaDevice::from(device)->watchdog()->rank_has_left(reason);
}

}  // namespace fastdp::cuda
