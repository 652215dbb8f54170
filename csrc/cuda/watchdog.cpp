#include "cuda/watchdog.h"

#include <algorithm>
#include <cstdio>
#include <thread>
#include <utility>

#include "cuda/background.h"

namespace fastdp::cuda {
namespace {

// A collective can end here while NCCL's network thread still holds our part of it. An abort would
// drop that, and with it the report from which another rank learns what went wrong.
constexpr Seconds kFlush{0.25};

std::string message_of(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const std::exception& caught) {
    return caught.what();
  }
}

}  // namespace

Watchdog::Watchdog(int gpu, Buffer status, int rank, Seconds timeout)
    : gpu_(gpu),
      memory_(std::move(status)),
      status_(*memory_.as<Status>()),
      rank_(rank),
      timeout_(timeout) {}

void Watchdog::watch(std::weak_ptr<Link> link) {
  const std::lock_guard lock(mutex_);
  const auto expired = [](const std::weak_ptr<Link>& old) { return old.expired(); };
  links_.erase(std::remove_if(links_.begin(), links_.end(), expired), links_.end());
  links_.push_back(std::move(link));
  if (std::exchange(started_, true)) return;
  in_background(gpu_, Seconds{0}, [weak = weak_from_this()] {
    const std::shared_ptr<Watchdog> self = weak.lock();
    if (self) self->inspect();
    return !self || self->failed_;
  });
}

std::vector<std::shared_ptr<Link>> Watchdog::links() {
  const std::lock_guard lock(mutex_);
  std::vector<std::shared_ptr<Link>> live;
  for (const std::weak_ptr<Link>& weak : links_) {
    if (auto link = weak.lock()) live.push_back(std::move(link));
  }
  return live;
}

uint64_t Watchdog::remember(const Explain& explain) {
  const std::lock_guard lock(mutex_);
  return explanations_.try_emplace(reinterpret_cast<uintptr_t>(explain.get()), explain)
      .first->first;
}

void Watchdog::forget_unused() {
  const std::lock_guard lock(mutex_);
  for (auto entry = explanations_.begin(); entry != explanations_.end();) {
    entry = entry->second.use_count() == 1 ? explanations_.erase(entry) : std::next(entry);
  }
}

// Acquire pairs with the release in the kernels' fail().
Fault Watchdog::fault() const { return Fault{__atomic_load_n(&status_.fault, __ATOMIC_ACQUIRE)}; }

// Acquire pairs with the release in the marker kernel.
bool Watchdog::is_waiting() const {
  return __atomic_load_n(&status_.marker, __ATOMIC_ACQUIRE) < expected_;
}

Seconds Watchdog::stalled_for() const {
  return is_waiting() ? Clock::now() - last_progress_.load() : Seconds{0};
}

void Watchdog::rank_has_left(const std::string& reason) {
  const std::lock_guard lock(mutex_);
  if (failed_ || has_lost_a_rank_.exchange(true)) return;
  departure_ = std::make_exception_ptr(TrainingError(reason));
}

bool Watchdog::has_failed() const { return failed_ || fault() != Fault::kNone; }

std::exception_ptr Watchdog::failure() {
  const std::lock_guard lock(mutex_);
  const Fault found = fault();
  if (found == Fault::kNone) return departure_ ? departure_ : failure_;
  const std::string message = (*explanations_.at(status_.explanation))(status_.difference);
  return found == Fault::kLate ? std::make_exception_ptr(DeadlineError(message))
                               : std::make_exception_ptr(TrainingError(message));
}

std::string Watchdog::failure_message() { return aborted_ ? message_of(failure()) : ""; }

void Watchdog::check() {
  if (!has_failed()) return;
  raised_ = true;
  std::rethrow_exception(failure());
}

void Watchdog::fail(std::exception_ptr error, bool drained) noexcept {
  bool first = false;
  {
    const std::lock_guard lock(mutex_);
    first = !failed_;
    if (first) {
      failure_ = std::move(error);
      drained_ = drained;
    }
    failed_ = true;
  }
  if (!first) {
    // The caller may be about to exit, and the other ranks should hear why.
    poll_for(kGrace, [&] { return aborted_.load(); });
    return;
  }
  // A stream that is stuck without a fault has nothing to flush.
  if (fault() != Fault::kNone || !is_waiting()) std::this_thread::sleep_for(kFlush);
  // Before any link is aborted: an aborted collective ends as if it had worked, and the marker
  // after it must already find this word set, or an update would use its garbage.
  __atomic_store_n(&status_.stop, 1, __ATOMIC_SEQ_CST);
  const std::string reason = message_of(failure());
  for (const std::shared_ptr<Link>& link : links()) link->abort(reason);
  aborted_ = true;
}

void Watchdog::fail_and_print(std::exception_ptr error) {
  fail(std::move(error));
  if (raised_) return;
  std::fprintf(stderr, "fastdp has stopped on rank %d: %s\n", rank_, message_of(failure()).c_str());
}

void Watchdog::inspect() {
  // Ranks that disagree go on to queue collectives that do not match, so the stream may be stuck.
  if (fault() != Fault::kNone) return fail_and_print(nullptr);

  for (const std::shared_ptr<Link>& link : links()) {
    const std::string problem = link->poll();
    if (problem.empty()) continue;
    // A rank that found a disagreement leaves. Let our stream reach the same fault first.
    poll_for(kGrace, [&] { return has_failed() || !is_waiting(); });
    return fail_and_print(std::make_exception_ptr(TrainingError(problem)));
  }

  const uint64_t passed = __atomic_load_n(&status_.marker, __ATOMIC_RELAXED);
  if (std::exchange(passed_, passed) != passed || !is_waiting()) last_progress_ = Clock::now();
  if (has_lost_a_rank_ && stalled_for() > kGrace) return fail_and_print(nullptr);
  if (stalled_for() < timeout_) return;
  fail_and_print(std::make_exception_ptr(
      DeadlineError(gave_up(rank_, timeout_, "the other ranks to join an NCCL collective"))));
}

}  // namespace fastdp::cuda
