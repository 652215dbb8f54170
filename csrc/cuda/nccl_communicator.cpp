// Collectives through a communicator of our own, on the device's side stream.
#include <algorithm>
#include <future>
#include <iterator>
#include <optional>
#include <utility>

#include "cuda/backend.h"
#include "cuda/background.h"
#include "cuda/cuda_device.h"
#include "cuda/nccl_connection.h"
#include "cuda/runtime.h"

namespace fastdp::cuda {
namespace {

using nccl::api;
using nccl::Comm;
using nccl::Result;

// Reports and buffers come in any size, so they are warmed up at a small, a middling and a large
// one.
constexpr int64_t kProbeBytes[] = {1 << 10, 32 << 10, 1 << 20};

nccl::Type type_of(DType dtype) {
  if (dtype == DType::kBFloat16) return nccl::Type::kBFloat16;
  return dtype == DType::kFloat16 ? nccl::Type::kFloat16 : nccl::Type::kFloat32;
}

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

// The struct starts with its own size and version, so fields that we do not know pass through.
std::string config_from(std::string options) {
  nccl::Config start;
  options.copy(reinterpret_cast<char*>(&start), sizeof start);
  options.resize(std::max(options.size(), sizeof start));
  if (start.magic != nccl::Config().magic || start.size != options.size()) {
    throw InputError("the process group's NCCL options are not an ncclConfig_t");
  }
  start.blocking = !number_from_environment("FASTDP_NCCL_NONBLOCKING", 0, 0);
  return options.replace(0, sizeof start, reinterpret_cast<const char*>(&start), sizeof start);
}

// By default the communicator is a blocking one, like torch's, since the other kind starts a thread
// for every launch. A blocking call waits for other ranks only to connect, which NCCL does at the
// start and at the first use of each algorithm. Those calls run on a thread that we can give up on.
class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(std::shared_ptr<CudaDevice> device, const Group& group)
      : device_(std::move(device)),
        group_(group),
        connection_(std::make_shared<NcclConnection>(device_->gpu())) {}

  // The script may end straight after its last step, which the other ranks still need.
  ~NcclCommunicator() override {
    in_background(device_->gpu(), 3 * kGrace,
                  [connection = connection_, stream = device_->stream(),
                   watchdog = device_->watchdog()] {  // it bounds the wait for the stream
                    if (!stream->is_idle()) return false;
                    connection->close();
                    return true;
                  });
  }

  // Collective.
  void connect(const std::string& options) {
    const std::string config = config_from(options);
    // Before the ranks meet: one that is out of memory then leaves nobody inside NCCL.
    const Buffer probe = device_->allocate(round_up(*std::rbegin(kProbeBytes), group_.size));
    const nccl::UniqueId id = share_unique_id(group_);
    device_->watchdog()->watch(connection_);
    const auto open = [connection = connection_, id, config, size = group_.size,
                       rank = group_.rank] { return connection->open(id, size, rank, config); };
    settle("ncclCommInitRankConfig", with_deadline("ncclCommInitRankConfig", open));
    std::vector<Transfer> transfers;
    for (const int64_t bytes : kProbeBytes) {
      for (const auto kind : {Collective::kMaximum, Collective::kTotal, Collective::kBroadcast}) {
        transfers.push_back({kind, DType::kByte, probe.slice(0, bytes)});
      }
      transfers.push_back(
          {Collective::kAllGather, DType::kByte, probe.slice(0, round_up(bytes, group_.size))});
    }
    warm_up(transfers);
  }

  // NCCL chooses its algorithm by the collective, the type and the size.
  void warm_up(const std::vector<Transfer>& transfers) override {
    for (const Transfer& transfer : transfers) {
      const uint64_t number = start(transfer);
      launch_with_deadline();
      wait_for(number);
    }
    device_->finish();
  }

  void maximum(const Buffer& data) override {
    fold(data, nccl::Type::kInt64, nccl::Reduction::kMax);
  }

  void total(const Buffer& data) override {
    fold(data, nccl::Type::kFloat64, nccl::Reduction::kSum);
  }

  void reduce_scatter(const Buffer& data, DType dtype) override {
    const int64_t part = data.bytes / group_.size;
    defer("ncclReduceScatter", [=, own = group_.rank * part](Comm* comm, cudaStream_t stream) {
      return api().ReduceScatter(data.at(0), data.at(own), part / size_of(dtype), type_of(dtype),
                                 nccl::Reduction::kSum, comm, stream);
    });
  }

