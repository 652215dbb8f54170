#include "core/work.h"

namespace fastdp {
namespace {

std::vector<UpdateTask>& tasks_like(const UpdateBatch& kind, std::vector<UpdateBatch>& batches) {
  for (UpdateBatch& batch : batches) {
    if (batch.formula == kind.formula && batch.dtype == kind.dtype &&
        batch.sharded == kind.sharded) {
      return batch.tasks;
    }
  }
  return batches.emplace_back(kind).tasks;
}

}  // namespace

Sources Work::average(int parameter, const Piece& piece) const {
  const Bucket& bucket = plan.buckets[plan.placements[parameter].bucket];
  Sources sources = transport->gradient(bucket, piece.owner);
  sources.first += piece.in_shard * size_of(bucket.gradient_dtype());
  sources.compression = bucket.compression;
  if (bucket.sharded) sources.pending = pending + parameter;
  return sources;
}

void Work::pack(int parameter, const char* gradient, bool carry,
                std::vector<SumTask>& tasks) const {
  const Placement& placement = plan.placements[parameter];
  const Bucket& bucket = plan.buckets[placement.bucket];
  const int64_t size = size_of(bucket.dtype);
  for (const Piece& piece : placement.pieces) {
    const Outbox outbox = transport->outbox(bucket, piece.owner);
    const Sources from =
        gradient ? Sources{gradient + piece.in_parameter * size, 0, 1, outbox.scale} : Sources{};
    const float* keep = carry && outbox.holds_previous ? pending + parameter : nullptr;
    char* const to = outbox.data + piece.in_shard * size_of(bucket.gradient_dtype());
    tasks.push_back({from, to, keep, piece.count, bucket.compression});
  }
}

void Work::unpack(int parameter, char* to, std::vector<SumTask>& tasks) const {
  const int64_t size = size_of(plan.parameters[parameter].dtype);
  for (const Piece& piece : plan.placements[parameter].pieces) {
    tasks.push_back(
        {average(parameter, piece), to + piece.in_parameter * size, nullptr, piece.count});
  }
}

void Work::square(int parameter, int owner, double* out, std::vector<SquaresTask>& tasks) const {
  for (const Piece& piece : plan.placements[parameter].pieces) {
    if (piece.owner != owner) continue;
    Sources from = average(parameter, piece);
    from.pending = nullptr;
    tasks.push_back({from, piece.count, out});
  }
}

void Work::square_weight(int parameter, int owner, const char* weight, double* out,
                         std::vector<SquaresTask>& tasks) const {
  const int64_t size = size_of(plan.parameters[parameter].dtype);
  for (const Piece& piece : plan.placements[parameter].pieces) {
    if (piece.owner != owner) continue;
    tasks.push_back({{weight + piece.in_parameter * size, 0, 1}, piece.count, out});
  }
}

void Work::hand_over(const Update& update, std::vector<SumTask>& tasks) const {
  if (plan.placements[update.parameter].owner != rank) return;
  if (!update.gradient) return unpack(update.parameter, update.state[0], tasks);
  tasks.push_back(
      {{update.gradient, 0, 1}, update.state[0], nullptr, plan.parameters[update.parameter].count});
}

void Work::update(const Update& update, const Hyper& hyper, char* weight,
                  std::vector<UpdateBatch>& batches) const {
  const ParameterSpec& spec = plan.parameters[update.parameter];
  const Placement& placement = plan.placements[update.parameter];
  const bool sharded = spec.role == Role::kSharded, assigns = hyper.rule == Rule::kOwnStep;
  const bool master = plan.has_master(spec.dtype) && !assigns;
  const char* whole = assigns ? update.state[1] : update.gradient;
  const int64_t size = size_of(spec.dtype), state_size = size_of(plan.state_dtype(spec.dtype));
  const int states = hyper.states();
  auto& tasks = tasks_like({hyper.formula(), spec.dtype, master, sharded, {}}, batches);

  UpdateTask task{};
  task.scalars = hyper.scalars(*update.step);
  task.parameter = update.parameter;
  task.rate = update.rate;
  const auto add = [&](const Piece& piece) {
    const int64_t start = piece.in_parameter;
    task.count = piece.count;
    task.weight = weight + start * size;
    task.gradient = whole ? Sources{whole + start * size, 0, 1} : average(update.parameter, piece);
    if (sharded) {
      const Bucket& bucket = plan.buckets[placement.bucket];
      char* planes = transport->state().at(bucket.state_offset + piece.in_shard * state_size);
      if (master) task.master = reinterpret_cast<float*>(planes);
      for (int k = 0; k < states; ++k) task.state[k] = planes + (k + master) * bucket.plane_bytes;
    } else {
      if (master) task.master = update.master + start;
      for (int k = 0; k < states; ++k) task.state[k] = update.state[k] + start * state_size;
    }
    tasks.push_back(task);
  };

  if (!sharded && whole) return add({rank, 0, 0, spec.count});
  for (const Piece& piece : placement.pieces) {
    if (!sharded || piece.owner == rank) add(piece);
  }
}

}  // namespace fastdp
