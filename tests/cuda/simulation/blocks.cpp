// Runs a block's threads as fibers.
//
// ThreadSanitizer is told that they are unordered except at barriers, so it reports a race between
// them even though they take turns. This file is built without it: its bookkeeping is no race.
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

#include "cuda/simulation/simulation.h"

#ifdef FASTDP_THREAD_SANITIZER
#include <sanitizer/tsan_interface.h>
#elif defined(__SANITIZE_ADDRESS__)
#include <sanitizer/common_interface_defs.h>
#endif

thread_local uint3 threadIdx, blockIdx, blockDim, gridDim;

namespace simulation {
namespace {

constexpr unsigned kMaxThreads = 256;
constexpr size_t kStackBytes = 256 << 10;

enum class State { kRunning, kAtBarrier, kAtShuffle, kFinished };

struct Fiber {
  ucontext_t context;
  void* sanitizer = nullptr;
  const void* stack = nullptr;
  size_t stack_bytes = 0;
  State state = State::kFinished;
};

#ifdef FASTDP_THREAD_SANITIZER
void release(void* edge) { __tsan_release(edge); }
void acquire(void* edge) { __tsan_acquire(edge); }
void declare(Fiber& fiber) { fiber.sanitizer = __tsan_create_fiber(0); }
void retire(Fiber& fiber) { __tsan_destroy_fiber(fiber.sanitizer); }
void arrive(Fiber&) {}
void switch_fibers(Fiber& from, Fiber& to) {
  from.sanitizer = __tsan_get_current_fiber();
  __tsan_switch_to_fiber(to.sanitizer, __tsan_switch_to_fiber_no_sync);
  swapcontext(&from.context, &to.context);
}
#else
void release(void*) {}
void acquire(void*) {}
void declare(Fiber&) {}
void retire(Fiber&) {}
#ifdef __SANITIZE_ADDRESS__
void arrive(Fiber& from) {
  __sanitizer_finish_switch_fiber(nullptr, &from.stack, &from.stack_bytes);
}
void switch_fibers(Fiber& from, Fiber& to) {
  __sanitizer_start_switch_fiber(&from.sanitizer, to.stack, to.stack_bytes);
  swapcontext(&from.context, &to.context);
  __sanitizer_finish_switch_fiber(from.sanitizer, nullptr, nullptr);
}
#else
void arrive(Fiber&) {}
void switch_fibers(Fiber& from, Fiber& to) { swapcontext(&from.context, &to.context); }
#endif
#endif

// One per system thread. Its fibers serve block after block.
struct Multiprocessor {
  ~Multiprocessor() {
    for (unsigned i = 0; i < created; ++i) {
      retire(fibers[i]);
      munmap(const_cast<void*>(fibers[i].stack), kStackBytes);
    }
    delete[] fibers;
  }

  Fiber scheduler;
  Fiber* fibers = new Fiber[kMaxThreads];
  unsigned created = 0;
  const std::function<void()>* kernel = nullptr;
  unsigned barriers = 0, votes = 0, tally = 0, blocks_run = 0;
  // Addresses that name the edges. Barriers alternate between two, or a thread that is slow to
  // leave one would be ordered after another that has reached the next.
  long start, end, barrier[2];
};
thread_local Multiprocessor here;

void suspend(State state) {
  Fiber& fiber = here.fibers[threadIdx.x];
  fiber.state = state;
  switch_fibers(fiber, here.scheduler);
}

void wait_at(State state) {
  long* edge = &here.barrier[here.barriers % 2];
  release(edge);
  suspend(state);
  acquire(edge);
}

void fiber_main() {
  arrive(here.scheduler);
  for (;;) {
    acquire(&here.start);
    (*here.kernel)();
    release(&here.end);
    suspend(State::kFinished);
  }
}

void create(Fiber& fiber) {
  void* stack = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
  getcontext(&fiber.context);
  fiber.context.uc_stack = {stack, 0, kStackBytes};
  makecontext(&fiber.context, fiber_main, 0);
  // Or AddressSanitizer would forget the stack's frames at each switch.
  fiber.context.uc_stack = {};
  fiber.stack = stack;
  fiber.stack_bytes = kStackBytes;
  declare(fiber);
}

}  // namespace

void run_block(unsigned block, unsigned blocks, unsigned threads,
               const std::function<void()>& kernel) {
  while (here.created < threads) create(here.fibers[here.created++]);
  for (unsigned i = 0; i < threads; ++i) here.fibers[i].state = State::kRunning;
  blockIdx = {block, 0, 0};
  gridDim = {blocks, 1, 1};
  blockDim = {threads, 1, 1};
  here.kernel = &kernel;
  const bool backwards = here.blocks_run++ % 2;
  release(&here.start);
  for (;;) {
    unsigned waiting = 0, shuffling = 0, finished = 0;
    for (unsigned turn = 0; turn < threads; ++turn) {
      threadIdx = {backwards ? threads - 1 - turn : turn, 0, 0};
      Fiber& fiber = here.fibers[threadIdx.x];
      if (fiber.state == State::kRunning) switch_fibers(here.scheduler, fiber);
      waiting += fiber.state == State::kAtBarrier;
      shuffling += fiber.state == State::kAtShuffle;
      finished += fiber.state == State::kFinished;
    }
    if (finished == threads) break;
    if (waiting + shuffling + finished < threads) {
      usleep(50);  // some are spinning for another block or rank
    } else if (waiting > 0 && waiting < threads) {
      std::fputs("only some of a block's threads reached __syncthreads\n", stderr);
      std::_Exit(1);
    } else {
      here.tally = here.votes;
      here.votes = 0;
      ++here.barriers;
      for (unsigned i = 0; i < threads; ++i) {
        State& state = here.fibers[i].state;
        if (state == State::kAtShuffle && here.fibers[i ^ 1].state == State::kFinished) {
          std::fputs("a thread shuffled with one that had ended\n", stderr);
          std::_Exit(1);
        }
        if (state != State::kFinished) state = State::kRunning;
      }
    }
  }
  acquire(&here.end);
}

unsigned synchronize_block(bool vote) {
  here.votes += vote;
  wait_at(State::kAtBarrier);
  return here.tally;
}

void synchronize_shuffle() { wait_at(State::kAtShuffle); }

void yield_thread() { suspend(State::kRunning); }

}  // namespace simulation
