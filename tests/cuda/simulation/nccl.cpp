// The stand-in for NCCL's interface, for fastdp and for torch's "nccl" process groups. It keeps the
// habits that matter to a caller:
//   on a non-blocking communicator, a call reaches its stream only at a later poll;
//   a blocking one waits while its queue is full, and connects when an algorithm is first used;
//   different calls on two ranks wait for ever, and so does a call whose peer has been lost;
//   an abort ends such a wait with garbage, and loses what was still being sent.
#include <algorithm>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <random>
#include <set>
#include <utility>

#include "cuda/nccl_api.h"
#include "cuda/simulation/collectives.h"
#include "cuda/simulation/runtime.h"

using namespace simulation;
using fastdp::cuda::nccl::Config;
using fastdp::cuda::nccl::Result;
using fastdp::cuda::nccl::UniqueId;

namespace {

constexpr Result kInvalidArgument{4}, kInvalidUsage{5}, kRemoteError{6};
constexpr size_t kSmallBytes = 4096;
constexpr std::chrono::microseconds kPoll{100};

// The part of a communicator that its queued work keeps alive.
struct Endpoint {
  Endpoint(const UniqueId& id, int ranks, int rank) : network(id.bytes, ranks, rank) {}

  // NCCL runs a communicator's launches in the order they were made, whatever their streams.
  void run_in_turn(long turn, const std::vector<Call>& calls) {
    while (finished != turn) std::this_thread::sleep_for(kPoll);
    run(network, calls);
    ++finished;
  }

