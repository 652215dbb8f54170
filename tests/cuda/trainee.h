// One rank of a small model, driven as torch drives it: from streams of its own, never waiting.
#pragma once

#include "core/engine.h"
#include "cuda/gpu_ranks.h"

namespace fastdp::test {

// Two dtypes make two launches of one update; with four ranks, some own nothing of the second.
inline std::shared_ptr<const Plan> trainee_plan(int ranks) {
  const Role sharded = ranks > 1 ? Role::kSharded : Role::kReplicated;
  return std::make_shared<Plan>(
      std::vector<ParameterSpec>{{"wide", 1100, DType::kFloat32, sharded, 2},
                                 {"half", 77, DType::kFloat16, Role::kReplicated, 2},
                                 {"brain", 300, DType::kBFloat16, sharded, 2},
                                 {"last", 130, DType::kFloat32, sharded, 2}},
      ranks, 512, true);
}

class Trainee {
 public:
  // A single rank, on any device, passes no transport.
  Trainee(std::shared_ptr<const Plan> plan, const std::shared_ptr<Device>& device,
          const std::shared_ptr<Transport>& transport, int rank)
      : plan(plan),
        pending(device->allocate(plan->size() * sizeof(float))),
        engine(plan, device, transport, rank, pending.as<float>()),
        steps_(plan->size()) {
    const std::vector<float> ones(plan->size(), 1);
    device->upload(pending.at(0), ones.data(), pending.bytes);
    std::vector<char*> addresses;
    for (int index = 0; index < plan->size(); ++index) {
      const ParameterSpec& spec = plan->parameters[index];
      const Placement& placement = plan->placements[index];
      const int64_t size = size_of(spec.dtype), bytes = spec.count * size;
      const int64_t offset =
          plan->buckets[placement.bucket].weight_offset + placement.offset * size;
      weights.push_back(spec.role == Role::kSharded ? transport->weights().slice(offset, bytes)
                                                    : device->allocate(bytes));
      gradients.push_back(device->allocate(bytes));
      states_.push_back(device->allocate(3 * state_bytes(index)));
      addresses.push_back(weights.back().at(0));
    }
    engine.bind_weights(addresses);
    device->finish();
  }

  Step adam(double lr = 0.125) {
    Step step;
    step.groups = {{Rule::kAdam, lr, 0.01, 0.9, 0.99, 0, 1e-3}};
    for (int index = 0; index < plan->size(); ++index) {
      Update& update = step.updates.emplace_back(Update{index, 0, nullptr, &steps_[index], {}, {}});
      if (plan->parameters[index].role == Role::kSharded) continue;
      update.gradient = gradients[index].at(0);
      update.master = states_[index].as<float>();
      for (int k = 0; k < 2; ++k) update.state[k] = states_[index].at((k + 1) * state_bytes(index));
    }
    return step;
  }

  // Offers whatever the gradients hold.
  void backward(Stream stream) {
    engine.begin_backward(Overlap::kReduce, {}, {});
    for (int index = plan->size() - 1; index >= 0; --index) {
      engine.mark_ready(index, Gradient::kDense, gradients[index].at(0), stream);
    }
    engine.finish_backward(stream);
  }

  const std::shared_ptr<const Plan> plan;
  const Buffer pending;
  Engine engine;
  std::vector<Buffer> weights, gradients;

 private:
  int64_t state_bytes(int index) const { return (plan->parameters[index].count + 3) / 4 * 16; }

  std::vector<Buffer> states_;
  std::vector<float> steps_;
};

}  // namespace fastdp::test