  void all_reduce(const Buffer& data, DType dtype) override {
    defer("ncclAllReduce", [=](Comm* comm, cudaStream_t stream) {
      return api().AllReduce(data.at(0), data.at(0), data.bytes / size_of(dtype), type_of(dtype),
                             nccl::Reduction::kSum, comm, stream);
    });
  }

  void all_gather(const Buffer& data) override {
    const int64_t part = data.bytes / group_.size;
    defer("ncclAllGather", [=, own = group_.rank * part](Comm* comm, cudaStream_t stream) {
      return api().AllGather(data.at(own), data.at(0), part, nccl::Type::kUint8, comm, stream);
    });
  }

  void all_to_all(const std::vector<Exchange>& exchanges) override {
    for (const Exchange& exchange : exchanges) {
      defer("ncclSend",
            [to = exchange.rank, data = exchange.sent](Comm* comm, cudaStream_t stream) {
              return api().Send(data.at(0), data.bytes, nccl::Type::kUint8, to, comm, stream);
            });
      defer("ncclRecv",
            [from = exchange.rank, data = exchange.received](Comm* comm, cudaStream_t stream) {
              return api().Recv(data.at(0), data.bytes, nccl::Type::kUint8, from, comm, stream);
            });
    }
  }

  void broadcast(const Buffer& data) override {
    defer("ncclBroadcast", [=](Comm* comm, cudaStream_t stream) {
      return api().Broadcast(data.at(0), data.at(0), data.bytes, nccl::Type::kUint8, 0, comm,
                             stream);
    });
  }

  // The deferred calls go as one group, so that a bucket and its reports take one kernel.
  void wait() override {
    if (!deferred_.empty()) launch([](const Launch& calls) { return calls(); });
  }

  void abort(const std::string& reason) noexcept override { device_->abandon(reason); }

 private:
  // Calls into NCCL. It holds all that it needs, since its thread may outlive this object.
  using Launch = std::function<std::optional<Result>()>;

  void defer(const char* name, NcclConnection::Call call) {
    last_call_ = name;
    deferred_.push_back(std::move(call));
  }

  void fold(const Buffer& words, nccl::Type type, nccl::Reduction reduction) {
    defer("ncclAllReduce", [=](Comm* comm, cudaStream_t stream) {
      return api().AllReduce(words.at(0), words.at(0), words.bytes / sizeof(uint64_t), type,
                             reduction, comm, stream);
    });
  }

  template <class Run>
  void launch(Run run) {
    const OnGpu on(device_->gpu());
    const uint64_t marker = device_->watchdog()->expect_marker();
    settle(last_call_, run([connection = connection_, stream = device_->stream(),
                            calls = std::exchange(deferred_, {})] {
             return connection->launch(calls, stream->get());
           }));
    launch_marker(device_->queue(), marker);
  }

  void launch_with_deadline() {
    launch([&](const Launch& calls) { return with_deadline(last_call_, calls); });
  }

  std::optional<Result> with_deadline(const char* call, const Launch& calls) {
    const auto task = std::make_shared<std::packaged_task<std::optional<Result>()>>(calls);
    auto result = task->get_future();
    in_background(device_->gpu(), Seconds{0}, [task] { return (*task)(), true; });
    wait_until(call, [&] { return result.wait_for(Seconds{0}) == std::future_status::ready; });
    return result.get();
  }

  // Until a call has left kInProgress its kernel is not on the stream, and work that we queued
  // would overtake it. This waits for NCCL's own thread, not for the GPU.
  void settle(const char* call, std::optional<Result> result) {
    if (result == Result::kInProgress) {
      wait_until(call, [&] { return (result = connection_->state()) != Result::kInProgress; });
    }
    if (result == Result::kSuccess) return;
    // The device then has the first cause, which may be a disagreement that made another rank go.
    if (result) device_->abandon(nccl::describe(call, *result));
    device_->check();
  }

  void wait_until(const char* call, const std::function<bool()>& done) {
    const std::function<std::string()> awaited = [&] { return text("the other ranks in ", call); };
    for (Backoff backoff(group_); !done(); backoff.pause(awaited)) device_->check();
  }

  std::shared_ptr<CudaDevice> device_;
  Group group_;
  std::shared_ptr<NcclConnection> connection_;
  std::vector<NcclConnection::Call> deferred_;
  const char* last_call_ = "";
};

}  // namespace

std::shared_ptr<Communicator> make_nccl_communicator(std::shared_ptr<Device> device,
                                                     const Group& group,
                                                     const std::string& options) {
  const auto communicator = std::make_shared<NcclCommunicator>(CudaDevice::from(device), group);
  communicator->connect(options);
  return communicator;
}

}  // namespace fastdp::cuda
