// A stand-in for a non-blocking NCCL, with the habits that matter to a caller:
//   a call reaches its stream only at a later poll; unlike calls on two ranks wait for ever;
//   an abort ends them with garbage, loses what was still being sent, and is an error elsewhere.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstring>
#include <mutex>
#include <random>
#include <utility>

#include "cuda/emulation/emulation.h"
#include "cuda/nccl_api.h"
#include "native/check.h"

using namespace fastdp::cuda::nccl;

namespace {

using Clock = std::chrono::steady_clock;
using Bytes = std::vector<char>;

constexpr Result kInvalidArgument{4}, kRemoteError{6};

enum class Kind { kAllReduce, kReduceScatter, kAllGather, kBroadcast };

struct Call {
  Kind kind;
  const char* from;
  char* to;
  size_t count;
  Type type;
  cudaStream_t stream;

  size_t bytes() const {
    return count * (type == Type::kUint8 ? 1 : type == Type::kFloat32 ? 4 : 2);
  }
};

struct Message {
  Call call;
  Bytes data;
  Clock::time_point arrives;
};

struct Member {
  bool joined = false, aborted = false;
  std::vector<Message> sent;
};

struct World {
  std::mutex mutex;
  std::vector<Member> members;
};

template <class T>
void add(char* to, const char* from, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    T& sum = reinterpret_cast<T*>(to)[i];
    sum = T(float(sum) + float(reinterpret_cast<const T*>(from)[i]));
  }
}

void combine(const Call& call, int rank, const std::vector<Bytes>& parts) {
  const size_t bytes = call.bytes(), start = call.kind == Kind::kReduceScatter ? rank * bytes : 0;
  std::memcpy(call.to, parts[0].data() + start, bytes);
  for (size_t other = 1; other < parts.size() && call.kind != Kind::kBroadcast; ++other) {
    const char* part = parts[other].data() + start;
    if (call.kind == Kind::kAllGather) {
      std::memcpy(call.to + other * bytes, part, bytes);
    } else {
      (call.type == Type::kFloat32   ? add<float>
       : call.type == Type::kFloat16 ? add<__half>
                                     : add<__nv_bfloat16>)(call.to, part, call.count);
    }
  }
}

// On the stream's thread.
void run(World& world, int rank, const Call& call) {
  const size_t ranks = world.members.size();
  const size_t sent_bytes = call.bytes() * (call.kind == Kind::kReduceScatter ? ranks : 1);
  const auto delay =
      std::chrono::microseconds(rank == 0 ? +emulation::settings.network_delay_us : 0);
  std::unique_lock lock(world.mutex);
  Member& own = world.members[rank];
  const size_t number = own.sent.size();
  if (!own.aborted) {
    own.sent.push_back({call, Bytes(call.from, call.from + sent_bytes), Clock::now() + delay});
  }
  while (!own.aborted) {
    std::vector<Bytes> parts;
    for (const Member& member : world.members) {
      if (member.sent.size() <= number) break;
      const Message& message = member.sent[number];
      if (&member != &own && message.arrives > Clock::now()) break;
      if (message.call.kind != call.kind || message.call.bytes() != call.bytes()) break;
      parts.push_back(message.data);
    }
    lock.unlock();
    if (parts.size() == ranks) return combine(call, rank, parts);
    std::this_thread::sleep_for(std::chrono::microseconds(100));
    lock.lock();
  }
  // The same in every part, so that only the stop word keeps an update from using it.
  std::memset(call.to, 0x3c, call.bytes() * (call.kind == Kind::kAllGather ? ranks : 1));
}

thread_local bool in_group = false;

}  // namespace

struct fastdp::cuda::nccl::Comm {
  World* world;
  int rank;
  std::vector<Call> unlaunched = {};
  std::minstd_rand dice{std::random_device{}()};
};

