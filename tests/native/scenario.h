// A short training run over any device and transport, checked against plain arithmetic.
//
// It does what scripts do between the engine's calls: it accumulates, clips, skips a step, leaves
// parameters unused, overwrites gradients as soon as it may, and reads gradients, weights and
// state, on rank 0 alone where that is allowed.
#pragma once

#include <algorithm>
#include <cmath>

#include "core/engine.h"
#include "native/check.h"

namespace fastdp::test {

enum class Sharding { kNone, kMixed, kAll };

// Its chunks are as small as can be, so most buckets take several. The gradients are small whole
// numbers, so with 2, 4 or 8 ranks compression loses nothing.
inline std::shared_ptr<const Plan> scenario_plan(int ranks, Sharding sharding = Sharding::kMixed,
                                                 Compression compression = Compression::kNone) {
  std::vector<ParameterSpec> specs;
  const auto add = [&](const char* name, int64_t count, bool sharded_if_mixed) {
    const bool sharded =
        sharding == Sharding::kMixed ? sharded_if_mixed : sharding == Sharding::kAll;
    specs.push_back({name, count, DType::kFloat32, sharded ? Role::kSharded : Role::kReplicated});
  };
  add("odd", 333, true);
  add("replicated", 431, false);
  add("rank 0 only", 70, true);
  add("replicated, rank 0 only", 90, false);
  add("unused", 5, true);
  add("replicated, unused", 3, false);
  add("empty", 0, true);
  add("scalar", 1, true);
  add("last", 900, true);
  const auto plan = std::make_shared<Plan>(specs, ranks, 1024, compression);
  plan->chunk_bytes = 1;
  return plan;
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
        table_(device->allocate(2 * plan->ranks * plan->size() * sizeof(double))),
        engine_(plan, device, transport, rank, pending_.as<float>()),
        parameters_(plan->size()) {
    std::vector<char*> addresses;
    for (int index = 0; index < plan->size(); ++index) {
      const int64_t count = plan->parameters[index].count, bytes = count * sizeof(float);
      Parameter& p = parameters_[index];
      p.own = sharded(index) ? plan->piece_of(index, rank) : Piece{rank, 0, 0, count};
      p.weight = device->allocate(bytes);
      p.gradient = device->allocate(bytes);
      p.momentum = device->allocate(p.own.count * sizeof(float));
      p.want_weight = p.want_gradient = p.want_momentum = std::vector<float>(count);
      addresses.push_back(p.weight.at(0));
    }
    engine_.bind_weights(addresses);
    engine_.set_room([this](int index) {
      rooms_.push_back(index);
      return parameters_[index].gradient.at(0);
    });
    set_pending(1);
  }

  void run(Overlap overlap) {
    for (int iteration = 0; iteration < 4; ++iteration) {
      backward(overlap, false);
      if (iteration == 1) {
        if (overlap == Overlap::kUpdate) update_reference();
        clip();
        backward(overlap, true);
      }
      if (overlap != Overlap::kUpdate) {
        if (iteration == 3) clip();
        check_gradients();
        check_weights();
        if (iteration == 2) continue;
        step(iteration == 1);
      }
      update_reference();
      check_weights();
      check_state();
      if (iteration == 0) check_broadcast();
    }
    const std::string drift = engine_.take_drift();
    CHECK(drift.empty(), drift);
  }

 private:
  static constexpr Stream kStream = 0;
  static constexpr float kRate = 0.125f, kMomentum = 0.5f, kClip = 0.25f;

  struct Parameter {
    Piece own;
    Buffer weight, gradient, momentum;
    float step = 0;
    std::vector<float> want_weight, want_gradient, want_momentum;
  };

  bool sharded(int index) const { return plan_->parameters[index].role == Role::kSharded; }
  bool reads_now() const { return rank_ == 0 || !transport_->one_sided(); }
  bool uses(int rank, int index) const {
    const std::string& name = plan_->parameters[index].name;
    return name.find("unused") == name.npos && (rank == 0 || name.find("only") == name.npos);
  }
  float local_gradient(int rank, int index, int64_t i) const {
    return uses(rank, index) ? (i * 7 + rank * 13 + index * 3 + rounds_ * 5) % 17 - 8.0f : 0;
  }

  void set_pending(float factor) {
    const std::vector<float> factors(plan_->size(), factor);
    device_->upload(pending_.at(0), factors.data(), pending_.bytes);
    factor_ = factor;
  }

  Step make_step(bool with_sharded, bool with_replicated) {
    Step step{0, {{Rule::kSgd, kRate, 0, kMomentum}}, {}};
    for (int index = 0; index < plan_->size(); ++index) {
      if (!(sharded(index) ? with_sharded : with_replicated)) continue;
      // A step in a backward pass has both kinds, and the engine must find the unused for itself.
      if (!uses(0, index) && with_sharded != with_replicated) continue;
      Parameter& p = parameters_[index];
      step.updates.push_back({index,
                              0,
                              DType::kFloat32,
                              plan_->parameters[index].count,
                              p.weight.at(0),
                              sharded(index) ? nullptr : p.gradient.at(0),
                              &p.step,
                              nullptr,
                              {p.momentum.at(0)}});
    }
    return step;
  }

  void step(bool leaves_gathering) {
    const Step local = make_step(false, true);
    update_locally(*device_, local.groups, local.updates, kStream);
    engine_.note_step(local.groups, {}, rounds_);
    if (!plan_->has_shards()) return;
    Step step = make_step(true, false);
    step.leaves_gathering = leaves_gathering;
    engine_.step(step, kStream);
    CHECK(engine_.gathering().empty() != leaves_gathering, "rank ", rank_);
    while (!engine_.gathering().empty()) engine_.wait_for_weights(1, kStream);
  }

  void backward(Overlap overlap, bool accumulate) {
    ++rounds_;
    std::vector<int> carried, want_elsewhere, want_rooms;
    for (int index = 0; index < plan_->size(); ++index) {
      if (!uses(0, index)) continue;
      if (accumulate && sharded(index)) {
        carried.push_back(index);
      } else if (!uses(rank_, index)) {
        want_elsewhere.push_back(index);
        if (!sharded(index)) want_rooms.push_back(index);
      }
    }
    engine_.begin_backward(overlap, carried,
                           overlap == Overlap::kUpdate ? make_step(true, true) : Step{});
    for (int turn = 0; turn < plan_->size(); ++turn) {
      // Gradients arrive in a different order on odd ranks.
      offer(rank_ % 2 ? turn : plan_->size() - 1 - turn, accumulate);
      for (int position = 0; position < engine_.reduction()->released; ++position) {
        for (const int index : engine_.bucket_at(position).parameters) {
          if (sharded(index)) spoil(parameters_[index].gradient);
        }
      }
    }
    std::vector<int> elsewhere = engine_.finish_backward(kStream);
    std::sort(elsewhere.begin(), elsewhere.end());
    std::sort(rooms_.begin(), rooms_.end());
    CHECK(elsewhere == want_elsewhere && rooms_ == want_rooms, "rank ", rank_);
    rooms_.clear();
    set_pending(1);
  }

  void offer(int index, bool accumulate) {
    Parameter& p = parameters_[index];
    std::vector<float> local(p.want_gradient.size());
    for (size_t i = 0; i < local.size(); ++i) {
      local[i] = local_gradient(rank_, index, i);
      float sum = 0;
      for (int rank = 0; rank < plan_->ranks; ++rank) sum += local_gradient(rank, index, i);
      const bool kept = accumulate && sharded(index);
      p.want_gradient[i] = (kept ? p.want_gradient[i] : 0) + sum / plan_->ranks;
    }
    if (uses(rank_, index)) {
      device_->upload(p.gradient.at(0), local.data(), p.gradient.bytes);
      device_->lead(kStream);  // as if that stream had made it
      engine_.mark_ready(index, Gradient::kDense, p.gradient.at(0), kStream);
    } else if (rounds_ % 2) {  // otherwise it holds up its bucket until the end
      engine_.mark_ready(index, Gradient::kNone, nullptr, kStream);
    }
  }

  void spoil(const Buffer& buffer) {
    const std::vector<float> nans(buffer.bytes / sizeof(float), NAN);
    device_->upload(buffer.at(0), nans.data(), buffer.bytes);
  }

  void clip() {
    if (!plan_->has_shards()) return;
    check_norms();
    set_pending(kClip);
    for (int index = 0; index < plan_->size(); ++index) {
      for (float& value : parameters_[index].want_gradient) value *= sharded(index) ? kClip : 1;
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

  void expect(const char* what, int index, const Buffer& data, const float* want,
              float factor = 1) {
    std::vector<float> got(data.bytes / sizeof(float));
    device_->download(got.data(), data.at(0), data.bytes);
    for (size_t i = 0; i < got.size(); ++i) {
      CHECK(std::fabs(got[i] * factor - want[i]) < 1e-5, what, " of parameter ", index, " on rank ",
            rank_, " in round ", rounds_, ": element ", i, " is ", got[i], ", not ", want[i]);
    }
  }

  void check_weights() {
    for (int index = 0; index < plan_->size(); ++index) {
      expect("weight", index, parameters_[index].weight, parameters_[index].want_weight.data());
    }
  }

  void check_gradients() {
    if (plan_->has_shards() && reads_now()) check_norms();
    for (int index = 0; index < plan_->size(); ++index) {
      const Parameter& p = parameters_[index];
      if (sharded(index)) {
        const GradientPiece piece = engine_.gradient_piece(index);
        CHECK(piece.count == p.own.count && piece.memory.bytes == 4 * piece.count, index);
        expect("piece", index, piece.memory, p.want_gradient.data() + piece.in_parameter, factor_);
        if (!reads_now()) continue;
        engine_.read_gradient(index, p.gradient.at(0), kStream);
      }
      expect("gradient", index, p.gradient, p.want_gradient.data());
    }
  }

  void check_norms() {
    engine_.sum_squares(table_.as<double>(), kStream, true);
    const int count = plan_->size();
    std::vector<double> table(2 * plan_->ranks * count);
    device_->download(table.data(), table_.at(0), table_.bytes);
    for (int column = 0; column < 2 * count; ++column) {
      if (!sharded(column % count)) continue;
      const Parameter& p = parameters_[column % count];
      const bool is_weight = column >= count;
      double got = 0, want = 0;
      for (int rank = 0; rank < plan_->ranks; ++rank) got += table[rank * 2 * count + column];
      if (!is_weight) got *= factor_ * factor_;
      for (const double value : is_weight ? p.want_weight : p.want_gradient) want += value * value;
      CHECK(std::fabs(got - want) <= 1e-5 * want + 1e-9, "sum of squares ", column, " is ", got,
            ", not ", want);
    }
  }

  void check_state() {
    for (int index = 0; index < plan_->size(); ++index) {
      const Parameter& p = parameters_[index];
      expect("momentum", index, p.momentum, p.want_momentum.data() + p.own.in_parameter);
      CHECK((p.step > 0) == uses(0, index), "parameter ", index, " has taken ", p.step, " steps");
    }
  }

  void check_broadcast() {
    Parameter& p = parameters_[0];
    const std::vector<float> ours(p.want_weight.size(), rank_ + 7), first(ours.size(), 7);
    device_->upload(p.gradient.at(0), ours.data(), p.gradient.bytes);
    engine_.broadcast_buffers(p.gradient.at(0), p.gradient.bytes, {}, kStream);
    expect("broadcast", 0, p.gradient, first.data());
  }

  std::shared_ptr<const Plan> plan_;
  std::shared_ptr<Device> device_;
  std::shared_ptr<Transport> transport_;
  int rank_;
  Buffer pending_, table_;
  Engine engine_;
  std::vector<Parameter> parameters_;
  std::vector<int> rooms_;  // asked for in this pass
  float factor_ = 1;
  int rounds_ = 0;
};

}  // namespace fastdp::test
