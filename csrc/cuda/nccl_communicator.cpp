// Collectives through a communicator of our own, on the device's side stream.
#include <optional>
#include <utility>

#include "cuda/backend.h"
#include "cuda/background.h"
#include "cuda/cuda_device.h"
#include "cuda/nccl_api.h"
#include "cuda/runtime.h"

namespace fastdp::cuda {
namespace {

using nccl::api;
using nccl::Result;

bool is_error(Result result) { return result != Result::kSuccess && result != Result::kInProgress; }

nccl::Type type_of(DType dtype) {
  if (dtype == DType::kBFloat16) return nccl::Type::kBFloat16;
  return dtype == DType::kFloat16 ? nccl::Type::kFloat16 : nccl::Type::kFloat32;
}

// The handle, which the training thread, the watchdog and the closing thread all use.
class Connection final : public Link {
 public:
  Connection(int gpu, nccl::Comm* comm) : gpu_(gpu), comm_(comm) {}

  // NCCL allows one thread at a time. None of its calls blocks, so the lock is never held for long.
  // Once the handle is gone there is no answer.
  template <class Call>
  std::optional<Result> with(Call call) {
    const std::lock_guard lock(mutex_);
    if (!comm_) return std::nullopt;
    return call(comm_);
  }

  std::optional<Result> state() {
    return with([](nccl::Comm* comm) {
      Result state = Result::kSuccess;
      const Result result = api().CommGetAsyncError(comm, &state);
      return is_error(result) ? result : state;
    });
  }

  std::string poll() override {
    const Result result = state().value_or(Result::kSuccess);
    return is_error(result) ? nccl::describe("an NCCL operation", result) : "";
  }

  void sever(const std::string&) noexcept override {
    nccl::Comm* comm = take();
    if (!comm) return;
    // The abort also frees memory, which can hang behind another communicator's kernel.
    in_background(gpu_, kGrace, [comm] {
      api().CommAbort(comm);
      return true;
    });
  }

  // With the stream idle: sends what NCCL still holds, then frees everything.
  void close() {
    with(api().CommFinalize);
    poll_for(kGrace, [&] { return state() != Result::kInProgress; });
    const bool flushed = state() == Result::kSuccess;
    if (nccl::Comm* comm = take()) (flushed ? api().CommDestroy : api().CommAbort)(comm);
  }

 private:
  nccl::Comm* take() {
    const std::lock_guard lock(mutex_);
    return std::exchange(comm_, nullptr);
  }

  int gpu_;
  std::mutex mutex_;
  nccl::Comm* comm_;
};

nccl::UniqueId share_unique_id(const Group& group) {
  nccl::UniqueId id{};
  std::string problem;
  try {
    const nccl::Api& functions = api();
    const Result result = group.rank == 0 ? functions.GetUniqueId(&id) : Result::kSuccess;
    if (is_error(result)) problem = nccl::describe("ncclGetUniqueId", result);
  } catch (const TrainingError& error) {
    problem = error.what();
  }
  group.require_none(problem);
  group.all_gather({id.bytes, sizeof id.bytes})[0].copy(id.bytes, sizeof id.bytes);
  return id;
}

class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(std::shared_ptr<CudaDevice> device, const Group& group)
      : device_(std::move(device)), group_(group), stream_(device_->queue().stream) {}

  // The script may end straight after its last step, which the other ranks still need.
  ~NcclCommunicator() override {
    if (!connection_) return;
    in_background(device_->gpu(), 3 * kGrace,
                  [connection = connection_, stream = device_->stream(),
                   watchdog = device_->watchdog()] {  // it bounds the wait for the stream
                    if (!stream->is_idle()) return false;
                    connection->close();
                    return true;
                  });
  }

