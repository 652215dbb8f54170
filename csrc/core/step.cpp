// The engine in optimizer.step(): the ranks compare settings and weights, and then update.
#include <algorithm>

#include "core/engine.h"

namespace fastdp {
namespace {

// A smaller part would cost more to set up than to read.
constexpr int64_t kLeastComparedBytes = 4096;

}  // namespace

void Engine::step(const Step& step, Stream stream, std::vector<int>* unequal) {
  guarded(false, [&] {
    validate(step);
    require_whole_weights();
    device_->follow(stream);
    if (transport_ && !step.is_local && step.stage != Stage::kWeightsToReplicas) {
      open_step({Operation::kStep, step.optimizer}, step, unequal);
      transport_->wait();
      if (unequal && !unequal->empty()) return;
      compare_edited_gradients(step);
      ++steps_;
    }
    if (step.stage == Stage::kGradientsToOwners) return hand_over(step.updates, stream);
    if (step.leaves_gathering && transport_) return apply_and_leave_gathering(step, stream);
    apply(step.groups, step.updates);
    device_->lead(stream);
  });
}

void Engine::require_whole_weights() const {
  if (!gathering_.empty()) throw InputError("the last step's weights have not been waited for");
}

void Engine::validate(const Step& step) const {
  for (const Update& update : step.updates) {
    const ParameterSpec& spec = plan_->parameters.at(update.parameter);
    const bool fits = step.groups.at(update.group).states() <= spec.states && !step.is_local;
    const bool has_owner = plan_->placements[update.parameter].owner >= 0;
    if (spec.dtype == DType::kByte || (spec.role == Role::kSharded && !fits) ||
        has_owner != (step.groups[update.group].rule == Rule::kOwnStep)) {
      throw InputError(text("the plan has no room to update parameter '", spec.name, "'"));
    }
  }
}

void Engine::open_step(Header header, const Step& step, std::vector<int>* unequal) {
  header.groups = &step.groups;
  header.settings = &step.settings;
  if (plan_->weight_bytes > 0) header.pending = work_.pending;
  for (const Update& update : step.updates) {
    const Role role = plan_->parameters[update.parameter].role;
    if (role == Role::kLocal) continue;
    header.gradients.add(uint64_t(update.parameter) << 32 | update.group);
    if (update.gradient && role == Role::kSharded) header.gradients.add(0);
    // Without a step count it matters only whether the state has begun, and only if there is any.
    const Hyper& hyper = step.groups[update.group];
    header.steps.add_real(hyper.counts_steps() ? *update.step : hyper.states() && *update.step > 0);
  }
  agreement_->on(header, weights_to_compare(step), unequal);
}

std::vector<const Bucket*> Engine::sharded_buckets(const std::vector<Update>& updates) const {
  std::vector<bool> updated(plan_->buckets.size());
  for (const Update& update : updates) {
    if (plan_->parameters[update.parameter].role != Role::kSharded) continue;
    updated[plan_->placements[update.parameter].bucket] = true;
  }
  std::vector<const Bucket*> buckets;
  for (size_t i = 0; i < updated.size(); ++i) {
    if (updated[i]) buckets.push_back(&plan_->buckets[i]);
  }
  return buckets;
}

// An edit on one rank stays in a replicated weight, so there one part in each step will find it.
// A sharded update overwrites it, so those weights are compared whole, here or by the transport.
std::vector<Extent> Engine::weights_to_compare(const Step& step) const {
  std::vector<bool> whole(plan_->size(), step.compares_all_weights);
  std::vector<bool> skipped(plan_->size());
  if (transport_->compares_replicas()) {
    // Ranks that start from different weights should learn so before anything has changed.
    for (const Update& update : step.updates) {
      skipped[update.parameter] =
          steps_ > 0 && plan_->parameters[update.parameter].role == Role::kSharded;
    }
  } else {
    for (const Bucket* bucket : sharded_buckets(step.updates)) {
      for (const int parameter : bucket->parameters) whole[parameter] = true;
    }
  }
  std::vector<Extent> extents;
  for (int parameter = 0; parameter < plan_->size(); ++parameter) {
    const ParameterSpec& spec = plan_->parameters[parameter];
    if (spec.role == Role::kLocal || !spec.compared || skipped[parameter]) continue;
    const int64_t bytes = spec.count * size_of(spec.dtype);
    const int64_t part = (bytes / kChecksumPeriod / kLeastComparedBytes + 1) * kLeastComparedBytes;
    const int64_t start = (steps_ + parameter) % kChecksumPeriod * part;
    if (whole[parameter]) {
      extents.push_back({parameter, weights_[parameter], bytes});
    } else if (start < bytes) {
      extents.push_back({parameter, weights_[parameter] + start, std::min(part, bytes - start)});
    }
  }
  return extents;
}

// An owner reads only its part of a whole gradient, so the ranks' copies must be equal.
void Engine::compare_edited_gradients(const Step& step) {
  std::vector<Extent> edited;
  for (const Update& update : step.updates) {
    const ParameterSpec& spec = plan_->parameters[update.parameter];
    if (update.gradient && spec.role == Role::kSharded) {
      edited.push_back({update.parameter, update.gradient, spec.count * size_of(spec.dtype)});
    }
  }
  if (edited.empty()) return;
  agreement_->on_gradients(edited);
  transport_->wait();
}

void Engine::hand_over(const std::vector<Update>& updates, Stream stream) {
  updating_ = true;  // until the weights have come back
  for (const DType dtype : {DType::kFloat32, DType::kBFloat16, DType::kFloat16}) {
    std::vector<SumTask> tasks;
    for (const Update& update : updates) {
      if (plan_->parameters[update.parameter].dtype == dtype) work_.hand_over(update, tasks);
    }
    if (!tasks.empty()) device_->sum(dtype, tasks);
  }
  device_->lead(stream);
}

void Engine::apply(const std::vector<Hyper>& groups, const std::vector<Update>& updates) {
  start_updates(groups, updates);
  if (transport_) transport_->wait();
  updating_ = false;
}

void Engine::start_updates(const std::vector<Hyper>& groups, const std::vector<Update>& updates) {
  const Stopwatch::Lap lap(device_->stopwatch, Stopwatch::kUpdate);
  updating_ = true;
  std::vector<UpdateBatch> batches;
  for (const Update& update : updates) {
    *update.step += 1;
    work_.update(update, groups[update.group], weights_[update.parameter], batches);
  }
  if (transport_) {
    transport_->update(batches, sharded_buckets(updates));
  } else {
    for (const UpdateBatch& batch : batches) device_->update(batch);
  }
}

void Engine::apply_and_leave_gathering(const Step& step, Stream stream) {
  std::vector<Update> replicated;
  std::vector<std::vector<Update>> by_bucket(order_.size());
  bool reads_callers_memory = false;
  for (const Update& update : step.updates) {
    const bool sharded = plan_->parameters[update.parameter].role == Role::kSharded;
    (sharded ? by_bucket[plan_->placements[update.parameter].bucket] : replicated)
        .push_back(update);
    reads_callers_memory |= sharded && update.gradient;
  }
  apply(step.groups, replicated);
  device_->lead(stream);
  step_stream_ = stream;
  // The forward pass needs first what the backward pass reached last.
  for (auto bucket = order_.rbegin(); bucket != order_.rend(); ++bucket) {
    if (by_bucket[*bucket].empty()) continue;
    start_updates(step.groups, by_bucket[*bucket]);
    if (device_->asynchronous()) transport_->wait();  // which only puts it on the side stream
    if (!events_[*bucket]) events_[*bucket] = device_->make_event();
    device_->record(events_[*bucket].get());
    gathering_.push_back(*bucket);
  }
  updating_ = false;
  // The caller may free a whole gradient as soon as we return.
  if (reads_callers_memory) device_->lead(stream);
}

void Engine::wait_for_weights(size_t buckets, Stream stream) {
  guarded(reduction_.has_value(), [&] {
    if (buckets == 0 || gathering_.empty()) return;
    const size_t last = std::min(buckets, gathering_.size()) - 1;
    updating_ = true;
    transport_->wait(gathering_.size() - 1 - last);
    updating_ = false;
    // The script has ordered its streams against the step, and knows nothing of this later work.
    // So it is not enough that the current one waits. The model's are those that made gradients.
    std::vector<Stream> streams = model_streams_;
    streams.insert(streams.end(), {stream, step_stream_});
    std::sort(streams.begin(), streams.end());
    streams.erase(std::unique(streams.begin(), streams.end()), streams.end());
    for (const Stream user : streams) device_->lead(user, events_[gathering_[last]].get());
    gathering_.erase(gathering_.begin(), gathering_.begin() + last + 1);
  });
}

}  // namespace fastdp
