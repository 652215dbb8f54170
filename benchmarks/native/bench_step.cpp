// From gradients ready to weights updated, over several ranks, with fp32 AdamW and every check on.
//
//   sharded      reduce-scatter; each owner updates its shard; all-gather
//   replicated   allreduce into the gradients; then every rank updates everything
#include <dlfcn.h>

#include <cmath>

#include "core/engine.h"
#include "core/host_memory.h"
#include "cpu/shared_memory_transport.h"
#include "processes.h"

namespace fastdp::bench {
namespace {

constexpr int64_t kTensorBytes = 4 << 20;
constexpr Stream kStream = 0;

using Connect = std::function<std::shared_ptr<Transport>(const Plan&)>;

std::shared_ptr<const Plan> make_plan(const Buffer& gradients, Role role, int ranks) {
  const int64_t each = std::min(gradients.bytes, kTensorBytes);
  const std::vector specs(gradients.bytes / each,
                          ParameterSpec{"weight", each / 4, DType::kFloat32, role});
  const int64_t bucket_bytes = (gradients.gpu < 0 ? 1 : 25) << 20;  // fuse()'s defaults
  return std::make_shared<Plan>(specs, ranks, bucket_bytes);
}

class Trainer {
 public:
  Trainer(const std::shared_ptr<Device>& device, const Connect& connect, const Group& group,
          const Buffer& gradients, Role role)
      : device_(device),
        gradients_(gradients),
        plan_(make_plan(gradients, role, group.size)),
        transport_(connect(*plan_)),
        pending_(device->allocate(plan_->size() * sizeof(float))),
        counts_(plan_->size()),
        engine_(plan_, device, transport_, group.rank, pending_.as<float>()) {
    const std::vector<float> ones(plan_->size(), 1);
    device->upload(pending_.at(0), ones.data(), pending_.bytes);
    step_.groups = {Hyper{Rule::kAdam, 1e-6, 0.01, 0.9, 0.999, 0, 1e-8}};
    step_.groups[0].decoupled = true;
    for (int i = 0; i < plan_->size(); ++i) {
      const int64_t count = plan_->parameters[i].count;
      const bool sharded = role == Role::kSharded;
      const int64_t own = sharded ? plan_->piece_of(i, group.rank).count : count;
      weights_.push_back(allocate(count));
      step_.updates.push_back({i,
                               0,
                               DType::kFloat32,
                               count,
                               weights_[i],
                               sharded ? nullptr : gradients.at(i * kTensorBytes),
                               &counts_[i],
                               nullptr,
                               {allocate(own), allocate(own)}});
    }
    engine_.bind_weights(weights_);
  }

  void step() {
    engine_.begin_backward(Overlap::kReduce, {}, {});
    for (int i = plan_->size() - 1; i >= 0; --i) {
      engine_.mark_ready(i, Gradient::kDense, gradients_.at(i * kTensorBytes), kStream);
    }
    engine_.finish_backward(kStream);
    if (plan_->has_shards()) return engine_.step(step_, kStream);
    update_locally(*device_, step_.groups, step_.updates, kStream);
    engine_.note_step(step_.groups, {}, counts_[0]);
  }

  std::vector<float> weight(int index) const {
    std::vector<float> values(plan_->parameters[index].count);
    device_->download(values.data(), weights_[index], values.size() * sizeof(float));
    return values;
  }

  int tensors() const { return plan_->size(); }

 private:
  // Small pages, as torch's tensors have.
  char* allocate(int64_t count) {
    const int64_t bytes = count * sizeof(float);
    return arrays_.emplace_back(gradients_.gpu < 0 ? map_private(bytes) : device_->allocate(bytes))
        .at(0);
  }