  Network network;
  std::atomic<long> launched{0}, finished{0};
};

struct Launch {
  cudaStream_t stream;
  std::vector<Call> calls;
};

struct Comm {
  std::shared_ptr<Endpoint> endpoint;
  bool blocking;
  std::mutex mutex = {};  // torch polls from another thread
  std::vector<Launch> unlaunched = {};
  std::set<std::pair<Kind, bool>> connected = {};  // an algorithm for small, and one for large
  std::minstd_rand dice{std::random_device{}()};
};

thread_local int group_depth = 0;
thread_local std::map<Comm*, Launch> grouped;

// With the communicator locked.
void put_on_streams(Comm& comm) {
  for (Launch& launch : std::exchange(comm.unlaunched, {})) {
    enqueue(launch.stream, [endpoint = comm.endpoint, turn = comm.endpoint->launched++,
                            calls = launch.calls] { endpoint->run_in_turn(turn, calls); });
  }
}

// False after an abort, which has also freed the communicator.
bool wait_for_room(const std::shared_ptr<Endpoint> endpoint) {
  while (endpoint->launched - endpoint->finished >= settings.nccl_queue_depth) {
    std::this_thread::sleep_for(kPoll);
  }
  return !endpoint->network.is_aborted();
}

Result launch_group() {
  Result result = Result::kSuccess;
  for (auto& [comm, launch] : std::exchange(grouped, {})) {
    totals.nccl_launches.fetch_add(1, std::memory_order_relaxed);
    if (comm->blocking && !wait_for_room(comm->endpoint)) return kInvalidUsage;
    const std::lock_guard lock(comm->mutex);
    for (const Call& call : launch.calls) {
      const bool is_large = call.bytes() > kSmallBytes;
      if (!comm->connected.emplace(call.kind, is_large).second) continue;
      count_blocking_call();
      ++connections;
    }
    CHECK(comm->unlaunched.empty(), "an NCCL call was made while the last was still in progress");
    comm->unlaunched.push_back(std::move(launch));
    if (comm->blocking) {
      put_on_streams(*comm);
    } else {
      result = Result::kInProgress;
    }
  }
  return result;
}

Result submit(Comm* comm, cudaStream_t stream, const Call& call) {
  const Network& network = comm->endpoint->network;
  if (!is_valid(call, network.ranks, network.rank)) return kInvalidArgument;
  const void* buffers[] = {call.from, call.to};
  check_order(stream, "an NCCL call", buffers, sizeof buffers);
  Launch& launch = grouped.try_emplace(comm, Launch{stream, {}}).first->second;
  CHECK(launch.stream == stream, "a group on several streams is not simulated");
  launch.calls.push_back(call);
  return group_depth > 0 ? Result::kSuccess : launch_group();
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

Result ncclGetVersion(int* version) { return *version = 29901, Result::kSuccess; }
const char* ncclGetLastError(Comm*) { return ""; }
const char* ncclGetErrorString(Result result) {
  return result == kRemoteError ? "remote process exited or there was a network error"
                                : "refused by tests/cuda/simulation";
}

Result ncclGetUniqueId(UniqueId* id) {
  *id = {};
  Network::create().copy(id->bytes, sizeof id->bytes - 1);
  return Result::kSuccess;
}

Result ncclCommInitRankConfig(Comm** comm, int ranks, UniqueId id, int rank, Config* config) {
  const char* forced = getenv("NCCL_COMM_BLOCKING");
  const bool blocking = forced ? atoi(forced) : !config || config->blocking;
  // maxCTAs follows minCTAs, which follows the part of the struct that fastdp declares.
  totals.nccl_max_ctas =
      config && config->size > sizeof(Config) ? reinterpret_cast<int*>(config + 1)[1] : 0;
  *comm = new Comm{std::make_shared<Endpoint>(id, ranks, rank), blocking};
  ++live_objects;
  if (!blocking) return Result::kInProgress;
  while (!(*comm)->endpoint->network.all_have_joined()) std::this_thread::sleep_for(kPoll);
  return Result::kSuccess;
}

Result ncclCommInitRank(Comm** comm, int ranks, UniqueId id, int rank) {
  return ncclCommInitRankConfig(comm, ranks, id, rank, nullptr);
}

Result ncclCommSplit(Comm* parent, int color, int key, Comm** comm, Config* config) {
  struct Member {
    int color, key, rank;
    UniqueId id;
  };
  Endpoint& old = *parent->endpoint;
  Member own{color, key, old.network.rank, {}};
  ncclGetUniqueId(&own.id);
  std::vector<Member> members(old.network.ranks);
  old.run_in_turn(old.launched++, {{Kind::kAllGather, &own, members.data(), sizeof own, 0, 0, 0}});
  if (color < 0) return *comm = nullptr, Result::kSuccess;
  const auto differs = [&](const Member& member) { return member.color != color; };
  members.erase(std::remove_if(members.begin(), members.end(), differs), members.end());
  const int rank = std::count_if(members.begin(), members.end(), [&](const Member& member) {
    return std::pair(member.key, member.rank) < std::pair(key, own.rank);
  });
  return ncclCommInitRankConfig(comm, members.size(), members[0].id, rank, config);
}

Result ncclCommCount(Comm* comm, int* ranks) {
  return *ranks = comm->endpoint->network.ranks, Result::kSuccess;
}

Result ncclCommUserRank(Comm* comm, int* rank) {
  return *rank = comm->endpoint->network.rank, Result::kSuccess;
}

Result ncclCommGetAsyncError(Comm* comm, Result* state) {
  const Network& network = comm->endpoint->network;
  const std::lock_guard lock(comm->mutex);
  if (comm->dice() % 2) put_on_streams(*comm);
  const bool ready = comm->unlaunched.empty() && network.all_have_joined();
  *state = ready ? Result::kSuccess : Result::kInProgress;
  if (network.has_lost_a_rank() && settings.nccl_reports_lost_ranks) *state = kRemoteError;
  return Result::kSuccess;
}

Result ncclCommFinalize(Comm* comm) {
  return comm->blocking ? Result::kSuccess : Result::kInProgress;
}

Result ncclCommDestroy(Comm* comm) {
  delete comm;
  --live_objects;
  return Result::kSuccess;
}

Result ncclCommAbort(Comm* comm) {
  comm->endpoint->network.abort();
  return ncclCommDestroy(comm);
}

Result ncclGroupStart() { return ++group_depth, Result::kSuccess; }
Result ncclGroupEnd() { return --group_depth > 0 ? Result::kSuccess : launch_group(); }

Result ncclAllReduce(const void* from, void* to, size_t count, int type, int reduction, Comm* comm,
                     cudaStream_t stream) {
  return submit(comm, stream, {Kind::kAllReduce, from, to, count, type, reduction, 0});
}

Result ncclReduceScatter(const void* from, void* to, size_t count, int type, int reduction,
                         Comm* comm, cudaStream_t stream) {
  return submit(comm, stream, {Kind::kReduceScatter, from, to, count, type, reduction, 0});
}

Result ncclReduce(const void* from, void* to, size_t count, int type, int reduction, int root,
                  Comm* comm, cudaStream_t stream) {
  return submit(comm, stream, {Kind::kReduce, from, to, count, type, reduction, root});
}

Result ncclAllGather(const void* from, void* to, size_t count, int type, Comm* comm,
                     cudaStream_t stream) {
  return submit(comm, stream, {Kind::kAllGather, from, to, count, type, 0, 0});
}

Result ncclBroadcast(const void* from, void* to, size_t count, int type, int root, Comm* comm,
                     cudaStream_t stream) {
  return submit(comm, stream, {Kind::kBroadcast, from, to, count, type, 0, root});
}

Result ncclBcast(void* data, size_t count, int type, int root, Comm* comm, cudaStream_t stream) {
  return ncclBroadcast(data, data, count, type, root, comm, stream);
}

Result ncclSend(const void* from, size_t count, int type, int peer, Comm* comm,
                cudaStream_t stream) {
  return submit(comm, stream, {Kind::kSend, from, nullptr, count, type, 0, peer});
}

Result ncclRecv(void* to, size_t count, int type, int peer, Comm* comm, cudaStream_t stream) {
  return submit(comm, stream, {Kind::kReceive, nullptr, to, count, type, 0, peer});
}

Result ncclAlltoAll(const char* from, char* to, size_t count, int type, Comm* comm,
                    cudaStream_t stream) {
  const size_t bytes = Call{Kind::kSend, from, to, count, type, 0, 0}.bytes();
  ncclGroupStart();
  for (int peer = 0; peer < comm->endpoint->network.ranks; ++peer) {
    ncclSend(from + peer * bytes, count, type, peer, comm, stream);
    ncclRecv(to + peer * bytes, count, type, peer, comm, stream);
  }
  return ncclGroupEnd();
}

// Otherwise torch would pass one of our communicators to the real NCCL.
Result ncclGather() { return kInvalidUsage; }
Result ncclCommRegister() { return kInvalidUsage; }
Result ncclCommShrink() { return kInvalidUsage; }
Result ncclCommWindowRegister() { return kInvalidUsage; }
Result ncclRedOpCreatePreMulSum() { return kInvalidUsage; }
}
#pragma GCC visibility pop
