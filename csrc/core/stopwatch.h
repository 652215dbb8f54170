// Where the host's time inside the engine goes. A GPU's work is only queued there, so on GPUs the
// monitor times the caller's stream instead.
#pragma once

#include <array>
#include <chrono>

namespace fastdp {

// Reads no clock unless it is running. One thread at a time, as for the engine.
class Stopwatch {
 public:
  enum Account { kWaiting, kCommunication, kUpdate, kOutside };

  // Charges `account` for as long as it lives. An inner lap takes its time from the outer one.
  class Lap {
   public:
    Lap(Stopwatch& watch, Account account)
        : watch_(watch.running ? &watch : nullptr),
          outer_(watch_ ? watch.switch_to(account) : kOutside) {}
    Lap(const Lap&) = delete;
    ~Lap() {
      if (watch_) watch_->switch_to(outer_);
    }

   private:
    Stopwatch* watch_;
    Account outer_;
  };

  bool running = false;
  // Totals so far, by account.
  std::array<double, kOutside> seconds{};

 private:
  using Clock = std::chrono::steady_clock;

  Account switch_to(Account next) {
    const Account previous = account_;
    const Clock::time_point now = Clock::now();
    if (previous != kOutside) {
      seconds[previous] += std::chrono::duration<double>(now - since_).count();
    }
    account_ = next;
    since_ = now;
    return previous;
  }

  Account account_ = kOutside;
  Clock::time_point since_;
};

}  // namespace fastdp
