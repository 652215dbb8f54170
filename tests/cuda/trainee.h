// One rank of a small model, driven as torch drives it: from streams of its own, never waiting.
#pragma once

#include "core/engine.h"
#include "cuda/gpu_ranks.h"

namespace fastdp::test {

// Three dtypes make buckets of their own; with four ranks, some own nothing of the smallest. The
// widest takes several chunks.
inline std::shared_ptr<const Plan> trainee_plan(int ranks, bool shards = true) {
  const Role sharded = shards && ranks > 1 ? Role::kSharded : Role::kReplicated;
  const auto plan = std::make_shared<Plan>(
      std::vector<ParameterSpec>{{"wide", 1100, DType::kFloat32, sharded},
                                 {"half", 77, DType::kFloat16, Role::kReplicated},
                                 {"brain", 300, DType::kBFloat16, sharded},
                                 {"last", 130, DType::kFloat32, sharded}},
      ranks, 512);
  plan->chunk_bytes = 2048;
  return plan;
}

class Trainee {
 public:
  // A single rank, on any device, passes no transport.
  Trainee(std::shared_ptr<const Plan> plan, const std::shared_ptr<Device>& device,
          const std::shared_ptr<Transport>& transport, int rank)
      : plan(plan),
        pending(device->allocate(plan->size() * sizeof(float))),
        engine(plan, device, transport, rank, pending.as<float>()),
        device_(device),
        steps_(plan->size()) {
    const std::vector<float> ones(plan->size(), 1);
    device->upload(pending.at(0), ones.data(), pending.bytes);
    std::vector<char*> addresses;
    for (int index = 0; index < plan->size(); ++index) {
      const ParameterSpec& spec = plan->parameters[index];
      const int64_t bytes = spec.count * size_of(spec.dtype);
      weights.push_back(device->allocate(bytes));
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
      const ParameterSpec& spec = plan->parameters[index];
      const Buffer& state = states_[index];
      step.updates.push_back({index,
                              0,
                              spec.dtype,
                              spec.count,
                              weights[index].at(0),
                              spec.role == Role::kSharded ? nullptr : gradients[index].at(0),
                              &steps_[index],
                              spec.dtype == DType::kFloat32 ? nullptr : state.as<float>(),
                              {state.at(state_bytes(index)), state.at(2 * state_bytes(index))}});
    }
    return step;
  }

  // Collective if anything is sharded, and otherwise local.
  void step(Stream stream, double lr = 0.125) {
    const Step step = adam(lr);
    if (plan->has_shards()) return engine.step(step, stream);
    update_locally(*device_, step.groups, step.updates, stream);
    engine.note_step(step.groups, {}, steps_[0]);
  }

  // The master, if any, and Adam's moments.
  const Buffer& state(int index) const { return states_[index]; }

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

  std::shared_ptr<Device> device_;
  std::vector<Buffer> states_;
  std::vector<float> steps_;
};

}  // namespace fastdp::test
