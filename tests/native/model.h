// One rank's fp32 model on a CPU, with its engine and SGD.
#pragma once

#include <algorithm>

#include "core/engine.h"
#include "native/thread_ranks.h"

namespace fastdp::test {

// Parameters called "p0", "p1" and so on.
inline std::shared_ptr<Plan> plan_of(const std::vector<int64_t>& counts, Role role, int ranks,
                                     int64_t bucket_cap_bytes = 1 << 20) {
  std::vector<ParameterSpec> specs;
  for (const int64_t count : counts) {
    specs.push_back({text("p", specs.size()), count, DType::kFloat32, role});
  }
  return std::make_shared<Plan>(specs, ranks, bucket_cap_bytes);
}

struct Model {
  explicit Model(const CpuRank& self)
      : self(self),
        pending(self.plan->size(), 1),
        steps(self.plan->size()),
        engine(self.plan, self.device, self.transport, self.rank, pending.data()) {
    std::vector<char*> addresses;
    for (const ParameterSpec& spec : self.plan->parameters) {
      gradients.emplace_back(spec.count);
      addresses.push_back(bytes_of(weights.emplace_back(spec.count)));
    }
    engine.bind_weights(addresses);
  }

  static char* bytes_of(std::vector<float>& values) {
    return reinterpret_cast<char*>(values.data());
  }

  // Every element of this rank's gradient is twice its rank, so the mean is ranks - 1.
  void backward(const Step& step = {}) {
    engine.begin_backward(Overlap::kReduce, {}, step);
    for (int index = self.plan->size() - 1; index >= 0; --index) {
      if (self.plan->placements[index].bucket < 0) continue;
      std::fill(gradients[index].begin(), gradients[index].end(), 2 * self.rank);
      engine.mark_ready(index, Gradient::kDense, bytes_of(gradients[index]), 0);
    }
    engine.finish_backward(0);
  }

  Step sgd(double lr = 1) {
    Step step{0, {{Rule::kSgd, lr}}, {}};
    for (int index = 0; index < self.plan->size(); ++index) {
      const ParameterSpec& spec = self.plan->parameters[index];
      if (spec.role == Role::kWatched) continue;
      const char* gradient = spec.role == Role::kSharded ? nullptr : bytes_of(gradients[index]);
      step.updates.push_back({index,
                              0,
                              spec.dtype,
                              spec.count,
                              bytes_of(weights[index]),
                              gradient,
                              &steps[index],
                              nullptr,
                              {}});
    }
    return step;
  }

  void expect_weights(float want) const {
    for (const std::vector<float>& weight : weights) {
      for (const float value : weight) CHECK(value == want, value, " on rank ", self.rank);
    }
  }

  const CpuRank& self;
  std::vector<float> pending, steps;
  std::vector<std::vector<float>> weights, gradients;
  Engine engine;
};

}  // namespace fastdp::test
