// Element and byte offsets past 2^31. Pages that are never written take no memory.
#include "native/model.h"

namespace fastdp::test {
namespace {

constexpr int64_t kHuge = (int64_t{1} << 31) + 77;

// The kernel runs over a whole bf16 parameter of more than 2^31 elements: 4 GiB of memory.
void update_one_huge_parameter() {
  constexpr uint16_t kOne = 0x3f80, kMinusOne = 0xbf80;
  const auto device = std::make_shared<cpu::CpuDevice>();
  device->set_threads(2);
  const Buffer weight = device->allocate(2 * kHuge), gradient = device->allocate(2 * kHuge);
  const int64_t marked[] = {1, (int64_t{1} << 30) + 3, int64_t{1} << 31, kHuge - 1};
  for (const int64_t i : marked) gradient.as<uint16_t>()[i] = kOne;

  float step = 0;
  update_locally(
      *device, {{Rule::kSgd, 1}},
      {{0, 0, DType::kBFloat16, kHuge, weight.at(0), gradient.at(0), &step, nullptr, {}}}, 0);
  for (const int64_t i : marked) {
    CHECK(weight.as<uint16_t>()[i] == kMinusOne && weight.as<uint16_t>()[i - 1] == 0, i);
  }
}

// Two ranks average, update and gather a small parameter that lies behind a huge one in their
// bucket.
void shard_behind_a_huge_parameter(CpuWay way) {
  constexpr int64_t kSmall = 100;
  const auto plan = plan_of({kSmall, kHuge, 1 << 18}, Role::kSharded, 2, int64_t{1} << 40);
  const Placement& placement = plan->placements[0];
  CHECK(placement.offset > kHuge && placement.pieces[0].in_shard * 4 > kHuge, placement.offset);
  on_cpu_ranks(way, plan, [&](const CpuRank& self) {
    std::vector<float> gradient(kSmall, self.rank ? 4 : 2), weight(kSmall);
    self.transport->reduce(plan->buckets[placement.bucket],
                           {{0, &placement, Model::bytes_of(gradient), nullptr}});
    self.transport->wait();
    const float pending[] = {1, 1, 1};
    float step = 0;
    Engine(plan, self.device, self.transport, self.rank, pending)
        .step({0,
               {{Rule::kSgd, 1}},
               {{0,
                 0,
                 DType::kFloat32,
                 kSmall,
                 Model::bytes_of(weight),
                 nullptr,
                 &step,
                 nullptr,
                 {}}}},
              0);
    for (int64_t i = 0; i < kSmall; ++i) CHECK(weight[i] == -3, "rank ", self.rank, " element ", i);
  });
}

}  // namespace
}  // namespace fastdp::test

int main() {
  fastdp::test::update_one_huge_parameter();
  for (const auto way : fastdp::test::kCpuWays) fastdp::test::shard_behind_a_huge_parameter(way);
}
