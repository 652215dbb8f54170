// The engine in a sharded optimizer.step(): the ranks compare settings and weights, each updates
// its pieces, and the new weights are gathered.
#include <algorithm>

#include "core/engine.h"

namespace fastdp {

void Engine::step(const Step& step, Stream stream) {
  guarded(false, [&] {
    validate(step, true);
    begin_step(step, stream);
    if (step.leaves_gathering && device_->asynchronous()) {
      // The update runs by itself, so that the caller's stream may go on to use the state.
      remember_weights(step);
      update_pieces(step);
      device_->lead(stream);
      return copy_weights(step);
    }
    update_and_gather(step.groups, step.updates, step.leaves_gathering);
    device_->lead(stream);
  });
}

void Engine::open_step(const Step& step, Stream stream) {
  guarded(false, [&] {
    validate(step, false);
    begin_step(step, stream);
    remember_weights(step);
    updating_ = true;  // until the weights have been gathered
    device_->lead(stream);
  });
}

void Engine::gather_weights(const Step& step, Stream stream) {
  guarded(false, [&] {
    validate(step, false);
    device_->follow(stream);
    copy_weights(step);
    if (!step.leaves_gathering) device_->lead(stream);
  });
}

void Engine::validate(const Step& step, bool has_kernel) const {
  if (!gathering_.empty()) throw InputError("the last step's weights have not been waited for");
  std::vector<bool> seen(plan_->size());
  for (const Update& update : step.updates) {
    const ParameterSpec& spec = plan_->parameters.at(update.parameter);
    const auto require = [&](bool holds, const char* problem) {
      if (!holds) throw InputError(text("the update of parameter '", spec.name, "' ", problem));
    };
    require(!seen[update.parameter], "is listed twice");
    seen[update.parameter] = true;
    require(update.weight || spec.count == 0, "has no weight");
    if (!has_kernel) continue;
    require(update.dtype == spec.dtype && update.count == spec.count, "does not fit the plan");
    require_arrays(
        update, step.groups,
        is_sharded(update) ? plan_->piece_of(update.parameter, rank_).count : spec.count);
  }
}

void Engine::begin_step(const Step& step, Stream stream) {
  for (const Update& update : step.updates) {
    const ParameterSpec& spec = plan_->parameters[update.parameter];
    if (is_sharded(update) || update.gradient || spec.count == 0) continue;
    throw InputError(text("parameter '", spec.name, "' is not sharded, and has no gradient"));
  }
  step_stream_ = stream;
  device_->follow(stream);
  if (!transport_) return;
  if (Encoder* encoder = transport_->encoder()) encoder->rekey(*plan_, weights_);
  compare_step({Operation::kStep, step.optimizer}, step);
  transport_->wait();
  compare_edited_gradients(step);
  publish_shard();  // the weights' squares are about to be out of date
}

uint64_t Engine::step_counts(const Step& step) const {
  Digest counts;
  for (const Update& update : step.updates) {
    const bool is_local = plan_->parameters[update.parameter].role == Role::kLocal;
    if (is_local || !update.step || step.groups.empty()) continue;
    // Without a step count it matters only whether the state has begun, and only if there is any.
    const Hyper& hyper = step.groups.at(update.group);
    counts.add_real(hyper.counts_steps() ? *update.step : hyper.states() && *update.step > 0);
  }
  return counts.value;
}

void Engine::compare_step(Header header, const Step& step) {
  for (const Update& update : step.updates) {
    if (plan_->parameters[update.parameter].role == Role::kLocal) continue;
    header.gradients.add(uint64_t(update.parameter) << 32 | update.group);
    if (update.gradient && is_sharded(update)) header.gradients.add(0);
  }
  const int64_t turn = steps_++;
  if (step.is_unchecked) return agreement_->on(header, {});
  StepSummary summary;
  summary.add(step.groups, step.settings, step_counts(step));
  header.steps = &summary;
  if (plan_->has_shards()) header.pending = pending_;
  // Ranks that start from different weights should learn so before anything has changed.
  const bool whole = turn == 0 || step.compares_all_weights;
  agreement_->on(header, weights_to_compare({Role::kSharded, Role::kWatched}, turn, whole));
}

// An owner reads only its part of a whole gradient, so the ranks' copies must be equal.
void Engine::compare_edited_gradients(const Step& step) {
  std::vector<Extent> edited;
  for (const Update& update : step.updates) {
    const ParameterSpec& spec = plan_->parameters[update.parameter];
    if (update.gradient && is_sharded(update)) {
      edited.push_back({update.parameter, update.gradient, spec.count * size_of(spec.dtype)});
    }
  }
  if (edited.empty()) return;
  agreement_->on_gradients(edited);
  transport_->wait();
}

// For this rank's piece of a sharded parameter, and for all of any other.
UpdateTask Engine::own_task(const Update& update, const Scalars& scalars) const {
  UpdateTask task = whole_task(update, scalars);
  if (!is_sharded(update)) return task;
  const Piece piece = plan_->piece_of(update.parameter, rank_);
  const int64_t offset = piece.in_parameter * size_of(update.dtype);
  task.count = piece.count;
  task.weight += offset;
  if (update.gradient) {
    task.gradient += offset;
  } else {
    task.gradient = transport_->shard().at(offset_in_shard(update.parameter, piece));
    if (!reduction_) task.pending = pending_ + update.parameter;  // a reduction has folded it in
  }
  return task;
}

void Engine::update_pieces(const Step& step) {
  updating_ = true;
  const std::vector<Scalars> scalars = count_step(step.groups, step.updates);
  UpdateBatches batches;
  for (size_t i = 0; i < scalars.size(); ++i) {
    const Update& update = step.updates[i];
    batches.add(update, step.groups[update.group], own_task(update, scalars[i]));
  }
  batches.run(*device_);
}

// The update of a piece runs a chunk at a time and also writes to the staging slot, so the new
// weights leave while they are in the cache.
void Engine::update_and_gather(const std::vector<Hyper>& groups, const std::vector<Update>& updates,
                               bool leaves_gathering) {
  updating_ = true;
  const std::vector<Scalars> scalars = count_step(groups, updates);
  UpdateBatches replicated;
  std::vector<size_t> update_of(plan_->size());
  for (size_t i = 0; i < updates.size(); ++i) {
    const Update& update = updates[i];
    update_of[update.parameter] = i;
    if (!is_sharded(update))
      replicated.add(update, groups[update.group], own_task(update, scalars[i]));
  }
  replicated.run(*device_);

  const auto update_into = [&](const std::vector<Segment>& segments, char* part) {
    UpdateBatches batches;
    for (const Segment& segment : segments) {
      const size_t i = update_of[segment.operand->parameter];
      const Update& update = updates[i];
      const int64_t start = segment.in_shard - plan_->piece_of(update.parameter, rank_).in_shard;
      UpdateTask task = slice_of(own_task(update, scalars[i]), update.dtype, start, segment.count);
      if (part) task.copy = part + segment.in_part * size_of(update.dtype);
      batches.add(update, groups[update.group], task);
    }
    batches.run(*device_);
  };
  gather(updates, update_into, leaves_gathering);
}

std::vector<Operand> Engine::sharded_weights(const std::vector<Update>& updates) const {
  std::vector<Operand> operands;
  for (const Update& update : updates) {
    if (!is_sharded(update)) continue;
    operands.push_back(
        {update.parameter, &plan_->placements[update.parameter], nullptr, update.weight});
  }
  return operands;
}

// For a step that ends with copy_weights.
void Engine::remember_weights(const Step& step) {
  if (Encoder* encoder = transport_ ? transport_->encoder() : nullptr) {
    encoder->remember(*plan_, sharded_weights(step.updates));
  }
}

void Engine::copy_weights(const Step& step) {
  const auto copy_into = [&](const std::vector<Segment>& segments, char* part) {
    std::vector<CopyTask> tasks;
    for (const Segment& segment : segments) {
      const int64_t size = size_of(plan_->parameters[segment.operand->parameter].dtype);
      tasks.push_back({segment.operand->to + segment.in_parameter * size,
                       part + segment.in_part * size, segment.count * size});
    }
    device_->copy(tasks);
  };
  gather(step.updates, copy_into, step.leaves_gathering);
  if (Encoder* encoder = transport_ ? transport_->encoder() : nullptr) encoder->forget();
}

void Engine::gather(const std::vector<Update>& updates, const Fill& fill, bool leaves_gathering) {
  std::vector<std::vector<Operand>> by_bucket(order_.size());
  for (const Operand& operand : sharded_weights(updates)) {
    by_bucket[operand.placement->bucket].push_back(operand);
  }
  // The forward pass needs first what the backward pass reached last.
  for (auto bucket = order_.rbegin(); bucket != order_.rend(); ++bucket) {
    if (by_bucket[*bucket].empty()) continue;
    const Bucket& layout = plan_->buckets[*bucket];
    if (layout.encodes_changes()) {
      transport_->gather_changes(layout, by_bucket[*bucket], fill, leaves_gathering);
    } else {
      transport_->gather(layout, by_bucket[*bucket], fill, leaves_gathering);
    }
    if (!leaves_gathering) continue;
    if (device_->asynchronous()) transport_->wait();  // which only puts it on the side stream
    device_->record(events_[*bucket].get());
    gathering_.push_back(*bucket);
  }
  if (transport_ && !leaves_gathering) transport_->wait();
  updating_ = false;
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