namespace {

// NCCL allows overlap only where the smaller buffer is exactly this rank's part of the larger.
Result submit(Comm* comm, const Call& call) {
  CHECK(in_group, "calls outside a group are not emulated");
  const bool scatters = call.kind == Kind::kReduceScatter, gathers = call.kind == Kind::kAllGather;
  const char *part = scatters ? call.to : call.from, *whole = scatters ? call.from : call.to;
  const size_t parts = scatters || gathers ? comm->world->members.size() : 1;
  const bool overlaps = part + call.bytes() > whole && part < whole + parts * call.bytes();
  if (overlaps && part != whole + comm->rank % parts * call.bytes()) return kInvalidArgument;
  comm->unlaunched.push_back(call);
  return Result::kSuccess;
}

Call call_of(Kind kind, const void* from, void* to, size_t count, Type type, cudaStream_t stream) {
  return {kind, static_cast<const char*>(from), static_cast<char*>(to), count, type, stream};
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

Result ncclGetVersion(int* version) { return *version = 29901, Result::kSuccess; }
const char* ncclGetErrorString(Result) { return "an emulated error"; }
const char* ncclGetLastError(Comm*) { return ""; }
Result ncclGroupStart() { return in_group = true, Result::kSuccess; }
Result ncclGroupEnd() { return in_group = false, Result::kInProgress; }
Result ncclCommFinalize(Comm*) { return Result::kInProgress; }
Result ncclCommDestroy(Comm* comm) {
  return delete comm, --emulation::live_objects, Result::kSuccess;
}

Result ncclGetUniqueId(UniqueId* id) {
  static auto& worlds = *new std::vector<World*>;  // kept, for calls still on a stream
  worlds.push_back(new World);
  return std::memcpy(id->bytes, &worlds.back(), sizeof(World*)), Result::kSuccess;
}

Result ncclCommInitRankConfig(Comm** comm, int ranks, UniqueId id, int rank, Config* config) {
  CHECK(config->blocking == 0, "a blocking communicator cannot be aborted safely");
  World* world;
  std::memcpy(&world, id.bytes, sizeof world);
  *comm = new Comm{world, rank};
  ++emulation::live_objects;
  const std::lock_guard lock(world->mutex);
  world->members.resize(ranks);
  world->members[rank].joined = true;
  return Result::kInProgress;
}

Result ncclCommGetAsyncError(Comm* comm, Result* state) {
  *state = Result::kSuccess;
  if (!comm->unlaunched.empty() && comm->dice() % 2) *state = Result::kInProgress;
  if (*state == Result::kSuccess) {
    for (const Call& call : std::exchange(comm->unlaunched, {})) {
      emulation::enqueue(
          call.stream, [world = comm->world, rank = comm->rank, call] { run(*world, rank, call); });
    }
  }
  const std::lock_guard lock(comm->world->mutex);
  for (const Member& member : comm->world->members) {
    if (!member.joined) *state = Result::kInProgress;
    if (member.aborted) *state = kRemoteError;
  }
  return Result::kSuccess;
}

Result ncclCommAbort(Comm* comm) {
  const std::lock_guard lock(comm->world->mutex);
  Member& own = comm->world->members[comm->rank];
  own.aborted = true;
  while (!own.sent.empty() && own.sent.back().arrives > Clock::now()) own.sent.pop_back();
  return ncclCommDestroy(comm);
}

Result ncclAllReduce(const void* from, void* to, size_t count, Type type, Reduction, Comm* comm,
                     cudaStream_t stream) {
  return submit(comm, call_of(Kind::kAllReduce, from, to, count, type, stream));
}

Result ncclReduceScatter(const void* from, void* to, size_t count, Type type, Reduction, Comm* comm,
                         cudaStream_t stream) {
  return submit(comm, call_of(Kind::kReduceScatter, from, to, count, type, stream));
}

Result ncclAllGather(const void* from, void* to, size_t count, Type type, Comm* comm,
                     cudaStream_t stream) {
  return submit(comm, call_of(Kind::kAllGather, from, to, count, type, stream));
}

Result ncclBroadcast(const void* from, void* to, size_t count, Type type, int root, Comm* comm,
                     cudaStream_t stream) {
  CHECK(root == 0, "other roots are not emulated");
  return submit(comm, call_of(Kind::kBroadcast, from, to, count, type, stream));
}
}
#pragma GCC visibility pop