  // Collective.
  void connect() {
    const OnGpu on(device_->gpu());
    // Before the ranks meet: one that is out of memory then leaves nobody inside NCCL.
    const Buffer probe = device_->allocate(group_.size * kAlignment);
    const nccl::UniqueId id = share_unique_id(group_);
    nccl::Config config;
    nccl::Comm* comm = nullptr;
    const Result result = api().CommInitRankConfig(&comm, group_.size, id, group_.rank, &config);
    connection_ = std::make_shared<Connection>(device_->gpu(), comm);
    device_->watchdog()->watch(connection_);
    settle("ncclCommInitRankConfig", result);
    // NCCL connects and allocates at first use, which must not be in the middle of a step.
    all_reduce(probe, DType::kFloat32);
    wait();
    all_gather(probe);
    wait();
    device_->finish();
  }

  void reduce_scatter(const Buffer& data, DType dtype) override {
    const int64_t part = data.bytes / group_.size;
    defer("ncclReduceScatter", [=](nccl::Comm* comm) {
      return api().ReduceScatter(data.at(0), data.at(group_.rank * part), part / size_of(dtype),
                                 type_of(dtype), nccl::Reduction::kSum, comm, stream_);
    });
  }

  void all_reduce(const Buffer& data, DType dtype) override {
    defer("ncclAllReduce", [=](nccl::Comm* comm) {
      return api().AllReduce(data.at(0), data.at(0), data.bytes / size_of(dtype), type_of(dtype),
                             nccl::Reduction::kSum, comm, stream_);
    });
  }

  void all_gather(const Buffer& data) override {
    const int64_t part = data.bytes / group_.size;
    defer("ncclAllGather", [=](nccl::Comm* comm) {
      return api().AllGather(data.at(group_.rank * part), data.at(0), part, nccl::Type::kUint8,
                             comm, stream_);
    });
  }

  void broadcast(const Buffer& data) override {
    defer("ncclBroadcast", [=](nccl::Comm* comm) {
      return api().Broadcast(data.at(0), data.at(0), data.bytes, nccl::Type::kUint8, 0, comm,
                             stream_);
    });
  }

  // The deferred calls go as one group, so that all buckets' weights come back in one kernel.
  void wait() override {
    if (deferred_.empty()) return;
    const OnGpu on(device_->gpu());
    const std::vector<Call> calls = std::exchange(deferred_, {});
    const uint64_t checkpoint = device_->watchdog()->expect_checkpoint();
    const std::optional<Result> issued = connection_->with([&](nccl::Comm* comm) {
      Result result = api().GroupStart();
      for (const Call& call : calls) {
        if (!is_error(result)) result = call(comm);
      }
      const Result ended = api().GroupEnd();
      return is_error(result) ? result : ended;
    });
    settle(last_call_, issued);
    launch_checkpoint(device_->queue(), checkpoint);
  }

  void abort(const std::string& reason) noexcept override { device_->abandon(reason); }

 private:
  using Call = std::function<Result(nccl::Comm*)>;

  void defer(const char* name, Call call) {
    last_call_ = name;
    deferred_.push_back(std::move(call));
  }

  // Until a call has left kInProgress its kernel is not on the stream, and work that we queued
  // would overtake it. This waits for NCCL's own thread, not for the GPU.
  void settle(const char* call, std::optional<Result> result) {
    const std::function<std::string()> awaited = [&] { return text("the other ranks in ", call); };
    Patience patience(group_);
    while (result == Result::kInProgress) {
      patience.pause(awaited);
      result = connection_->state();
    }
    if (result == Result::kSuccess) return;
    // The device then has the first cause, which may be a disagreement that made another rank go.
    if (result) device_->abandon(nccl::describe(call, *result));
    device_->check();
  }

  std::shared_ptr<CudaDevice> device_;
  Group group_;
  cudaStream_t stream_;
  std::shared_ptr<Connection> connection_;
  std::vector<Call> deferred_;
  const char* last_call_ = "";
};

}  // namespace

std::shared_ptr<Communicator> make_nccl_communicator(std::shared_ptr<Device> device,
                                                     const Group& group) {
  const auto communicator = std::make_shared<NcclCommunicator>(CudaDevice::from(device), group);
  communicator->connect();
  return communicator;
}

}  // namespace fastdp::cuda
