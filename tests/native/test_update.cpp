// The local update against AdamW as its paper states it, in double.
#include <cmath>
#include <cstring>

#include "core/update.h"
#include "cpu/cpu_device.h"
#include "native/check.h"

namespace fastdp::test {
namespace {

float from_bfloat16(uint16_t half) {
  const uint32_t bits = uint32_t{half} << 16;
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

// fp32, or bf16 with a master. Its weights start at 0 and its gradients are exact in bf16.
struct Tensor {
  Tensor(int64_t count, int group, bool is_half, float step)
      : group(group),
        is_half(is_half),
        step(step),
        weight(count),
        gradient(count),
        first(count),
        second(count),
        half_weight(count),
        half_gradient(count),
        want(count),
        m(count),
        v(count) {}

  Update update() {
    const auto bytes = [](auto& array) { return reinterpret_cast<char*>(array.data()); };
    const int64_t count = weight.size();
    if (!is_half) {
      return {0,     group,         DType::kFloat32,
              count, bytes(weight), bytes(gradient),
              &step, nullptr,       {bytes(first), bytes(second)}};
    }
    return {0,
            group,
            DType::kBFloat16,
            count,
            bytes(half_weight),
            bytes(half_gradient),
            &step,
            weight.data(),
            {bytes(first), bytes(second)}};
  }

  void prepare(const Hyper& h) {
    const double t = step + 1;
    for (size_t i = 0; i < want.size(); ++i) {
      half_gradient[i] = (i % 3 ? 0x3f00 : 0xbf00) + (i * 7 + static_cast<int>(t) * 29) % 256;
      const double g = gradient[i] = from_bfloat16(half_gradient[i]);
      m[i] = h.momentum * m[i] + (1 - h.momentum) * g;
      v[i] = h.momentum2 * v[i] + (1 - h.momentum2) * g * g;
      const double mean = m[i] / (1 - std::pow(h.momentum, t));
      const double square = v[i] / (1 - std::pow(h.momentum2, t));
      want[i] -= h.lr * (mean / (std::sqrt(square) + h.eps) + h.weight_decay * want[i]);
    }
  }

  int group;
  bool is_half;
  float step;
  std::vector<float> weight, gradient, first, second;
  std::vector<uint16_t> half_weight, half_gradient;
  std::vector<double> want, m, v;
};

std::vector<Hyper> two_groups() {
  std::vector<Hyper> groups{{Rule::kAdam, 0.1, 0.1, 0.9, 0.99, 0, 1e-8},
                            {Rule::kAdam, 0.02, 0, 0.5, 0.9, 0, 1e-3}};
  for (Hyper& group : groups) group.decoupled = true;
  return groups;
}

// Neighbours share their group, their step count, both or neither. Returns all weights.
std::vector<float> train(int threads) {
  cpu::CpuDevice device;
  device.set_threads(threads);
  const std::vector<Hyper> groups = two_groups();
  std::vector<Tensor> tensors;
  for (int i = 0; i < 300; ++i)
    tensors.emplace_back(i < 2 ? 100003 : i % 41, i / 3 % 2, i % 5 == 0, i / 2 % 3);
  for (int step = 0; step < 3; ++step) {
    std::vector<Update> updates;
    for (Tensor& tensor : tensors) {
      tensor.prepare(groups[tensor.group]);
      updates.push_back(tensor.update());
    }
    update_locally(device, groups, updates, 0);
  }
  std::vector<float> all;
  for (size_t index = 0; index < tensors.size(); ++index) {
    const Tensor& tensor = tensors[index];
    CHECK(tensor.step == 3 + index / 2 % 3, "tensor ", index, " is at step ", tensor.step);
    for (size_t i = 0; i < tensor.want.size(); ++i) {
      const double got = tensor.weight[i], want = tensor.want[i];
      CHECK(std::fabs(got - want) < 1e-6, "tensor ", index, "[", i, "] is ", got, ", not ", want);
      CHECK(!tensor.is_half ||
                std::fabs(from_bfloat16(tensor.half_weight[i]) - got) <= std::fabs(got) / 256,
            "tensor ", index, " is not its master rounded");
    }
    all.insert(all.end(), tensor.weight.begin(), tensor.weight.end());
  }
  return all;
}

template <class Spoil>
void expect_refusal(const std::string& words, Spoil spoil) {
  cpu::CpuDevice device;
  Tensor sound(5, 0, false, 0), other(5, 0, false, 0);
  sound.prepare(two_groups()[0]);
  Update bad = other.update();
  spoil(bad);
  expect_error<InputError>({words},
                           [&] { update_locally(device, two_groups(), {sound.update(), bad}, 0); });
  CHECK(sound.step == 0 && sound.weight[0] == 0, "a refused step changed something: ", words);
}

}  // namespace
}  // namespace fastdp::test

int main() {
  using namespace fastdp;
  using namespace fastdp::test;
  CHECK(train(1) == train(2), "the result depends on the number of threads");
  expect_refusal("group 2 of 2", [](Update& update) { update.group = 2; });
  expect_refusal("some of its state", [](Update& update) { update.state[1] = nullptr; });
  expect_refusal("no gradient", [](Update& update) { update.gradient = nullptr; });
  expect_refusal("cannot have a master", [](Update& update) { update.master = update.step; });
}
