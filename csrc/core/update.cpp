#include "core/update.h"

#include <algorithm>

namespace fastdp {
namespace {

std::vector<UpdateTask> counted_on_host(const std::vector<Hyper>& groups,
                                        const std::vector<Update>& updates) {
  const std::vector<Scalars> scalars = count_step(groups, updates);
  std::vector<UpdateTask> tasks;
  tasks.reserve(updates.size());
  for (size_t i = 0; i < updates.size(); ++i) tasks.push_back(whole_task(updates[i], scalars[i]));
  return tasks;
}

std::vector<UpdateTask> counted_on_device(Device& device, const std::vector<Hyper>& groups,
                                          const std::vector<Update>& updates,
                                          const DeviceSettings& settings) {
  std::vector<CountTask> counts;
  std::vector<UpdateTask> tasks;
  for (const Update& update : updates) {
    Coefficients* const out = settings.room + counts.size();
    float* const step = settings.has_step_counts ? update.step : nullptr;
    counts.push_back({groups[update.group], settings.rates.at(update.group), settings.loss_scale,
                      settings.found_inf, step, step ? 0 : *update.step + 1, out});
    UpdateTask& task = tasks.emplace_back(whole_task(update, {}));
    task.counted = out;
    task.pending = &out->unscale;
    task.stores_gradient = settings.loss_scale;
  }
  device.count(counts);
  return tasks;
}

}  // namespace

void update_locally(Device& device, const std::vector<Hyper>& groups,
                    const std::vector<Update>& updates, Stream stream,
                    const DeviceSettings* settings) {
  const Stopwatch::Lap lap(device.stopwatch, Stopwatch::kUpdate);
  for (const Update& update : updates) {
    require_arrays(update, groups, update.count);
    if (update.count > 0 && !update.gradient) throw InputError("an update has no gradient");
  }
  device.check();
  device.follow(stream);
  const std::vector<UpdateTask> tasks = settings
                                            ? counted_on_device(device, groups, updates, *settings)
                                            : counted_on_host(groups, updates);
  UpdateBatches batches;
  for (size_t i = 0; i < updates.size(); ++i) {
    batches.add(updates[i], groups[updates[i].group], tasks[i]);
  }
  batches.run(device);
  device.lead(stream);
}

void require_arrays(const Update& update, const std::vector<Hyper>& groups, int64_t count) {
  if (update.group < 0 || update.group >= static_cast<int>(groups.size())) {
    throw InputError(text("an update is in group ", update.group, " of ", groups.size()));
  }
  if (update.dtype == DType::kByte) throw InputError("only fp32, bf16 and fp16 can be updated");
  if (update.master && update.dtype == DType::kFloat32) {
    throw InputError("an fp32 weight cannot have a master");
  }
  const bool has_state = std::all_of(update.state, update.state + groups[update.group].states(),
                                     [](const char* state) { return state; });
  if (!update.step || (count > 0 && !(update.weight && has_state))) {
    throw InputError("an update lacks its weight, its step count or some of its state");
  }
}

std::vector<Scalars> count_step(const std::vector<Hyper>& groups,
                                const std::vector<Update>& updates) {
  std::vector<Scalars> scalars;
  scalars.reserve(updates.size());
  const Update* last = nullptr;
  for (const Update& update : updates) {
    *update.step += 1;
    // Adam's powers take longer than the whole update of a small tensor.
    const bool is_same = last && last->group == update.group && *last->step == *update.step;
    scalars.push_back(is_same ? scalars.back() : groups[update.group].scalars(*update.step));
    last = &update;
  }
  return scalars;
}

UpdateTask whole_task(const Update& update, const Scalars& scalars) {
  UpdateTask task{update.gradient, update.weight, update.master, {}, update.count, scalars};
  std::copy(update.state, update.state + kMaxStates, task.state);
  task.rate = update.rate;
  return task;
}

void UpdateBatches::add(const Update& update, const Hyper& hyper, const UpdateTask& task) {
  if (task.count == 0) return;
  const rules::FormulaId formula = hyper.formula();
  const bool master = update.master;
  for (UpdateBatch& batch : batches_) {
    if (batch.formula == formula && batch.dtype == update.dtype && batch.master == master) {
      return batch.tasks.push_back(task);
    }
  }
  batches_.push_back({formula, update.dtype, master, {task}});
}

void UpdateBatches::run(Device& device) const {
  const Stopwatch::Lap lap(device.stopwatch, Stopwatch::kUpdate);
  for (const UpdateBatch& batch : batches_) device.update(batch);
}

}  // namespace fastdp
