#include "cuda/nccl_connection.h"

#include "cuda/background.h"

namespace fastdp::cuda {

using nccl::api;
using nccl::Result;

std::optional<Result> NcclConnection::open(const nccl::UniqueId& id, int ranks, int rank,
                                           std::string config) {
  nccl::Comm* comm = nullptr;
  const Result result = api().CommInitRankConfig(&comm, ranks, id, rank,
                                                 reinterpret_cast<nccl::Config*>(config.data()));
  comm_ = comm;
  if (!ended_) return result;
  abort("");  // our caller gave up while the other ranks were still on their way
  return std::nullopt;
}

std::optional<Result> NcclConnection::launch(const std::vector<Call>& calls, cudaStream_t stream) {
  const std::lock_guard lock(in_nccl_);
  nccl::Comm* comm = comm_;
  if (!comm) return std::nullopt;
  Result result = api().GroupStart();
  for (const Call& call : calls) {
    if (!is_error(result)) result = call(comm, stream);
  }
  const Result ended = api().GroupEnd();
  return is_error(result) ? result : ended;
}

std::optional<Result> NcclConnection::state_while_locked() {
  nccl::Comm* comm = comm_;
  if (!comm) return std::nullopt;
  Result state = Result::kSuccess;
  const Result result = api().CommGetAsyncError(comm, &state);
  return is_error(result) ? result : state;
}

std::optional<Result> NcclConnection::state() {
  const std::lock_guard lock(in_nccl_);
  return state_while_locked();
}

// The watchdog must not wait for the lock: a launch blocks if a stuck stream's queue is full.
std::string NcclConnection::poll() {
  const std::unique_lock lock(in_nccl_, std::try_to_lock);
  const Result result = lock ? state_while_locked().value_or(Result::kSuccess) : Result::kSuccess;
  return is_error(result) ? nccl::describe("an NCCL operation", result) : "";
}

// Waits for a thread that is inside NCCL to come out. One that stays is blocked, and only an abort
// can free it. NCCL does not promise that this is safe, but torch's watchdog does the same.
nccl::Comm* NcclConnection::take() {
  ended_ = true;
  std::unique_lock lock(in_nccl_, std::defer_lock);
  poll_for(kGrace, [&] { return lock.try_lock(); });
  return comm_.exchange(nullptr);
}

void NcclConnection::abort(const std::string&) noexcept {
  nccl::Comm* comm = take();
  if (!comm) return;
  // The abort also frees memory, which can hang behind another communicator's kernel.
  in_background(gpu_, kGrace, [comm] {
    api().CommAbort(comm);
    return true;
  });
}

void NcclConnection::close() {
  {
    const std::lock_guard lock(in_nccl_);
    if (nccl::Comm* comm = comm_) api().CommFinalize(comm);
  }
  poll_for(kGrace, [&] { return state() != Result::kInProgress; });
  const bool flushed = state() == Result::kSuccess;
  if (nccl::Comm* comm = take()) (flushed ? api().CommDestroy : api().CommAbort)(comm);
}

}  // namespace fastdp::cuda
