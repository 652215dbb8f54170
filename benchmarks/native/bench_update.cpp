// The update kernel's bandwidth for each rule and dtype, counting each byte that it must read or
// write. Beside it: a copy and, on a CPU, a loop that passes over the same arrays and does no
// maths.
#include <cstring>

#include "core/hyper.h"
#include "harness.h"

#ifdef FASTDP_HAS_CUDA
#include "cuda/cuda_device.h"
#include "cuda/runtime.h"
#endif

namespace fastdp::bench {
namespace {

struct NamedRule {
  const char* name;
  Rule rule;
  double momentum = 0.9;
  bool amsgrad = false;
};

constexpr NamedRule kRules[] = {
    {"SGD", Rule::kSgd, 0},
    {"SGD, momentum", Rule::kSgd},
    {"Adam, AdamW", Rule::kAdam},
    {"AMSGrad", Rule::kAdam, 0.9, true},
    {"Caffe SGD", Rule::kCaffeSgd},
    {"Caffe Nesterov", Rule::kCaffeNesterov},
    {"Caffe AdaGrad", Rule::kCaffeAdaGrad},
    {"Caffe RMSProp", Rule::kCaffeRmsProp},
    {"Caffe AdaDelta", Rule::kCaffeAdaDelta},
    {"Caffe Adam", Rule::kCaffeAdam},
};

struct Storage {
  const char* name;
  DType dtype;
  bool has_master;
};

constexpr Storage kStorages[] = {{"fp32", DType::kFloat32, false},
                                 {"bf16", DType::kBFloat16, false},
                                 {"bf16, masters", DType::kBFloat16, true},
                                 {"fp16, masters", DType::kFloat16, true}};

constexpr int64_t kBlock = 32;  // elements: whole cache lines of every type

struct Array {
  char* data;
  int64_t size;  // of an element
};

// Reads `input`, and reads and writes each of `arrays`. `mask` is 0, which the compiler can't know.
#ifdef __x86_64__
__attribute__((target_clones("avx512f", "avx2", "default")))
#endif
void plain_loop(Array input, const std::vector<Array>& arrays, int64_t count, uint32_t mask) {
  using Part = uint32_t __attribute__((vector_size(32), may_alias));
  for (int64_t i = 0; i < count; i += kBlock) {
    Part seen{};
    const Part* from = reinterpret_cast<const Part*>(input.data + i * input.size);
    for (int64_t k = 0; k < input.size; ++k) seen |= from[k] & mask;
    for (const Array array : arrays) {
      Part* to = reinterpret_cast<Part*>(array.data + i * array.size);
      to[0] ^= seen, to[1] ^= seen;
      if (array.size == 4) to[2] ^= seen, to[3] ^= seen;
    }
  }
}

// The platform's own: fastdp's copy kernel is made for small copies, and would flatter the update.
void copy([[maybe_unused]] const std::shared_ptr<Device>& device, const Buffer& to,
          const Buffer& from) {
#ifdef FASTDP_HAS_CUDA
  if (to.gpu >= 0) {
    const cuda::OnGpu on(to.gpu);
    return cuda::require(cudaMemcpyAsync(to.at(0), from.at(0), to.bytes, cudaMemcpyDeviceToDevice,
                                         cuda::CudaDevice::from(device)->queue().stream),
                         "cudaMemcpyAsync");
  }
#endif
  std::memcpy(to.at(0), from.at(0), to.bytes);
}

void run(const Options& options) {
  const int gpu = options.at("--gpu").value, rounds = options.at("--rounds").value;
  const int64_t count = options.at("--elements").value / kBlock * kBlock;
  const std::shared_ptr<Device> device = make_device(gpu, {});
  const auto make = [&] { return device->allocate(count * sizeof(float)); };
  const Buffer gradient = make(), weight = make(), master = make(), source = make(), sink = make();
  const Buffer states[kMaxStates] = {make(), make(), make()};
  fill(*device, gradient, 0);
  fill(*device, source, 0);
  volatile uint32_t zero = 0;

  std::printf("%s, %ld elements, median of %d\n", name_of(gpu).c_str(), count, rounds);
  std::printf("%-16s%14s%10s%10s%12s%17s\n", "rule", "dtype", "ms", "GB/s", "of a copy",
              gpu < 0 ? "of a plain loop" : "");
  for (const NamedRule& named : kRules) {
    for (const auto& [dtype_name, dtype, has_master] : kStorages) {
      Hyper hyper{named.rule, 1e-4, 0.01, named.momentum, 0.999, 0, 1e-8};
      hyper.amsgrad = named.amsgrad;
      UpdateTask task{gradient.at(0), weight.at(0), nullptr, {}, count, hyper.scalars(2)};
      std::vector<Array> arrays{{task.weight, size_of(dtype)}};
      fill(*device, weight, 1);
      if (has_master) {
        task.master = master.as<float>();
        arrays.push_back({master.at(0), 4});
      }
      for (int k = 0; k < hyper.states(); ++k) {
        fill(*device, states[k], 2);
        arrays.push_back({task.state[k] = states[k].at(0), has_master ? 4 : size_of(dtype)});
      }
      const Array input{gradient.at(0), size_of(dtype)};
      double bytes = count * input.size;
      for (const Array array : arrays) bytes += 2 * count * array.size;

      const UpdateBatch batch{hyper.formula(), dtype, has_master, {task}};
      std::vector<std::function<void()>> jobs{[&] { device->update(batch); },
                                              [&] { copy(device, sink, source); }};
      if (gpu < 0) jobs.push_back([&] { plain_loop(input, arrays, count, zero); });
      const std::vector<Timing> timings = time_in_turns(*device, jobs, rounds, gpu < 0 ? 1 : 20);
      const double seconds = timings[0].median, copy_rate = 2 * sink.bytes / timings[1].median;
      std::printf("%-16s%14s%10.3f%10.1f%11.0f%%", named.name, dtype_name, 1e3 * seconds,
                  bytes / seconds / 1e9, 100 * bytes / seconds / copy_rate);
      if (gpu < 0) std::printf("%16.0f%%", 100 * timings[2].median / seconds);
      std::printf("\n");
    }
  }
}

}  // namespace
}  // namespace fastdp::bench

int main(int argc, char** argv) {
  using namespace fastdp::bench;
  const Options options = parse(argc, argv, kernel_options(kBlock));
  return report_errors([&] { run(options); });
}
