// Work that must not hold up the thread that asks for it.
//
// Freeing anything in CUDA or NCCL can wait for kernels, and those can wait for a rank that is
// gone. Our destructors run wherever Python drops a reference: in the garbage collector, during a
// graph capture, at exit, in a forked child. So they only hand a job to another thread.
#pragma once

#include <functional>

#include "core/group.h"

namespace fastdp::cuda {

// Call after CUDA has started, and before anything below.
void prepare_background();

// True in a child forked after that, where neither CUDA nor our threads exist.
bool is_forked() noexcept;

// Calls `step` on a new thread, with `gpu` current, every few milliseconds until it returns true or
// the process exits. Waits for that at most `max_wait`. `step` must not throw or hold a Group.
void in_background(int gpu, Seconds max_wait, std::function<bool()> step) noexcept;

// Calls `done` until it returns true or `limit` has passed, and returns its last answer.
bool poll_for(Seconds limit, const std::function<bool()>& done);

}  // namespace fastdp::cuda
