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
    device_->follow(stream);
    if (transport_ && !step.is_local) {
      open_step({Operation::kStep, step.optimizer}, step, unequal);
      transport_->wait();
      if (unequal && !unequal->empty()) return;
      compare_edited_gradients(step);
      ++steps_;
    }
    apply(step.groups, step.updates);
    device_->lead(stream);
  });
}

void Engine::validate(const Step& step) const {
  for (const Update& update : step.updates) {
    const ParameterSpec& spec = plan_->parameters.at(update.parameter);
    const bool fits = step.groups.at(update.group).states() <= spec.states && !step.is_local;
    if (spec.dtype == DType::kByte || (spec.role == Role::kSharded && !fits)) {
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
    const bool counts = step.groups[update.group].counts_steps();
    header.steps.add_real(counts ? *update.step : *update.step > 0);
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

void Engine::apply(const std::vector<Hyper>& groups, const std::vector<Update>& updates) {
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
  updating_ = false;
}

}  // namespace fastdp
