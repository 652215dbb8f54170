#include "core/engine.h"

#include <unistd.h>

#include <algorithm>
#include <utility>

namespace fastdp {

Engine::Engine(std::shared_ptr<const Plan> plan, std::shared_ptr<Device> device,
               std::shared_ptr<Transport> transport, int rank, const float* pending)
    : plan_(std::move(plan)),
      device_(std::move(device)),
      transport_(std::move(transport)),
      work_{*plan_, transport_.get(), rank, pending},
      weights_(plan_->size()),
      gathered_(plan_->buckets.size()),
      process_(getpid()) {
  if (transport_) {
    agreement_.emplace(plan_, *device_, *transport_);
  } else if (plan_->ranks > 1 || plan_->weight_bytes > 0) {
    throw InputError("several ranks, or sharded parameters, need a transport");
  }
  for (const Bucket& bucket : plan_->buckets) {
    bucketed_.insert(bucketed_.end(), bucket.parameters.begin(), bucket.parameters.end());
  }
}

// Every entry point runs in here. The refusals at the top change nothing, so they don't stick.
template <class Body>
auto Engine::guarded(bool in_round, Body body) {
  if (transport_ && getpid() != process_) {
    throw TrainingError(
        "a forked process, such as a loader's worker, cannot train a fused model or read its "
        "sharded gradients. Run the model there under torch.no_grad().");
  }
  if (busy_.exchange(true)) {
    throw TrainingError(
        "fastdp was called from a second thread or a signal handler during a "
        "step. Train each fused model from one thread.");
  }
  struct Leave {
    std::atomic<bool>& busy;
    ~Leave() { busy = false; }
  } leave{busy_};
  if (failure_) std::rethrow_exception(failure_);
  if (in_round != round_.has_value()) {
    throw TrainingError(in_round ? "no backward pass is in progress"
                                 : "gradients are still being averaged. Let backward() finish "
                                   "first, or pass shard=False to read .grad inside it.");
  }
  const Stopwatch::Lap lap(device_->stopwatch,
                           transport_ ? Stopwatch::kCommunication : Stopwatch::kUpdate);
  try {
    device_->check();
    return body();
  } catch (const ReplicasDiffer& differ) {
    const TrainingError error(
        weights_differ(plan_->parameters[differ.parameter], work_.rank, differ.rank));
    record_failure(std::make_exception_ptr(error), error.what());
    throw error;
  } catch (const DeadlineError& error) {
    record_failure(std::current_exception(), error.what());
    throw;
  } catch (const std::exception& error) {
    // Ctrl-C, for one, must not be raised again by the next call.
    record_failure(std::make_exception_ptr(TrainingError(error.what())), error.what());
    throw;
  }
}

void Engine::record_failure(std::exception_ptr error, const std::string& reason) {
  if (failure_) return;
  failure_ = std::move(error);
  if (transport_ && getpid() == process_) transport_->abandon(reason);
}

void Engine::fail(const std::string& reason) {
  record_failure(std::make_exception_ptr(TrainingError(reason)), reason);
}

void Engine::check() {
  guarded(round_.has_value(), [] {});
}

void Engine::bind_weights(std::vector<char*> weights) {
  guarded(false, [&] {
    if (weights.size() != weights_.size()) throw InputError("one address per parameter is needed");
    weights_ = std::move(weights);
  });
}

void Engine::begin_backward(Overlap overlap, const std::vector<int>& carried, Step step) {
  guarded(false, [&] {
    validate(step);
    const int count = plan_->size();
    Round round{};
    round.overlap = overlap;
    round.carried.resize(count);
    round.offered.resize(count);
    round.offers.resize(count, Offer::kNothing);
    round.gradients.resize(count);
    round.update_of.resize(count, -1);
    for (const int parameter : carried) {
      round.carried.at(parameter) = true;
      round.offers[parameter] = Offer::kGradient;
      round.carried_digest.add(parameter);
    }
    for (const Bucket& bucket : plan_->buckets) round.missing.push_back(bucket.parameters.size());
    for (size_t i = 0; i < step.updates.size(); ++i) round.update_of[step.updates[i].parameter] = i;
    round.step = std::move(step);
    round_ = std::move(round);
    gathered_.assign(gathered_.size(), false);
  });
}

int Engine::offer(int parameter, Offer offer, char* gradient, Stream stream) {
  return guarded(true, [&] {
    Round& round = *round_;
    const int bucket = plan_->placements.at(parameter).bucket;
    const std::string& name = plan_->parameters[parameter].name;
    if (bucket < 0) throw InputError(text("parameter '", name, "' is in no bucket"));
    if (bucket < round.sent || (round.offered[parameter] && round.overlap == Overlap::kUpdate)) {
      throw TrainingError(text("parameter '", name,
                               "' got a second gradient in one backward pass, "
                               "after its first had left. Reentrant checkpointing of a shared "
                               "weight does that. Pass overlap=\"none\" to fuse(), or "
                               "use_reentrant=False to checkpoint()."));
    }
    if (!round.offered[parameter]) --round.missing[bucket];
    round.offered[parameter] = true;
    if (offer != Offer::kNothing) round.offers[parameter] = offer;
    round.gradients[parameter] = gradient;
    if (std::find(round.streams.begin(), round.streams.end(), stream) == round.streams.end()) {
      round.streams.push_back(stream);
    }
    const int buckets = plan_->buckets.size();
    while (round.overlap != Overlap::kNone && round.sent < buckets && !round.missing[round.sent]) {
      send_next();
    }
    return round.sent;
  });
}

std::vector<int> Engine::finish_backward(Stream stream) {
  return guarded(true, [&] {
    Round& round = *round_;
    if (std::find(round.streams.begin(), round.streams.end(), stream) == round.streams.end()) {
      round.streams.push_back(stream);
    }
    const int buckets = plan_->buckets.size();
    while (round.sent < buckets) send_next();
    while (round.completed < buckets) complete_next();
    if (round.overlap != Overlap::kUpdate) find_used(bucketed_);
    // Each gradient goes back to the allocator of the stream that made it, so all must wait.
    for (const Stream lender : round.streams) device_->lead(lender);
    std::vector<int> used_elsewhere = std::move(round.used_elsewhere);
    round_.reset();
    return used_elsewhere;
  });
}

void Engine::send_next() {
  Round& round = *round_;
  const Bucket& bucket = plan_->buckets[round.sent];
  for (const Stream lender : round.streams) device_->follow(lender);
  if (transport_) {
    if (round.sent == 0) {
      Header header{Operation::kBackward, 0, round.carried_digest};
      if (header.gradients.value != 0) header.pending = work_.pending;
      agreement_->on(header);
      if (round.overlap == Overlap::kUpdate) agree_on_step(round.step);
    }
    std::vector<SumTask> tasks;
    for (const int parameter : bucket.parameters) {
      work_.pack(parameter, round.gradients[parameter], round.carried[parameter], tasks);
    }
    device_->sum(bucket.dtype, tasks);
    transport_->scatter(bucket);
  }
  ++round.sent;
  // Completing waits for the other ranks. That is free on a side stream, but a CPU would stall.
  if (device_->asynchronous() || round.overlap == Overlap::kUpdate) complete_next();
}

void Engine::complete_next() {
  Round& round = *round_;
  const Bucket& bucket = plan_->buckets[round.completed++];
  if (transport_) transport_->complete(bucket);
  if (round.overlap == Overlap::kUpdate) update_during_backward(bucket);
  if (!transport_ || bucket.sharded || !writes_back_) return;
  std::vector<SumTask> tasks;
  for (const int parameter : bucket.parameters) {
    const bool consumed = round.update_of[parameter] >= 0;
    if (round.gradients[parameter] && !consumed) {
      work_.unpack(parameter, round.gradients[parameter], tasks);
    }
  }
  device_->sum(bucket.dtype, tasks);
}

// Whether any rank has a gradient for each of `parameters`.
std::vector<bool> Engine::find_used(const std::vector<int>& parameters) {
  Round& round = *round_;
  std::vector<bool> ours;
  for (const int parameter : parameters) {
    if (!transport_ && round.offers[parameter] == Offer::kSparse) {
      throw InputError(sparse_gradient(plan_->parameters[parameter]));
    }
    ours.push_back(round.offers[parameter] == Offer::kGradient);
  }
  if (!transport_ || parameters.empty()) return ours;
  const bool lacking = std::find(ours.begin(), ours.end(), false) != ours.end();
  const std::vector<bool> used = agreement_->on_offers(parameters, round.offers, lacking);
  for (size_t i = 0; i < parameters.size(); ++i) {
    if (used[i] && !ours[i]) round.used_elsewhere.push_back(parameters[i]);
  }
  return used;
}

void Engine::update_during_backward(const Bucket& bucket) {
  Round& round = *round_;
  const std::vector<bool> used = find_used(bucket.parameters);
  std::vector<Update> updates;
  for (size_t i = 0; i < used.size(); ++i) {
    const int parameter = bucket.parameters[i];
    if (!used[i] || round.update_of[parameter] < 0) continue;
    updates.push_back(round.step.updates[round.update_of[parameter]]);
    updates.back().gradient = transport_ ? nullptr : round.gradients[parameter];
  }
  apply(round.step.groups, updates);
}

void Engine::step(const Step& step, Stream stream) {
  guarded(false, [&] {
    validate(step);
    device_->follow(stream);
    if (transport_) agree_on_step(step);
    apply(step.groups, step.updates);
    device_->lead(stream);
  });
}

void Engine::validate(const Step& step) const {
  for (const Update& update : step.updates) {
    const ParameterSpec& spec = plan_->parameters.at(update.parameter);
    const int states = step.groups.at(update.group).states();
    if (spec.dtype == DType::kByte || (spec.role == Role::kSharded && states > spec.states)) {
      throw InputError(text("the plan has no room to update parameter '", spec.name, "'"));
    }
  }
}

void Engine::agree_on_step(const Step& step) {
  Header header{Operation::kStep, step.optimizer};
  header.groups = &step.groups;
  if (plan_->weight_bytes > 0) header.pending = work_.pending;
  // An owner reads only its part of a whole gradient, so the ranks' copies must be equal.
  std::vector<const char*> edited;
  for (const Update& update : step.updates) {
    if (plan_->parameters[update.parameter].role == Role::kLocal) continue;
    header.gradients.add(uint64_t(update.parameter) << 32 | update.group);
    if (update.gradient && plan_->parameters[update.parameter].role == Role::kSharded) {
      header.gradients.add(0);
      edited.resize(plan_->size());
      edited[update.parameter] = update.gradient;
    }
    const bool counts = step.groups[update.group].counts_steps();
    header.steps.add_real(counts ? *update.step : *update.step > 0);
  }
  agreement_->on(header);
  if (!edited.empty()) agreement_->on_gradients(edited);

  // A sharded update overwrites the evidence of an edit on one rank, so it cannot wait its turn.
  const bool due = steps_++ % kChecksumPeriod == 0;
  const bool sharded_due = plan_->weight_bytes > 0 && !transport_->compares_replicas();
  if (!due && !sharded_due) return;
  std::vector<const char*> checked(weights_.begin(), weights_.end());
  for (int parameter = 0; parameter < plan_->size(); ++parameter) {
    const Role role = plan_->parameters[parameter].role;
    if (role == Role::kLocal || (!due && role != Role::kSharded)) checked[parameter] = nullptr;
  }
  agreement_->on_weights(checked);
}

void Engine::apply(const std::vector<Hyper>& groups, const std::vector<Update>& updates) {
  const Stopwatch::Lap lap(device_->stopwatch, Stopwatch::kUpdate);
  updating_ = true;
  std::vector<UpdateBatch> batches;
  std::vector<const Bucket*> sharded;
  for (const Update& update : updates) {
    *update.step += 1;
    work_.update(update, groups[update.group], weights_[update.parameter], batches);
    if (plan_->parameters[update.parameter].role == Role::kSharded) {
      sharded.push_back(&plan_->buckets[plan_->placements[update.parameter].bucket]);
    }
  }
  std::sort(sharded.begin(), sharded.end());
  sharded.erase(std::unique(sharded.begin(), sharded.end()), sharded.end());
  if (transport_) {
    transport_->update(batches, sharded);
  } else {
    for (const UpdateBatch& batch : batches) device_->update(batch);
  }
  updating_ = false;
}

void Engine::read_gradient(int parameter, char* to, Stream stream) {
  guarded(false, [&] {
    const int index = plan_->placements.at(parameter).bucket;
    if (!transport_ || index < 0) throw InputError("this parameter's gradient is not averaged");
    const Bucket& bucket = plan_->buckets[index];
    device_->follow(stream);
    if (bucket.sharded && !gathered_[index]) {
      if (!transport_->one_sided()) {
        agreement_->on({Operation::kGather, static_cast<uint64_t>(index)});
        device_->finish();  // a lone reader must get the error, not garbage
      }
      transport_->gather_gradients(bucket);
      gathered_[index] = true;
      ++gathers_;
    }
    std::vector<SumTask> tasks;
    work_.unpack(parameter, to, tasks);
    device_->sum(bucket.dtype, tasks);
    device_->lead(stream);
  });
}

void Engine::sum_squares_of(int owner, double* row) {
  device_->zero(row, plan_->size() * sizeof(double));
  for (const DType dtype : {DType::kFloat32, DType::kBFloat16, DType::kFloat16}) {
    std::vector<SquaresTask> tasks;
    for (const int parameter : bucketed_) {
      const ParameterSpec& spec = plan_->parameters[parameter];
      if (spec.role == Role::kSharded && spec.dtype == dtype) {
        work_.square(parameter, owner, row + parameter, tasks);
      }
    }
    if (!tasks.empty()) device_->sum_squares(dtype, tasks);
  }
}

void Engine::sum_squares(double* table, Stream stream) {
  guarded(false, [&] {
    if (!transport_) throw InputError("a single rank has no shards");
    const int64_t count = plan_->size();
    device_->follow(stream);
    if (OneSided* peers = transport_->one_sided()) {
      using Clock = std::chrono::steady_clock;
      const auto start = Clock::now();
      sum_squares_of(work_.rank, table + work_.rank * count);
      peers->publish_squares(table + work_.rank * count);
      // The others may not be taking a norm at all. Wait about as long as one row takes to compute.
      const auto deadline = Clock::now() + (Clock::now() - start) + std::chrono::microseconds(200);
      for (int owner = 0; owner < plan_->ranks; ++owner) {
        double* row = table + owner * count;
        if (owner != work_.rank && !peers->fetch_squares(owner, row, deadline)) {
          sum_squares_of(owner, row);
        }
      }
    } else {
      agreement_->on({Operation::kNorms});
      sum_squares_of(work_.rank, reinterpret_cast<double*>(transport_->report()));
      device_->copy(table, transport_->exchange(count).words,
                    plan_->ranks * count * sizeof(double));
    }
    device_->lead(stream);
  });
}

void Engine::broadcast(char* data, int64_t bytes, Stream stream) {
  guarded(false, [&] {
    if (!transport_) return;
    device_->follow(stream);
    agreement_->on({Operation::kBuffers, static_cast<uint64_t>(bytes)});
    transport_->broadcast(data, bytes);
    device_->lead(stream);
  });
}

void Engine::meet(Operation operation, Stream stream) {
  guarded(false, [&] {
    device_->follow(stream);
    if (transport_) agreement_->on({operation});
    device_->finish();
  });
}

}  // namespace fastdp