  std::shared_ptr<Device> device_;
  Buffer gradients_;
  std::shared_ptr<const Plan> plan_;
  std::shared_ptr<Transport> transport_;
  Buffer pending_;
  std::vector<Buffer> arrays_;  // the weights and Adam's moments
  std::vector<float> counts_;
  Engine engine_;
  std::vector<char*> weights_;
  Step step_;
};

void require_same_weights(const Trainer& sharded, const Trainer& replicated) {
  for (int index = 0; index < sharded.tensors(); ++index) {
    const std::vector<float> ours = sharded.weight(index), theirs = replicated.weight(index);
    for (size_t i = 0; i < ours.size(); ++i) {
      if (!(theirs[i] < 0 && std::fabs(ours[i] / theirs[i] - 1) < 1e-4)) {  // they began at 0
        throw TrainingError(
            text("a weight is ", ours[i], " sharded and ", theirs[i], " replicated"));
      }
    }
  }
}

Connect connector(const std::shared_ptr<Device>& device, const Group& group, bool gpus, bool nccl) {
  if (!gpus) {
    const auto cpu = std::static_pointer_cast<cpu::CpuDevice>(device);
    return [=](const Plan& plan) { return cpu::make_shared_memory_transport(cpu, plan, group); };
  }
  if (!nccl)
    return [=](const Plan& plan) { return cuda::make_peer_transport(device, plan, group); };
  if (!dlopen("libnccl.so.2", RTLD_NOW)) {
    throw InputError("cannot load libnccl.so.2. Add its folder to LD_LIBRARY_PATH.");
  }
  return [=, communicator = cuda::make_nccl_communicator(device, group)](const Plan& plan) {
    return make_collective_transport(device, plan, group.rank, communicator);
  };
}

void run(const Options& options, const Group& group) {
  const int gpus = options.at("--gpus").value, rounds = options.at("--rounds").value;
  const int gpu = gpus ? group.rank : -1;
  const bool nccl = options.at("--nccl").value;
  if (nccl && !gpus) throw InputError("NCCL needs GPUs. Pass --gpus too.");
  if (gpus && gpus < group.size) {  // they would take turns on a card, and time the turns
    throw InputError("each rank needs a GPU of its own. Raise --gpus, or lower --ranks.");
  }
  const std::shared_ptr<Device> device = make_device(gpu, group);
  const Connect connect = connector(device, group, gpus, nccl);
  if (group.rank == 0) {
    std::printf("%d ranks, %s, from %s; microseconds: median (quartiles) of %d\n", group.size,
                nccl ? "nccl" : "peer", name_of(gpu).c_str(), rounds);
    std::printf("%10s%34s%34s%10s\n", "KiB", "sharded", "replicated", "speed-up");
  }
  for (int64_t kib = 4; kib <= options.at("--max-kib").value; kib *= 4) {
    // Both read these. The replicated step replaces them with their mean, which keeps that mean.
    const Buffer gradients = device->allocate(kib << 10);
    fill(*device, gradients, group.rank);
    Trainer sharded(device, connect, group, gradients, Role::kSharded);
    Trainer replicated(device, connect, group, gradients, Role::kReplicated);
    const int64_t repeats = std::clamp<int64_t>((1 << 16) / kib, 1, 256);
    const std::vector<Timing> timings = time_in_turns(
        *device, {[&] { sharded.step(); }, [&] { replicated.step(); }}, rounds, repeats);
    require_same_weights(sharded, replicated);
    group.all_gather("");  // a rank that left early would look as if it had failed
    if (group.rank != 0) continue;
    std::printf("%10ld", kib);
    for (const Timing& t : timings) {
      char cell[96];
      std::snprintf(cell, sizeof cell, "%.1f (%.1f-%.1f)", 1e6 * t.median, 1e6 * t.low,
                    1e6 * t.high);
      std::printf("%34s", cell);
    }
    std::printf("%9.2fx\n", timings[1].median / timings[0].median);
    std::fflush(stdout);
  }
}

}  // namespace
}  // namespace fastdp::bench

int main(int argc, char** argv) {
  using namespace fastdp::bench;
  const Options options =
      parse(argc, argv,
            {{"--ranks", {2, 2, "processes, of one thread each"}},
             {"--gpus", {0, 0, "how many there are, one for each rank; or 0 for CPUs"}},
             {"--nccl", {0, 0, "1 for NCCL in place of the peer transport"}},
             {"--max-kib", {1 << 20, 4, "of gradients; a rank needs 8 times that in memory"}},
             {"--rounds", {9, 1, "timed turns"}}});
  return report_errors([&] {
    in_processes(options.at("--ranks").value,
                 [&](const fastdp::Group& group) { run(options, group); });
  });
}
