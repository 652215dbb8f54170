// A thread that runs work in order.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <future>
#include <thread>

namespace simulation {

using Clock = std::chrono::steady_clock;
// Ready when a worker has got to a place in its queue, with the time at which it did.
using Mark = std::shared_future<Clock::time_point>;

class Worker {
 public:
  ~Worker() {
    if (!thread_.joinable()) return;
    push(nullptr);
    thread_.join();
  }

  // The thread starts on first use, since torch makes streams by the hundred.
  void push(std::function<void()> work) {
    ++unfinished_;
    const std::lock_guard lock(mutex_);
    if (!thread_.joinable()) thread_ = std::thread(&Worker::serve, this);
    queue_.push_back(std::move(work));
    wake_.notify_one();
  }

  Mark mark() {
    const auto reached = std::make_shared<std::promise<Clock::time_point>>();
    const Mark future = reached->get_future();
    push([reached] { reached->set_value(Clock::now()); });
    return future;
  }

  bool is_idle() const { return unfinished_ == 0; }

  void drain() {
    if (!is_idle()) mark().wait();
  }

 private:
  void serve() {
    for (; const std::function<void()> work = pop(); --unfinished_) work();
  }

  std::function<void()> pop() {
    std::unique_lock lock(mutex_);
    wake_.wait(lock, [&] { return !queue_.empty(); });
    std::function<void()> work = std::move(queue_.front());
    queue_.pop_front();
    return work;
  }

  std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<std::function<void()>> queue_;
  std::atomic<int> unfinished_{0};
  std::thread thread_;
};

}  // namespace simulation
