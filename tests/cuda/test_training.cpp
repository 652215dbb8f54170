// Whole training runs through the CUDA device and its transports.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstring>

#include "cpu/cpu_device.h"
#include "cuda/tests.h"
#include "cuda/trainee.h"
#include "native/scenario.h"

#ifdef FASTDP_SIMULATED
#include "cuda/simulation/simulation.h"
#endif

namespace fastdp::test {
namespace {

constexpr Overlap kOverlaps[] = {Overlap::kNone, Overlap::kReduce, Overlap::kUpdate};
constexpr Seconds kTimeout{20};
// The host waits for the ranks while the engine learns the order of its buckets.
constexpr int kSteps = Engine::kLearningReductions + 4;

// The mean over ranks [first, last) of small whole numbers: exact in any dtype for 1, 2 or 4 ranks.
std::string gradient(const ParameterSpec& spec, int step, int first, int last) {
  std::string bytes;
  const auto append = [&](auto x) { bytes.append(reinterpret_cast<char*>(&x), sizeof x); };
  for (int64_t i = 0; i < spec.count; ++i) {
    float mean = 0;
    for (int rank = first; rank < last; ++rank) {
      mean += ((i * 7 + rank * 13 + step * 5) % 17 - 8.0f) / (last - first);
    }
    if (spec.dtype == DType::kFloat32) append(mean);
    if (spec.dtype == DType::kFloat16) append(__float2half(mean));
    if (spec.dtype == DType::kBFloat16) append(__float2bfloat16(mean));
  }
  return bytes;
}

// Every weight, before each step and after the last, from one CPU rank that is given the averages.
std::vector<std::string> weights_on_cpu(int ranks) {
  Trainee cpu(trainee_plan(1), std::make_shared<cpu::CpuDevice>(), nullptr, 0);
  std::vector<std::string> history;
  for (int step = 0; step <= kSteps; ++step) {
    for (int index = 0; index < cpu.plan->size(); ++index) {
      history.emplace_back(cpu.weights[index].at(0), cpu.weights[index].bytes);
      const std::string mean = gradient(cpu.plan->parameters[index], step, 0, ranks);
      mean.copy(cpu.gradients[index].at(0), mean.size());
    }
    cpu.step(0);
  }
  return history;
}

// The host queues each steady step without waiting. Meanwhile its streams write each gradient at
// the last moment, overwrite it as soon as they may, and read the weights before and after updates.
void run_ahead(Way way, Overlap overlap, bool shards, const Group& group,
               const std::vector<std::string>& want) {
  const int gpu = gpu_of(group.rank);
  const auto plan = trainee_plan(group.size, shards);
  const std::shared_ptr<Device> device = cuda::make_device(gpu, group);
  Trainee trainee(plan, device, group.size > 1 ? connect(way, device, *plan, group) : nullptr,
                  group.rank);
  // Backward ran parameter 0 on a stream of its own. Only the sharded do: a replicated gradient is
  // read again by step(), and torch would first join the two streams.
  const CallerStream main(gpu, kSimulated), branch(gpu, false);
  const auto stream_of = [&](int index) -> const CallerStream& {
    return index == 0 && plan->has_shards() ? branch : main;
  };
  const int count = plan->size();
  std::vector<Buffer> inputs, before, after;
  for (int i = 0; i < kSteps * count; ++i) {
    const auto bytes = gradient(plan->parameters[i % count], i / count, group.rank, group.rank + 1);
    for (auto* list : {&inputs, &before, &after}) list->push_back(device->allocate(bytes.size()));
    main.copy(inputs[i].at(0), bytes.data(), bytes.size());
    main.wait();
  }
  const auto record = [&](const std::vector<Buffer>& into, int step) {
    for (int index = 0; index < count; ++index) {
      const Buffer& weight = trainee.weights[index];
      main.copy(into[step * count + index].at(0), weight.at(0), weight.bytes);
    }
  };
  meet(group);

  const bool early = overlap == Overlap::kUpdate;
  for (int step = 0; step < kSteps; ++step) {
#ifdef FASTDP_SIMULATED
    if (step == 0) simulation::connections = 0;
    if (step == Engine::kLearningReductions) simulation::blocking_calls = 0;
#endif
    if (early) record(before, step);
    trainee.engine.begin_backward(overlap, {}, early ? trainee.adam() : Step{});
    for (int index = count - 1; index >= 0; --index) {
      const Buffer& lent = trainee.gradients[index];
      stream_of(index).copy(lent.at(0), inputs[step * count + index].at(0), lent.bytes);
      trainee.engine.mark_ready(index, Gradient::kDense, lent.at(0), stream_of(index).handle());
      for (int position = 0; position < trainee.engine.reduction()->released; ++position) {
        const Bucket& bucket = trainee.engine.bucket_at(position);
        for (const int freed : bucket.parameters) {
          if (bucket.sharded) stream_of(freed).poison(trainee.gradients[freed]);
        }
      }
    }
    trainee.engine.finish_backward(main.handle());
    if (&stream_of(0) == &branch) branch.poison(trainee.gradients[0]);
    if (!early) {
      record(before, step);
      trainee.step(main.handle());
    }
    for (int index = 1; index < count; ++index) main.poison(trainee.gradients[index]);
    record(after, step);
  }
#ifdef FASTDP_SIMULATED
  CHECK(simulation::blocking_calls == 0, "a step waited for the GPU, allocated or freed");
  CHECK(simulation::connections == 0, "NCCL connected in a step, where it has no deadline");
  int current = -1;
  cudaGetDevice(&current);
  CHECK(current == 0, "the current GPU was left at ", current);
#endif

  meet(group);
  for (int i = 0; i < kSteps * count; ++i) {
    CHECK(main.read(before[i]) == want[i] && main.read(after[i]) == want[i + count], name_of(way),
          ", overlap ", int(overlap), ", rank ", group.rank, " of ", group.size, ": parameter ",
          i % count, " is wrong in step ", i / count);
  }
  trainee.engine.check();
  const std::string drift = trainee.engine.take_drift();
  CHECK(drift.empty(), drift);
  meet(group);
}

// The host is told of drift some time later, and the ranks go on averaging meanwhile.
void check_drift(Way way, const Group& group) {
  const auto plan = trainee_plan(group.size, false);
  const std::shared_ptr<Device> device = cuda::make_device(gpu_of(group.rank), group);
  Trainee trainee(plan, device, connect(way, device, *plan, group), group.rank);
  meet(group);
  for (int step = 0; step < 3; ++step) {
    const float ours = 2 * group.rank;
    device->upload(trainee.gradients[0].at(0), &ours, sizeof ours);
    device->lead(0);
    trainee.backward(0);
    trainee.step(0, step == 0 ? 1 + group.rank : 1);
  }
  float mean = 0;
  device->download(&mean, trainee.gradients[0].at(0), sizeof mean);
  const std::string drift = trainee.engine.take_drift();
  CHECK(drift.find("lr differs between rank 0 and rank 1") == 0 && mean == 1, drift, mean);
  CHECK(trainee.engine.take_drift().empty(), "drift was reported twice");
  meet(group);
}

#ifdef FASTDP_SIMULATED
// As under DDP: one for each bucket, and none for the step.
void check_nccl_launches(int64_t bucket_cap_bytes) {
  const std::vector<ParameterSpec> specs(3, {"p", 300, DType::kFloat32, Role::kReplicated});
  const auto plan = std::make_shared<Plan>(specs, 2, bucket_cap_bytes);
  run_ranks(2, kTimeout, [&](const Group& group) {
    const std::shared_ptr<Device> device = cuda::make_device(gpu_of(group.rank), group);
    Trainee trainee(plan, device, connect(Way::kNccl, device, *plan, group), group.rank);
    int before = 0;
    for (int step = 0; step < kSteps; ++step) {
      meet(group);
      before = simulation::totals.nccl_launches;
      meet(group);
      trainee.backward(0);
      trainee.step(0);
    }
    meet(group);
    const size_t launches = simulation::totals.nccl_launches - before;
    CHECK(launches == 2 * plan->buckets.size(), launches, " launches on two ranks");
    device->finish();
  });
}
#endif

}  // namespace

void test_training() {
  for (const Way way : ways()) {
    for (const Overlap overlap : kOverlaps) {
      for (const auto& plan :
           {scenario_plan(3), scenario_plan(2, Sharding::kAll, Compression::kBFloat16),
            scenario_plan(2, Sharding::kNone, Compression::kFloat16)}) {
        run_ranks(plan->ranks, kTimeout, [&](const Group& group) {
          const std::shared_ptr<Device> device = cuda::make_device(gpu_of(group.rank), group);
          Scenario scenario(plan, device, connect(way, device, *plan, group), group.rank);
          meet(group);
          scenario.run(overlap);
          meet(group);
        });
      }
    }
    run_ranks(2, kTimeout, [&](const Group& group) { check_drift(way, group); });
  }
#ifdef FASTDP_SIMULATED
  for (const int64_t bucket_cap_bytes : {1, 1 << 20}) check_nccl_launches(bucket_cap_bytes);
#endif
}

void test_stream_order() {
  for (const int ranks : {1, 2, 4}) {
    const std::vector<std::string> want = weights_on_cpu(ranks);
    for (const Way way : ranks > 1 ? ways() : std::vector{Way::kNccl}) {
      for (const Overlap overlap : kOverlaps) {
        for (const bool shards : ranks == 2 ? std::vector{true, false} : std::vector{true}) {
          run_ranks(ranks, kTimeout,
                    [&](const Group& g) { run_ahead(way, overlap, shards, g, want); });
        }
      }
    }
  }
}

}  // namespace fastdp::test
