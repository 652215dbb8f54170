// Turns parameters and buckets into kernel tasks. Nothing here waits or keeps state.
#pragma once

#include <vector>

#include "core/hyper.h"
#include "core/transport.h"

namespace fastdp {

// One parameter's update. The caller owns the memory, and keeps it until its stream may reuse it.
struct Update {
  int parameter;
  int group;             // index into the step's hyperparameters
  const char* gradient;  // whole, in the weight's layout; null to read the transport's average
  float* step;           // on the host: updates so far. The engine adds 1.
  // Whole arrays. A sharded parameter leaves them null: its state is in the transport's arena.
  float* master;
  // Under Rule::kOwnStep, the owner's state[0] gets the average and its state[1] has the new
  // weight.
  char* state[kMaxStates];
  const float* rate = nullptr;  // on the device: this tensor's factor on its group's rate
};

struct Work {
  // `gradient` is this rank's addition and may be null. With `carry`, the last round's average
  // times its pending factor is added as well.
  void pack(int parameter, const char* gradient, bool carry, std::vector<SumTask>& tasks) const;
  // Writes the whole average, in the weight's layout, to `to`.
  void unpack(int parameter, char* to, std::vector<SumTask>& tasks) const;
  // Of `owner`'s piece, if it has one, without the pending factor.
  void square(int parameter, int owner, double* out, std::vector<SquaresTask>& tasks) const;
  // Of `owner`'s piece of the weight, which lies at `weight`.
  void square_weight(int parameter, int owner, const char* weight, double* out,
                     std::vector<SquaresTask>& tasks) const;
  // For Rule::kOwnStep: writes the gradient to update.state[0], if this rank owns the parameter.
  void hand_over(const Update& update, std::vector<SumTask>& tasks) const;
  // For the step that *update.step already counts.
  void update(const Update& update, const Hyper& hyper, char* weight,
              std::vector<UpdateBatch>& batches) const;

  const Plan& plan;
  Transport* transport;  // null for a single rank, which only ever updates from whole gradients
  int rank;
  const float* pending;  // on the device: each sharded parameter's pending factor

 private:
  Sources average(int parameter, const Piece& piece) const;
};

}  // namespace fastdp
