// A short training run over any device and transport, checked against plain arithmetic.
//
// It does what scripts do between the engine's calls: it accumulates, clips, skips a step, leaves
// parameters unused, and reads gradients, weights and state, on rank 0 alone where that is allowed.
#pragma once

#include <cmath>

#include "core/engine.h"
#include "native/check.h"

namespace fastdp::test {

inline std::shared_ptr<const Plan> scenario_plan(int ranks) {
  const auto spec = [](const char* name, int64_t count, Role role) {
    return ParameterSpec{name, count, DType::kFloat32, role, 1};
  };
  return std::make_shared<Plan>(
      std::vector{spec("odd", 333, Role::kSharded), spec("replicated", 131, Role::kReplicated),
                  spec("rank 0 only", 70, Role::kSharded), spec("unused", 5, Role::kSharded),
                  spec("empty", 0, Role::kSharded), spec("scalar", 1, Role::kSharded),
                  spec("last", 600, Role::kSharded)},
      ranks, 1024, true);
}

class Scenario {
 public:
  Scenario(std::shared_ptr<const Plan> plan, std::shared_ptr<Device> device,
           std::shared_ptr<Transport> transport, int rank)
      : plan_(plan),
        device_(device),
        transport_(transport),
        rank_(rank),
        pending_(device->allocate(plan->size() * sizeof(float))),
        table_(device->allocate(plan->ranks * plan->size() * sizeof(double))),
        engine_(plan, device, transport, rank, pending_.as<float>()),
        parameters_(plan->size()) {
    std::vector<char*> addresses;
    for (int index = 0; index < plan->size(); ++index) {
      const int64_t count = plan->parameters[index].count, bytes = count * sizeof(float);
      const Placement& placement = plan->placements[index];
      const int64_t offset = plan->buckets[placement.bucket].weight_offset + placement.offset * 4;
      Parameter& p = parameters_[index];
      p.weight =
          sharded(index) ? transport->weights().slice(offset, bytes) : device->allocate(bytes);
      p.gradient = device->allocate(bytes);
      p.momentum = device->allocate(bytes);
      p.want_weight = p.want_gradient = p.want_momentum = std::vector<float>(count);
      addresses.push_back(p.weight.at(0));
    }
    engine_.bind_weights(addresses);
    set_pending(1);
  }

  void run(Overlap overlap) {
    for (int iteration = 0; iteration < 4; ++iteration) {
      backward(overlap, false);
      if (overlap != Overlap::kUpdate) {
        if (iteration == 1) {
          clip();
          backward(overlap, true);
        }
        if (reads_now()) check_gradients();
        check_weights();
        if (iteration == 2) continue;
        engine_.step(make_step(), kStream);
      }
      update_reference();
      check_weights();
      if (rank_ == 0 && transport_->one_sided()) check_state();
      if (iteration == 0) check_broadcast();
    }
  }

 private:
  static constexpr Stream kStream = 0;
  static constexpr float kRate = 0.125f, kMomentum = 0.5f, kClip = 0.25f;
  static constexpr int kRankZeroOnly = 2, kUnused = 3;

  struct Parameter {
    Buffer weight, gradient, momentum;
    float step = 0;
    std::vector<float> want_weight, want_gradient, want_momentum;
  };

  bool sharded(int index) const { return plan_->parameters[index].role == Role::kSharded; }
  bool reads_now() const { return rank_ == 0 || !transport_->one_sided(); }
  static bool uses(int rank, int index) {
    return index != kUnused && (index != kRankZeroOnly || rank == 0);
  }
  float local_gradient(int rank, int index, int64_t i) const {
    return uses(rank, index) ? (i * 7 + rank * 13 + index * 3 + rounds_ * 5) % 17 - 8.0f : 0;
  }

  void set_pending(float factor) {
    const std::vector<float> factors(plan_->size(), factor);
    device_->upload(pending_.at(0), factors.data(), pending_.bytes);
  }

  Step make_step() {
    Step step;
    step.groups.resize(1);
    step.groups[0].lr = kRate;
    step.groups[0].momentum = kMomentum;
    for (int index = 0; index < plan_->size(); ++index) {
      Parameter& p = parameters_[index];
      if (index == kUnused) continue;
      Update& update = step.updates.emplace_back(Update{index, 0, nullptr, &p.step, nullptr, {}});
      if (sharded(index)) continue;
      update.gradient = p.gradient.at(0);
      update.state[0] = p.momentum.at(0);
    }
    return step;
  }

