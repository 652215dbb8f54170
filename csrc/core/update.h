// The fused update. It knows no plan and no ranks.
#pragma once

#include <vector>

#include "core/device.h"
#include "core/hyper.h"

namespace fastdp {

// One parameter's update. The caller owns the memory, and keeps it until its stream may reuse it.
// All arrays are dense and in one layout.
struct Update {
  int parameter;  // its index in the plan, which only an engine reads
  int group;      // index into the step's hyperparameters
  DType dtype;
  int64_t count;  // of the whole weight
  char* weight;   // whole
  const char*
      gradient;  // whole; for a sharded parameter, null to use this rank's piece of the mean
  float* step;   // updates so far, on the host unless DeviceSettings says so. The update adds 1.
  // For a sharded parameter these hold only this rank's piece. With a master, which fp32 weights
  // never have, the state is fp32. Without one it has the weight's type.
  float* master;
  char* state[kMaxStates];
  const float* rate = nullptr;  // on the device: this tensor's factor on its group's rate
};

// The settings of a step that the host could not read without waiting. Each is in the device's
// memory, or null.
struct DeviceSettings {
  std::vector<const float*> rates;    // by group: in place of its lr
  const float* loss_scale = nullptr;  // divides each gradient, which is also written back
  const float* found_inf = nullptr;   // unless it is 0, nothing changes
  bool has_step_counts = false;       // Update::step is there too
  Coefficients* room = nullptr;       // for one of these per update. Never null.
};

// Updates whole parameters from whole gradients. If it throws, nothing has changed.
void update_locally(Device& device, const std::vector<Hyper>& groups,
                    const std::vector<Update>& updates, Stream stream,
                    const DeviceSettings* settings = nullptr);

// The parts of that, which the engine also uses.

// Throws unless `update` has the arrays that its rule needs for `count` elements.
void require_arrays(const Update& update, const std::vector<Hyper>& groups, int64_t count);
// Adds 1 to each step count, and returns each update's coefficients for that step.
std::vector<Scalars> count_step(const std::vector<Hyper>& groups,
                                const std::vector<Update>& updates);
UpdateTask whole_task(const Update& update, const Scalars& scalars);

// Sorts tasks by the kernel that serves them.
class UpdateBatches {
 public:
  void add(const Update& update, const Hyper& hyper, const UpdateTask& task);
  void run(Device& device) const;

 private:
  std::vector<UpdateBatch> batches_;
};

}  // namespace fastdp
