// Ranks that disagree, stall, fail or leave; and who frees what, when. For the simulation only.
#include <sys/wait.h>
#include <unistd.h>

#include <future>

#include "cuda/background.h"
#include "cuda/simulation/simulation.h"
#include "cuda/tests.h"
#include "cuda/trainee.h"

namespace fastdp::test {
namespace {

// Never reached in a test that passes, so a failure that only a timeout would end is an error.
constexpr Seconds kLong{60};

struct Rank {
  Rank(Way way, const Group& group)
      : device(cuda::make_device(gpu_of(group.rank), group)),
        trainee(plan_of(group), device, connect(way, device, *plan_of(group), group), group.rank),
        stream(gpu_of(group.rank), true) {
    for (const Buffer& gradient : trainee.gradients) {
      const std::string positive(gradient.bytes, 0x3c);
      device->upload(gradient.at(0), positive.data(), gradient.bytes);
    }
  }

  static std::shared_ptr<const Plan> plan_of(const Group& group) {
    return trainee_plan(group.size);
  }

  void queue_step() {
    trainee.backward(stream.handle());
    trainee.engine.step(trainee.adam(), stream.handle());
  }

  // As a script that calls loss.item(): only the watchdog can end this wait.
  void wait_in_torch() {
    stream.wait();
    trainee.engine.check();
  }

  bool has_trained() {
    device->lead(stream.handle());
    for (int index = 0; index < trainee.plan->size(); ++index) {
      const Buffer& weight = trainee.weights[index];
      if (stream.read(weight) != std::string(weight.bytes, '\0')) return true;
    }
    return false;
  }

