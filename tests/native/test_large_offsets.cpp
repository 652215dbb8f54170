// Element and byte offsets past 2^31. Pages that are never written take no memory.
#include "core/engine.h"
#include "native/check.h"
#include "native/thread_ranks.h"

namespace fastdp::test {
namespace {

constexpr int64_t kHuge = (int64_t{1} << 31) + 77;

Hyper sgd(double momentum) { return {Rule::kSgd, 1, 0, momentum}; }

// The kernel runs over a whole bf16 parameter of more than 2^31 elements: 4 GiB of memory.
void update_one_huge_parameter() {
  constexpr uint16_t kOne = 0x3f80, kMinusOne = 0xbf80;
  const auto plan = std::make_shared<Plan>(
      std::vector<ParameterSpec>{{"huge", kHuge, DType::kBFloat16, Role::kReplicated, 0}}, 1, 1,
      false);
  const auto device = std::make_shared<cpu::CpuDevice>();
  device->set_threads(2);
  const Buffer weight = device->allocate(2 * kHuge), gradient = device->allocate(2 * kHuge);
  const int64_t marked[] = {1, (int64_t{1} << 30) + 3, int64_t{1} << 31, kHuge - 1};
  for (const int64_t i : marked) gradient.as<uint16_t>()[i] = kOne;

  Engine engine(plan, device, nullptr, 0, nullptr);
  engine.bind_weights({weight.at(0)});
  float step = 0;
  engine.step({0, {sgd(0)}, {{0, 0, gradient.at(0), &step, nullptr, {}}}}, 0);
  for (const int64_t i : marked) {
    CHECK(weight.as<uint16_t>()[i] == kMinusOne && weight.as<uint16_t>()[i - 1] == 0, i);
  }
}

// Two ranks pack, sum and update a small parameter that lies behind a huge one in their bucket.
void shard_behind_a_huge_parameter() {
  constexpr int64_t kSmall = 100;
  const Plan plan({{"small", kSmall, DType::kFloat32, Role::kSharded, 1},
                   {"huge", kHuge, DType::kFloat32, Role::kSharded, 1},
                   {"fills the small first bucket", 1 << 18, DType::kFloat32, Role::kSharded, 1}},
                  2, int64_t{1} << 40, true);
  const Bucket& bucket = plan.buckets.at(1);
  const int64_t offset = plan.placements[0].offset;
  CHECK(offset > kHuge && plan.placements[0].pieces[0].in_shard * 4 > kHuge, offset);
  const auto memory = memory_for_threads(plan);
  on_each_rank(2, [&](int rank) {
    const auto device = std::make_shared<cpu::CpuDevice>();
    cpu::SharedMemoryTransport transport(device, plan, group_for_thread(rank, 2), memory);
    const float pending[] = {1, 1, 1};
    const Work work{plan, &transport, rank, pending};
    const std::vector<float> gradient(kSmall, rank ? 4 : 2);
    std::vector<SumTask> tasks;
    work.pack(0, reinterpret_cast<const char*>(gradient.data()), false, tasks);
    device->sum(DType::kFloat32, tasks);
    transport.scatter(bucket);
    transport.complete(bucket);

    float step = 1;
    float* weight = reinterpret_cast<float*>(transport.weights().at(bucket.weight_offset)) + offset;
    std::vector<UpdateBatch> batches;
    work.update({0, 0, nullptr, &step, nullptr, {}}, sgd(0.9), reinterpret_cast<char*>(weight),
                batches);
    transport.update(batches, {&bucket});
    for (int64_t i = 0; i < kSmall; ++i) CHECK(weight[i] == -3, "rank ", rank, " element ", i);
  });
}

}  // namespace
}  // namespace fastdp::test

int main() {
  fastdp::test::update_one_huge_parameter();
  fastdp::test::shard_behind_a_huge_parameter();
}
