// The update kernel: sum the sources, update, store into every replica.
#include "cuda/barrier.cuh"
#include "cuda/elements.cuh"

namespace fastdp::cuda {
namespace {

// A block then lives long enough to hide its search of the table, and a model of a few million
// parameters still fills the GPU several times over.
constexpr int64_t kElementsPerThread = 16;

struct UpdateArguments {
  StopFlags flags;
  Replication replication;  // all zero if there is none
  Table<UpdateTask> table;
};

template <class Formula, class Weight, class State, int N>
__device__ void update_run(const UpdateTask& task, const Scalars& scalars, const Replicas& replicas,
                           float factor, int64_t i) {
  constexpr bool kMaster = !std::is_same_v<Weight, State>;
  // Every load is issued before the first is needed.
  Run<Weight, N> weights;
  Run<State, N> states[kMaxStates];
  [[maybe_unused]] Run<float, N> masters;
  float gradients[N];
  weights.load(task.weight, i);
  if constexpr (kMaster) masters.load(task.master, i);
  for (int k = 0; k != Formula::kStates; ++k) states[k].load(task.state[k], i);
  load_value<Weight>(task.gradient, factor, i, gradients);

#pragma unroll
  for (int lane = 0; lane < N; ++lane) {
    float w = weights.get(lane), h[kMaxStates];
    if constexpr (kMaster) {
      if (widen(narrow<Weight>(masters.get(lane))) == w) w = masters.get(lane);
    }
    for (int k = 0; k != Formula::kStates; ++k) h[k] = states[k].get(lane);
    w = rules::updated<Formula>(scalars, w, gradients[lane], h);
    for (int k = 0; k != Formula::kStates; ++k) states[k].set(lane, h[k]);
    if constexpr (kMaster) masters.set(lane, w);
    weights.set(lane, w);
  }

  for (int k = 0; k != Formula::kStates; ++k) states[k].store(task.state[k], i);
  if constexpr (kMaster) masters.store(task.master, i);
  weights.store(task.weight, i);
#pragma unroll 1
  for (int r = 0; r < replicas.count; ++r) weights.store(task.weight + replicas.offsets[r], i);
}

template <class Formula, class Weight, class State>
__global__ void __launch_bounds__(kMaxThreads, kResidentBlocks)
    update_kernel(const __grid_constant__ UpdateArguments arguments) {
  const auto& [flags, replication, table] = arguments;
  if (*flags.halted) return;

  const Replicas& replicas = replication.replicas;  // whole arenas apart, so aligned alike
  for (int slice = blockIdx.x; slice < table.slices(); slice += gridDim.x) {
    const int index = table.task_of(slice);
    const UpdateTask& task = table.tasks[index];
    const float factor = factor_of(task.gradient);
    const Scalars scalars = scalars_of(task);
    const bool is_aligned = aligned(task.gradient.first, task.gradient.stride, task.weight,
                                    task.master, task.state[0], task.state[1], task.state[2]);
    for_each_run<kLanes<Weight>>(table.position_in(index, slice), task.count, is_aligned,
                                 [&](int64_t i, auto lanes) {
                                   update_run<Formula, Weight, State, decltype(lanes)::value>(
                                       task, scalars, replicas, factor, i);
                                 });
  }

  if (replication.closes && is_last_block(replication.barrier)) {
    signal(flags, replication.barrier, Counter::kDone);
    await(flags, replication.barrier, Counter::kDone);
  }
}

using UpdateKernel = void (*)(UpdateArguments);

UpdateKernel kernel_for(rules::FormulaId id, DType dtype, bool master) {
  return rules::visit_formula(id, [&](auto formula) {
    return visit_precision(dtype, master, [&](auto weight, auto state) -> UpdateKernel {
      return update_kernel<decltype(formula), decltype(weight), decltype(state)>;
    });
  });
}

}  // namespace

void launch_update(const Queue& queue, const UpdateBatch& batch, const Replication* replication) {
  const UpdateKernel kernel = kernel_for(batch.formula, batch.dtype, batch.master);
  UpdateArguments arguments{queue.flags, {}, {}};
  const auto run = [&](bool is_last) {
    int blocks = arguments.table.slices();
    if (replication) {
      arguments.replication = *replication;
      arguments.replication.closes &= is_last;
      blocks = std::min(blocks, replication->max_blocks);
    }
    launch("launching the update", kernel, queue, blocks, arguments);
  };
  for_each_table(queue, batch.tasks, &UpdateTask::count, kElementsPerThread, kMaxSlices,
                 arguments.table, run);
}

void load_update_kernels() {
  for (int id = 0; id < rules::kFormulas; ++id) {
    for (const DType dtype : {DType::kFloat32, DType::kBFloat16, DType::kFloat16}) {
      for (const bool master : {false, true}) load(kernel_for(rules::FormulaId{id}, dtype, master));
    }
  }
}

}  // namespace fastdp::cuda
