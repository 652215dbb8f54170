// The update kernel: scale the gradient, decay, apply the rule, store the weight and its copy.
#include "cuda/elements.cuh"

namespace fastdp::cuda {
namespace {

// A block then lives long enough to hide its search of the table, and a model of a few million
// parameters still fills the GPU several times over.
constexpr int64_t kElementsPerThread = 16;

struct UpdateArguments {
  StopFlags flags;
  Table<UpdateTask> table;
};

struct CountArguments {
  static constexpr int kCapacity = 32000 / sizeof(CountTask);

  StopFlags flags;
  int size;
  CountTask tasks[kCapacity];
};

// A thread per task.
__global__ void __launch_bounds__(kMaxThreads)
    count_kernel(const __grid_constant__ CountArguments arguments) {
  if (*arguments.flags.halted) return;
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index < arguments.size) run_count(arguments.tasks[index]);
}

template <class Formula, class Weight, class State, int N>
__device__ void update_run(const UpdateTask& task, const Scalars& scalars, float factor,
                           int64_t i) {
  constexpr bool kMaster = !std::is_same_v<Weight, State>;
  // Every load is issued before the first is needed.
  Run<Weight, N> gradients, weights;
  Run<State, N> states[kMaxStates];
  [[maybe_unused]] Run<float, N> masters;
  gradients.load(task.gradient, i);
  weights.load(task.weight, i);
  if constexpr (kMaster) masters.load(task.master, i);
  for (int k = 0; k != Formula::kStates; ++k) states[k].load(task.state[k], i);

  if (task.stores_gradient) {
    Run<Weight, N> scaled;
    for (int lane = 0; lane < N; ++lane) scaled.set(lane, gradients.get(lane) * factor);
    scaled.store(const_cast<char*>(task.gradient), i);
  }

#pragma unroll
  for (int lane = 0; lane < N; ++lane) {
    float w = weights.get(lane), h[kMaxStates];
    if constexpr (kMaster) {
      if (widen(narrow<Weight>(masters.get(lane))) == w) w = masters.get(lane);
    }
    for (int k = 0; k != Formula::kStates; ++k) h[k] = states[k].get(lane);
    w = rules::updated<Formula>(scalars, w, gradients.get(lane) * factor, h);
    for (int k = 0; k != Formula::kStates; ++k) states[k].set(lane, h[k]);
    if constexpr (kMaster) masters.set(lane, w);
    weights.set(lane, w);
  }

  for (int k = 0; k != Formula::kStates; ++k) states[k].store(task.state[k], i);
  if constexpr (kMaster) masters.store(task.master, i);
  weights.store(task.weight, i);
  if (task.copy) weights.store(task.copy, i);
}

// AMSGrad with masters holds the most arrays, and needs more registers not to spill.
template <class Formula, class Weight, class State>
constexpr int kUpdateBlocks =
    kResidentBlocks - (Formula::kStates == kMaxStates && !std::is_same_v<Weight, State>);

template <class Formula, class Weight, class State>
__global__ void __launch_bounds__(kMaxThreads, kUpdateBlocks<Formula, Weight, State>)
    update_kernel(const __grid_constant__ UpdateArguments arguments) {
  if (*arguments.flags.halted) return;
  const int index = arguments.table.task_of(blockIdx.x);
  const UpdateTask& task = arguments.table.tasks[index];
  if (is_skipped(task)) return;
  const float factor = task.pending ? *task.pending : 1.0f;
  const Scalars scalars = scalars_of(task);
  const bool is_aligned = aligned(task.gradient, task.weight, task.copy, task.master, task.state[0],
                                  task.state[1], task.state[2]);
  for_each_run<kLanes<Weight>>(arguments.table.position_in(index, blockIdx.x), task.count,
                               is_aligned, [&](int64_t i, auto lanes) {
                                 update_run<Formula, Weight, State, decltype(lanes)::value>(
                                     task, scalars, factor, i);
                               });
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

void launch_count(const Queue& queue, const std::vector<CountTask>& tasks) {
  CountArguments arguments{queue.flags, 0, {}};
  for (size_t start = 0; start < tasks.size(); start += arguments.size) {
    arguments.size = static_cast<int>(std::min<size_t>(arguments.kCapacity, tasks.size() - start));
    std::copy_n(tasks.begin() + start, arguments.size, arguments.tasks);
    const int blocks = (arguments.size + queue.threads - 1) / queue.threads;
    launch("counting a step", count_kernel, queue, blocks, arguments);
  }
}

void launch_update(const Queue& queue, const UpdateBatch& batch) {
  const UpdateKernel kernel = kernel_for(batch.formula, batch.dtype, batch.master);
  UpdateArguments arguments{queue.flags, {}};
  for_each_table(
      queue, batch.tasks, &UpdateTask::count, kElementsPerThread, kMaxSlices, arguments.table,
      [&] { launch("launching the update", kernel, queue, arguments.table.slices(), arguments); });
}

void load_update_kernels() {
  load(count_kernel);
  for (int id = 0; id < rules::kFormulas; ++id) {
    for (const DType dtype : {DType::kFloat32, DType::kBFloat16, DType::kFloat16}) {
      for (const bool master : {false, true}) load(kernel_for(rules::FormulaId{id}, dtype, master));
    }
  }
}

}  // namespace fastdp::cuda
