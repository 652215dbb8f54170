#include "cpu/shared_memory_transport.h"

#include <cstring>
#include <thread>
#include <utility>

#include "core/host_memory.h"

namespace fastdp::cpu {

// Written by its own rank alone. That rank's sums of squares follow it.
struct alignas(64) SharedMemoryTransport::Control {
  static_assert(std::atomic<uint64_t>::is_always_lock_free, "a lock would not cross processes");
  std::atomic<uint64_t> counters[kCounters];
  // For the gradients' sums and for the weights': one more than their round, so that 0 is none.
  std::atomic<uint64_t> squares_rounds[2];
  std::atomic<uint64_t> failed;  // set after `reason`
  char reason[1024];
};

int64_t SharedMemoryTransport::control_bytes(const Plan& plan) {
  return sizeof(Control) + 2 * plan.size() * sizeof(double);
}

SharedMemoryTransport::SharedMemoryTransport(std::shared_ptr<CpuDevice> device, const Plan& plan,
                                             const Group& group, Memory memory)
    : PeerTransport(device, plan, group.rank, std::move(memory.arenas)),
      cpu_(std::move(device)),
      group_(group),
      squares_bytes_(plan.size() * sizeof(double)),
      controls_(std::move(memory.controls)),
      is_alive_(std::move(memory.is_alive)) {}

SharedMemoryTransport::Control& SharedMemoryTransport::control(int rank) const {
  return *controls_[rank].as<Control>();
}

char* SharedMemoryTransport::squares(int rank) const { return controls_[rank].at(sizeof(Control)); }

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

void SharedMemoryTransport::update_replicas(const std::vector<const UpdateBatch*>& batches,
                                            const Replicas& replicas, uint64_t value) {
  signal(Counter::kOpen, value);
  await(Counter::kOpen, value);
  for (const UpdateBatch* batch : batches) {
    const auto [parameter, replica] = cpu_->update(*batch, replicas);
    if (replica >= 0) throw ReplicasDiffer(parameter, replica + (replica >= group_.rank));
  }
  signal(Counter::kDone, value);
  await(Counter::kDone, value);
}

// The next round overwrites the sums only after every reader has begun it.
void SharedMemoryTransport::publish_squares(const double* sums, bool weights) {
  for (int half = 0; half <= int{weights}; ++half) {
    std::atomic<uint64_t>& published = control(group_.rank).squares_rounds[half];
    if (published.load(std::memory_order_relaxed) == round() + 1) continue;
    const int64_t start = half * squares_bytes_;
    std::memcpy(squares(group_.rank) + start, sums + start / sizeof(double), squares_bytes_);
    published.store(round() + 1, std::memory_order_release);
  }
}

bool SharedMemoryTransport::fetch_squares(int owner, double* sums, bool weights,
                                          std::chrono::steady_clock::time_point deadline) {
  while (control(owner).squares_rounds[weights].load(std::memory_order_acquire) != round() + 1) {
    if (std::chrono::steady_clock::now() >= deadline) return false;
    std::this_thread::yield();
  }
  std::memcpy(sums, squares(owner), (1 + weights) * squares_bytes_);
  return true;
}

std::shared_ptr<Transport> make_shared_memory_transport(std::shared_ptr<CpuDevice> device,
                                                        const Plan& plan, const Group& group) {
  const auto controls =
      std::make_shared<SharedSegments>(group, SharedMemoryTransport::control_bytes(plan));
  const auto share = [&](int64_t bytes) { return SharedSegments(group, bytes).buffers(); };
  SharedMemoryTransport::Memory memory{PeerArenas::make(plan, share), controls->buffers(),
                                       [controls](int rank) { return controls->is_held_by(rank); }};
  return std::make_shared<SharedMemoryTransport>(std::move(device), plan, group, std::move(memory));
}

}  // namespace fastdp::cpu