  void backward(Overlap overlap, bool accumulate) {
    ++rounds_;
    std::vector<int> carried;
    for (int index = 0; accumulate && index < plan_->size(); ++index) {
      if (sharded(index) && index != kUnused) carried.push_back(index);
    }
    engine_.begin_backward(overlap, carried, overlap == Overlap::kUpdate ? make_step() : Step{});
    for (int turn = 0; turn < plan_->size(); ++turn) {
      // Gradients arrive in a different order on odd ranks.
      const int index = rank_ % 2 ? turn : plan_->size() - 1 - turn;
      Parameter& p = parameters_[index];
      std::vector<float> local(p.want_gradient.size());
      for (size_t i = 0; i < local.size(); ++i) {
        local[i] = local_gradient(rank_, index, i);
        float sum = 0;
        for (int rank = 0; rank < plan_->ranks; ++rank) sum += local_gradient(rank, index, i);
        const bool kept = accumulate && sharded(index);
        p.want_gradient[i] = (kept ? p.want_gradient[i] : 0) + sum / plan_->ranks;
      }
      if (!uses(rank_, index)) continue;
      device_->upload(p.gradient.at(0), local.data(), p.gradient.bytes);
      engine_.mark_ready(index, Gradient::kDense, p.gradient.at(0), kStream);
    }
    const std::vector<int> elsewhere = engine_.finish_backward(kStream);
    const bool lacks = rank_ != 0 && !accumulate;
    CHECK(elsewhere == (lacks ? std::vector{kRankZeroOnly} : std::vector<int>{}), "rank ", rank_);
    set_pending(1);
  }

  void clip() {
    check_norms();
    set_pending(kClip);
    for (Parameter& p : parameters_) {
      for (float& value : p.want_gradient) value *= kClip;
    }
  }

  void update_reference() {
    for (Parameter& p : parameters_) {
      for (size_t i = 0; i < p.want_weight.size(); ++i) {
        p.want_momentum[i] = kMomentum * p.want_momentum[i] + p.want_gradient[i];
        p.want_weight[i] -= kRate * p.want_momentum[i];
      }
    }
  }

  void expect(const char* what, int index, const char* data, const float* want, int64_t count) {
    std::vector<float> got(count);
    device_->download(got.data(), data, count * sizeof(float));
    for (int64_t i = 0; i < count; ++i) {
      CHECK(std::fabs(got[i] - want[i]) < 1e-5, what, " of parameter ", index, " on rank ", rank_,
            " in round ", rounds_, ": element ", i, " is ", got[i], ", not ", want[i]);
    }
  }

  void check_weights() {
    for (int index = 0; index < plan_->size(); ++index) {
      const Parameter& p = parameters_[index];
      expect("weight", index, p.weight.at(0), p.want_weight.data(), p.want_weight.size());
    }
  }

  void check_gradients() {
    check_norms();
    for (int index = 0; index < plan_->size(); ++index) {
      const Parameter& p = parameters_[index];
      if (sharded(index)) engine_.read_gradient(index, p.gradient.at(0), kStream);
      expect("gradient", index, p.gradient.at(0), p.want_gradient.data(), p.want_gradient.size());
    }
  }

  void check_norms() {
    engine_.sum_squares(table_.as<double>(), kStream);
    std::vector<double> table(plan_->ranks * plan_->size());
    device_->download(table.data(), table_.at(0), table_.bytes);
    for (int index = 0; index < plan_->size(); ++index) {
      double got = 0, want = 0;
      for (int rank = 0; rank < plan_->ranks; ++rank) got += table[rank * plan_->size() + index];
      for (const double value : parameters_[index].want_gradient) want += value * value;
      CHECK(!sharded(index) || std::fabs(got - want) <= 1e-5 * want + 1e-9, "sum of squares ",
            index, " is ", got, ", not ", want);
    }
  }

  void check_state() {
    for (int index = 0; index < plan_->size(); ++index) {
      if (!sharded(index)) continue;
      const Placement& placement = plan_->placements[index];
      for (const Piece& piece : placement.pieces) {
        const int64_t offset = plan_->buckets[placement.bucket].state_offset + piece.in_shard * 4;
        expect("momentum", index, transport_->one_sided()->state_of(piece.owner).at(offset),
               parameters_[index].want_momentum.data() + piece.in_parameter, piece.count);
      }
    }
  }

  void check_broadcast() {
    Parameter& p = parameters_[0];
    const std::vector<float> ours(p.want_weight.size(), rank_ + 7), first(ours.size(), 7);
    device_->upload(p.gradient.at(0), ours.data(), p.gradient.bytes);
    engine_.broadcast_buffers(p.gradient.at(0), p.gradient.bytes, {}, kStream);
    expect("broadcast", 0, p.gradient.at(0), first.data(), first.size());
  }

  std::shared_ptr<const Plan> plan_;
  std::shared_ptr<Device> device_;
  std::shared_ptr<Transport> transport_;
  int rank_;
  Buffer pending_, table_;
  Engine engine_;
  std::vector<Parameter> parameters_;
  int rounds_ = 0;
};

}  // namespace fastdp::test