  std::shared_ptr<Device> device;
  Trainee trainee;
  CallerStream stream;
};

// Rank 0 sees it first and gives up, while its report is still on the way to the others.
void check_disagreement(Way way) {
  run_ranks(3, kLong, [&](const Group& group) {
    Rank rank(way, group);
    rank.trainee.backward(0);
    rank.device->finish();
    meet(group);
    simulation::settings.network_delay_us = 100000;
    expect_error<TrainingError>({"lr differs between rank 0 and rank 2"}, [&] {
      rank.trainee.engine.step(rank.trainee.adam(group.rank == 2 ? 0.5 : 0.125), 0);
      rank.queue_step();
      rank.wait_in_torch();
    });
    CHECK(!rank.has_trained(), name_of(way), ": weights changed after a disagreement");
    CHECK(!rank.trainee.engine.intact(), "the step counts are ahead of the state");
  });
  simulation::settings.network_delay_us = 0;
}

// Past the header, the two queue collectives that do not match.
void check_different_calls(Way way) {
  run_ranks(2, kLong, [&](const Group& group) {
    Rank rank(way, group);
    expect_error<TrainingError>({"rank 0 is averaging gradients while rank 1 is in"}, [&] {
      if (group.rank == 0) rank.trainee.backward(0);
      rank.trainee.engine.step(rank.trainee.adam(), 0);
      rank.wait_in_torch();
    });
  });
}

// Rank 1 averages its gradients, then stalls until rank 0 has given up on its step.
void check_stall(Way way) {
  std::promise<void> given_up;
  run_ranks(2, kLong, [&](Group group) {
    if (group.rank == 0) group.timeout = Seconds(2);
    Rank rank(way, group);
    meet(group);
    rank.trainee.backward(0);
    if (group.rank == 1) return given_up.get_future().wait();
    const char* awaited = way == Way::kPeer ? "rank 1 to reach the same" : "NCCL";
    expect_error<DeadlineError>({"rank 0 gave up after 2 s", awaited}, [&] {
      rank.trainee.engine.step(rank.trainee.adam(), 0);
      rank.wait_in_torch();
    });
    CHECK(!rank.has_trained(), name_of(way), ": weights changed after a timeout");
    CHECK(!rank.trainee.engine.intact(), "the step counts are ahead of the state");
    given_up.set_value();
  });
}

// The same, with the host blocked inside NCCL behind a full queue.
void check_stall_inside_nccl() {
  if (getenv("FASTDP_NCCL_NONBLOCKING")) return;
  const int depth = simulation::settings.nccl_queue_depth.exchange(1);
  std::promise<void> given_up;
  run_ranks(2, kLong, [&](Group group) {
    if (group.rank == 0) group.timeout = Seconds(2);
    Rank rank(Way::kNccl, group);
    if (group.rank == 1) return given_up.get_future().wait();
    expect_error<DeadlineError>({"rank 0 gave up after 2 s"}, [&] {
      for (int step = 0; step < 2; ++step) rank.queue_step();
    });
    given_up.set_value();
  });
  simulation::settings.nccl_queue_depth = depth;
}

// Rank 1 takes part in the set-up, and is then too late to NCCL's own.
void check_stall_while_connecting() {
  std::promise<void> given_up;
  run_ranks(2, kLong, [&](Group group) {
    if (group.rank == 0) {
      group.timeout = Seconds(1);
    } else {
      group.all_gather = [&, calls = 0, gather = group.all_gather](const auto& ours) mutable {
        const auto all = gather(ours);
        if (++calls == 2) given_up.get_future().wait();  // it has NCCL's id now
        return all;
      };
    }
    const std::shared_ptr<Device> device = cuda::make_device(gpu_of(group.rank), group);
    const auto connect = [&] { cuda::make_nccl_communicator(device, group); };
    if (group.rank == 1) return expect_error<TrainingError>({"NCCL"}, connect);
    expect_error<DeadlineError>({"the other ranks in ncclCommInitRankConfig"}, connect);
    given_up.set_value();
  });
}

// Rank 1 fails with a sound step still queued. That step must reach rank 0, and the next must not.
void check_failure(Way way) {
  run_ranks(2, kLong, [&](const Group& group) {
    Rank rank(way, group);
    rank.queue_step();
    if (group.rank == 1) {
      rank.trainee.engine.fail("out of patience");
      CHECK(rank.trainee.engine.intact(), name_of(way), ": a whole step cannot be saved");
      return;
    }
    CHECK(rank.has_trained(), name_of(way), ": the last sound step was lost");
    const auto words = way == Way::kPeer
                           ? std::vector<std::string>{"rank 1 failed: out of patience"}
                           : std::vector<std::string>{"NCCL 2.99.1", "CUDA driver"};
    expect_error<TrainingError>(words, [&] {
      rank.queue_step();
      rank.wait_in_torch();
    });
  });
}

// Rank 1 drops everything as soon as it has queued its last step.
void check_leaving(Way way) {
  run_ranks(2, kLong, [&](const Group& group) {
    Rank rank(way, group);
    rank.queue_step();
    if (group.rank == 1) return;
    rank.wait_in_torch();
    CHECK(rank.has_trained(), name_of(way), ": the last step was lost");
    // NCCL cannot tell. In a real job, fastdp/parallel/peers/side_channel.py does.
    if (way == Way::kNccl) cuda::rank_has_left(rank.device, rank_is_gone(1, 0, ""));
    expect_error<TrainingError>({"rank 1 has exited or closed its model"}, [&] {
      rank.queue_step();
      rank.wait_in_torch();
    });
  });
}

// One rank's problem makes all fall back, and leaves their devices fit for NCCL.
void check_fall_back(std::atomic<int>& fault, const std::string& words) {
  fault = gpu_of(1);
  run_ranks(3, kLong, [&](const Group& group) {
    const auto plan = trainee_plan(group.size);
    const std::shared_ptr<Device> device = cuda::make_device(gpu_of(group.rank), group);
    expect_error<UnavailableError>({words}, [&] { connect(Way::kPeer, device, *plan, group); });
    Trainee trainee(plan, device, connect(Way::kNccl, device, *plan, group), group.rank);
    trainee.backward(0);
    device->finish();
  });
  fault = -1;
}

void check_refusals() {
  expect_error<TrainingError>({"cudaSetDevice", "CUDA driver", "CUDA runtime", "NCCL 2.99.1"},
                              [] { cuda::make_device(99, Group{}); });
  const std::shared_ptr<Device> device = cuda::make_device(gpu_of(0), Group{});
  expect_error<TrainingError>({"cudaMalloc of 1099511627776 bytes", "empty_cache"},
                              [&] { device->allocate(int64_t{1} << 40); });
  const CallerStream stream(gpu_of(0), false);
  simulation::capturing_stream = reinterpret_cast<cudaStream_t>(stream.handle());
  expect_error<InputError>({"CUDA graph capture"}, [&] { device->follow(stream.handle()); });
  simulation::capturing_stream = nullptr;
}

// The stand-in objects if any memory is freed while another rank maps it.
void check_one_rank_closes_first() {
  run_ranks(2, kLong, [](const Group& group) {
    auto rank = std::make_unique<Rank>(Way::kPeer, group);
    rank->queue_step();
    rank->wait_in_torch();
    const Buffer weight = rank->trainee.weights[0];
    const std::string trained = rank->stream.read(weight);
    if (group.rank == 0) rank.reset();
    meet(group);
    rank.reset();
    CHECK(CallerStream(gpu_of(group.rank), true).read(weight) == trained, "the weight was lost");
  });
}

void check_destructors_never_hang() {
  std::shared_ptr<Device> device = cuda::make_device(gpu_of(0), Group{});
  Buffer buffer = device->allocate(4);
  std::promise<void> destroyed;
  {
    const cuda::OnGpu on(gpu_of(0));
    simulation::enqueue(cuda::CudaDevice::from(device)->queue().stream,
                        [signal = destroyed.get_future().share()] { signal.wait(); });
  }
  device->zero(buffer.at(0), buffer.bytes);
  const int live = simulation::live_objects;
  if (const pid_t child = fork()) {
    int status = -1;
    waitpid(child, &status, 0);
    CHECK(status == 0, "a forked child ended with ", status);
  } else {
    buffer = {};
    device.reset();
    _exit(simulation::live_objects != live);
  }
  buffer = {};
  device.reset();
  CHECK(simulation::live_objects == live, "memory was freed under a queued kernel");
  destroyed.set_value();
}

}  // namespace

void test_failures() {
  simulation::settings.nccl_reports_lost_ranks = true;
  for (const Way way : ways()) {
    check_disagreement(way);
    check_different_calls(way);
    check_stall(way);
    check_failure(way);
  }
  check_stall_inside_nccl();
  check_stall_while_connecting();
  check_fall_back(simulation::settings.gpu_refusing_ipc, "rank 1 cannot share GPU memory: cudaIpc");
  check_fall_back(simulation::settings.gpu_with_dead_ipc, "did not read back");
  check_refusals();
}

void test_lifetimes() {
  check_destructors_never_hang();  // first: it counts everything that is alive
  check_one_rank_closes_first();
  for (const Way way : ways()) check_leaving(way);
}

}  // namespace fastdp::test
