#include "cuda/background.h"

#include <cuda_runtime_api.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>

namespace fastdp::cuda {
namespace {

using Clock = std::chrono::steady_clock;

constexpr Seconds kInterval{0.01};
constexpr Seconds kExitWait{5};

std::atomic<pid_t> owner{0};
// Sequentially consistent: a step either sees `exiting`, or is seen in `running`.
std::atomic<bool> exiting{false};
std::atomic<int> running{0};

// No step may be inside CUDA or NCCL while their own exit handlers take them apart.
void stop_steps() {
  exiting = true;
  if (!is_forked()) poll_for(kExitWait, [] { return running == 0; });
}

// False if it is too late to run anything.
bool unless_exiting(const std::function<void()>& body) {
  ++running;
  const bool allowed = !exiting;
  if (allowed) body();
  --running;
  return allowed;
}

void repeat(int gpu, const std::function<bool()>& step) {
  unless_exiting([gpu] {
    cudaSetDevice(gpu);
    // Otherwise a call from here would spoil a graph that the script happens to be capturing.
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    cudaThreadExchangeStreamCaptureMode(&mode);
  });
  bool done = false;
  while (unless_exiting([&] { done = step(); }) && !done) std::this_thread::sleep_for(kInterval);
}

}  // namespace

void prepare_background() {
  static std::once_flag once;
  std::call_once(once, [] {
    owner = getpid();
    std::atexit(stop_steps);  // after CUDA's handlers, so it runs before them
  });
}

bool is_forked() noexcept { return owner != getpid(); }

void in_background(int gpu, Seconds max_wait, std::function<bool()> step) noexcept {
  if (is_forked() || exiting) return;
  const auto finished = std::make_shared<std::atomic<bool>>(false);
  try {
    std::thread([gpu, finished, step = std::move(step)]() mutable {
      repeat(gpu, step);
      step = nullptr;  // the caller also waits for what the step held to be released
      *finished = true;
    }).detach();
  } catch (const std::system_error&) {
    return;  // out of threads: a leak does less harm than ending the process
  }
  poll_for(max_wait, [&] { return finished->load(); });
}

bool poll_for(Seconds limit, const std::function<bool()>& done) {
  const auto start = Clock::now();
  while (!done()) {
    const Seconds waited = Clock::now() - start;
    if (waited >= limit) return false;
    std::this_thread::sleep_for(std::clamp(waited / 8, Seconds{2e-5}, kInterval));
  }
  return true;
}

}  // namespace fastdp::cuda
