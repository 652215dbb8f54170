#include "cpu/shared_memory_transport.h"

#include <algorithm>
#include <cstring>
#include <thread>
#include <utility>

#include "core/host_memory.h"

namespace fastdp::cpu {
namespace {

// For each thread. The slots and the chunk's gradients then stay in the cache, and the ranks meet
// seldom enough for that to cost little.
constexpr int64_t kChunkBytes = 1 << 20;
constexpr int kMostThreadsServed = 8;

}  // namespace

// Written by its own rank alone. That rank's sums of squares follow it.
struct alignas(64) SharedMemoryTransport::Control {
  static_assert(std::atomic<uint64_t>::is_always_lock_free, "a lock would not cross processes");
  std::atomic<uint64_t> counters[kCounters];
  // For the gradients' sums and for the weights': one more than the number of the
  // publication that they belong to, so that 0 is none.
  std::atomic<uint64_t> squares_numbers[2];
  std::atomic<uint64_t> failed;  // set after `reason`
  char reason[1024];
};

SharedMemoryTransport::Memory SharedMemoryTransport::Memory::make(const Plan& plan, int threads,
                                                                  const ShareMemory& share) {
  const int64_t chunk_bytes = kChunkBytes * std::min(threads, kMostThreadsServed);
  // A braced list is evaluated in order, which keeps these collectives in step.
  return {PeerMemory::make(plan, chunk_bytes, share), share(plan.shard_bytes),
          share(sizeof(Control) + 2 * plan.size() * sizeof(double))};
}

SharedMemoryTransport::SharedMemoryTransport(std::shared_ptr<CpuDevice> device, const Plan& plan,
                                             const Group& group, Memory memory)
    : PeerTransport(device, plan, group.rank, std::move(memory.staging), memory.shards[group.rank]),
      cpu_(std::move(device)),
      group_(group),
      squares_bytes_(plan.size() * sizeof(double)),
      shards_(std::move(memory.shards)),
      controls_(std::move(memory.controls)),
      is_alive_(std::move(memory.is_alive)) {}

SharedMemoryTransport::Control& SharedMemoryTransport::control(int rank) const {
  return *controls_[rank].as<Control>();
}

char* SharedMemoryTransport::squares(int rank) const { return controls_[rank].at(sizeof(Control)); }

void SharedMemoryTransport::meet(Counter counter, uint64_t value) {
  signal(counter, value);
  await(counter, value);
}

void SharedMemoryTransport::signal(Counter counter, uint64_t value) {
  control(group_.rank).counters[static_cast<int>(counter)].store(value, std::memory_order_release);
}

void SharedMemoryTransport::await(Counter counter, uint64_t value) {
  const Stopwatch::Lap lap(cpu_->stopwatch, Stopwatch::kWaiting);
  const auto is_behind = [&](int rank) {
    return control(rank).counters[static_cast<int>(counter)].load(std::memory_order_acquire) <
           value;
  };
  int first = 0;  // every rank below this has got there
  const std::function<std::string()> awaited = [&] {
    std::string ranks = text("rank ", first);
    for (int rank = first + 1; rank < group_.size; ++rank) {
      if (is_behind(rank)) ranks += text(" and rank ", rank);
    }
    return text(ranks, " ", awaited_action(counter));
  };
  Backoff backoff(group_);
  while (first < group_.size) {
    if (!is_behind(first)) {
      ++first;
    } else if (backoff.pause(awaited)) {
      for (int rank = first; rank < group_.size; ++rank) {
        // In this order: a rank may raise its counter and then exit, which is no fault.
        const std::string trouble = rank == group_.rank ? "" : trouble_with(rank);
        if (!trouble.empty() && is_behind(rank)) throw TrainingError(trouble);
      }
    }
  }
}

std::string SharedMemoryTransport::trouble_with(int rank) const {
  const bool alive = is_alive_(rank);  // first, so that a reason given before an exit is seen
  if (control(rank).failed.load(std::memory_order_acquire)) {
    return rank_is_gone(rank, group_.rank, control(rank).reason);
  }
  return alive ? "" : rank_is_gone(rank, group_.rank, "");
}

void SharedMemoryTransport::abandon(const std::string& reason) noexcept {
  Control& own = control(group_.rank);
  if (own.failed.load(std::memory_order_relaxed)) return;
  reason.copy(own.reason, sizeof own.reason - 1);  // the rest is still zero
  own.failed.store(1, std::memory_order_release);
}

// Sums are overwritten only after the next publication, which follows an operation that every
// reader has joined.
void SharedMemoryTransport::publish_squares(const double* sums, bool weights) {
  for (int half = 0; half <= int{weights}; ++half) {
    std::atomic<uint64_t>& published = control(group_.rank).squares_numbers[half];
    if (published.load(std::memory_order_relaxed) == published_ + 1) continue;
    const int64_t start = half * squares_bytes_;
    std::memcpy(squares(group_.rank) + start, sums + start / sizeof(double), squares_bytes_);
    published.store(published_ + 1, std::memory_order_release);
  }
}

bool SharedMemoryTransport::fetch_squares(int owner, double* sums, bool weights,
                                          std::chrono::steady_clock::time_point deadline) {
  while (control(owner).squares_numbers[weights].load(std::memory_order_acquire) !=
         published_ + 1) {
    if (std::chrono::steady_clock::now() >= deadline) return false;
    std::this_thread::yield();
  }
  std::memcpy(sums, squares(owner), (1 + weights) * squares_bytes_);
  return true;
}

std::shared_ptr<Transport> make_shared_memory_transport(std::shared_ptr<CpuDevice> device,
                                                        const Plan& plan, const Group& group) {
  int threads = 1;
  for (const std::string& theirs : group.all_gather(text(device->threads()))) {
    threads = std::max(threads, std::stoi(theirs));
  }
  // Only the last segments, which are small, keep their files open: for their locks.
  std::shared_ptr<SharedSegments> last;
  auto memory = SharedMemoryTransport::Memory::make(plan, threads, [&](int64_t bytes) {
    last = std::make_shared<SharedSegments>(group, bytes);
    return last->buffers();
  });
  memory.is_alive = [last](int rank) { return last->is_held_by(rank); };
  return std::make_shared<SharedMemoryTransport>(std::move(device), plan, group, std::move(memory));
}

}  // namespace fastdp::cpu
