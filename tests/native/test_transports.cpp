// What the transports promise: the bits of a mean, their memory, and how many collectives they
// make.
#include <cmath>
#include <future>
#include <random>

#include "native/model.h"
#include "native/scenario.h"

namespace fastdp::test {
namespace {

// To nearest, ties to even, by arithmetic that shares nothing with the kernels'.
float rounded(float value, DType dtype) {
  if (dtype == DType::kFloat32 || value == 0) return value;
  const int exponent =
      dtype == DType::kFloat16 ? std::max(std::ilogb(value), -14) - 10 : std::ilogb(value) - 7;
  return std::ldexp(std::nearbyint(std::ldexp(value, -exponent)), exponent);
}

// Of a finite element.
float decoded(const char* array, int64_t index, DType dtype) {
  uint32_t bits = 0;
  std::memcpy(&bits, array + index * size_of(dtype), size_of(dtype));
  if (dtype == DType::kFloat16) {
    const int exponent = bits >> 10 & 31, fraction = bits & 1023;
    const float size = std::ldexp(fraction + (exponent ? 1024 : 0), std::max(exponent, 1) - 25);
    return bits >> 15 ? -size : size;
  }
  float value;
  bits <<= 32 - 8 * size_of(dtype);
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

std::vector<char> random_gradient(const ParameterSpec& spec, unsigned seed) {
  std::mt19937 random(seed);
  std::vector<char> bytes(spec.count * size_of(spec.dtype));
  for (int64_t i = 0; i < spec.count; ++i) {
    const uint32_t noise = random();
    const uint32_t size = spec.dtype == DType::kFloat16 ? 0x34000000 + (noise & 0x0fffffff)
                                                        : 0x3e800000 + (noise & 0x01ffffff);
    const uint32_t bits = ((noise & 1u << 31) | size) >> (32 - 8 * size_of(spec.dtype));
    std::memcpy(&bytes[i * size_of(spec.dtype)], &bits, size_of(spec.dtype));
  }
  return bytes;
}

// `peer` adds in rank order in fp32 and divides once. A library gets terms that are divided.
float want_mean(CpuWay way, const std::vector<float>& terms, DType dtype, DType travels_as,
                bool sharded) {
  const float scale = 1.0f / terms.size();
  float sum = 0;
  for (const float term : terms) {
    sum += rounded(way == CpuWay::kPeer ? term : term * scale, travels_as);
  }
  if (way == CpuWay::kCollective) return rounded(sum, travels_as);
  return rounded(sum * scale, sharded ? dtype : travels_as);
}

void check_bits_of_random_plan(CpuWay way, unsigned seed) {
  std::mt19937 random(seed);
  const int ranks = 2 + random() % 4;
  std::vector<ParameterSpec> specs(1 + random() % 9);
  for (ParameterSpec& spec : specs) {
    const int kind = random() % 3;
    spec = {"p",
            static_cast<int64_t>(random() % (random() % 2 ? 3000 : 5)),
            static_cast<DType>(random() % 3),
            kind ? Role::kSharded : Role::kReplicated,
            true,
            kind == 2 ? 0 : -1,
            1};
  }
  const bool is_large = seed % 12 == 0;  // enough for a device to cut its tasks among threads
  if (is_large) specs[0].count = 20011 * ranks;
  const auto plan = std::make_shared<Plan>(specs, ranks, 1 + random() % 20000,
                                           static_cast<Compression>(random() % 3));
  plan->chunk_bytes = is_large ? 0 : random() % 8000;
  const auto gradient = [&](int rank, int index) {
    return random_gradient(specs[index], (seed * 8 + rank) * 16 + index);
  };
  on_cpu_ranks(way, plan, [&](const CpuRank& self) {
    self.device->set_threads(1 + self.rank % 2);
    const std::vector<float> pending(plan->size(), 1);
    Engine engine(plan, self.device, self.transport, self.rank, pending.data());
    std::vector<std::vector<char>> ours(plan->size());
    engine.begin_backward(Overlap::kReduce, {}, {});
    for (int index = plan->size() - 1; index >= 0; --index) {
      ours[index] = gradient(self.rank, index);
      engine.mark_ready(index, Gradient::kDense, ours[index].data(), 0);
    }
    engine.finish_backward(0);
    for (int index = 0; index < plan->size(); ++index) {
      const Bucket& bucket = plan->buckets[plan->placements[index].bucket];
      if (bucket.sharded) engine.read_gradient(index, ours[index].data(), 0);
      std::vector<std::vector<char>> all;
      for (int rank = 0; rank < ranks; ++rank) all.push_back(gradient(rank, index));
      for (int64_t i = 0; i < specs[index].count; ++i) {
        std::vector<float> terms;
        for (const auto& theirs : all) terms.push_back(decoded(theirs.data(), i, bucket.dtype));
        const float got = decoded(ours[index].data(), i, bucket.dtype);
        const float want =
            want_mean(way, terms, bucket.dtype, bucket.gradient_dtype(), bucket.sharded);
        CHECK(got == want, "seed ", seed, ", parameter ", index, "[", i, "]: ", got, ", not ",
              want);
      }
    }
  });
}

// Shards of this size are written past the cache, and one tensor takes many chunks.
void check_large_model(CpuWay way, Role role) {
  const auto plan = plan_of({(6 << 20) + 5, 1001, 1 << 18}, role, 2);
  on_cpu_ranks(way, plan, [&](const CpuRank& self) {
    Model model(self);
    model.backward();
    const Step step = model.sgd();
    role == Role::kSharded ? model.engine.step(step, 0)
                           : update_locally(*self.device, step.groups, step.updates, 0);
    model.expect_weights(-1);
  });
}

// A gigabyte of gradients, a quarter of it in one tensor. Nothing touches the memory.
void check_memory(CpuWay way, Role role, int ranks) {
  std::vector<int64_t> counts(48, 4 << 20);
  counts.push_back(64 << 20);
  on_cpu_ranks(way, plan_of(counts, role, ranks), [&](const CpuRank& self) {
    const int64_t whole = int64_t{1} << 30;
    const int64_t kept = role == Role::kSharded ? whole / ranks : way == CpuWay::kPeer ? 0 : whole;
    const int64_t staging = self.transport->bytes() - kept;
    CHECK(staging > 0 && staging < (way == CpuWay::kPeer ? 3 : 13) << 20, staging, " bytes");
  });
}

void check_collectives_of_a_steady_pass(int buckets) {
  const auto plan = plan_of(std::vector<int64_t>(buckets, 1000), Role::kReplicated, 2, 1);
  on_cpu_ranks(CpuWay::kCollective, plan, [&](const CpuRank& self) {
    Model model(self);
    for (int pass = 0; pass < 5; ++pass) model.backward();
    const int64_t before = self.communicator->posted;
    model.backward();
    const int64_t made = self.communicator->posted - before;
    CHECK(made == (buckets == 1 ? 1 : buckets + 2), made, " collectives for ", buckets, " buckets");
  });
}

void check_gradients_that_are_views_of_the_arena() {
  const auto plan = plan_of({300, 70}, Role::kReplicated, 2);
  on_cpu_ranks(CpuWay::kCollective, plan, [&](const CpuRank& self) {
    Engine engine(plan, self.device, self.transport, self.rank, nullptr);
    const auto view = [&](int index) {
      return self.transport->averages()->as<float>() + plan->placements[index].offset;
    };
    engine.set_room([&](int index) { return reinterpret_cast<char*>(view(index)); });
    engine.begin_backward(Overlap::kReduce, {}, {});
    for (int index = 0; index < 2; ++index) {
      std::fill_n(view(index), plan->parameters[index].count, 2 + 4 * self.rank);
      if (index == 1 && self.rank == 1) continue;  // what the arena holds must not count
      engine.mark_ready(index, Gradient::kDense, reinterpret_cast<char*>(view(index)), 0);
    }
    engine.finish_backward(0);
    CHECK(view(0)[0] == 4 && view(0)[299] == 4 && view(1)[0] == 1 && view(1)[69] == 1, self.rank);
  });
}

void check_gradients_are_released_as_they_leave(CpuWay way) {
  on_cpu_ranks(way, plan_of({900, 900, 900}, Role::kSharded, 2, 1), [](const CpuRank& self) {
    Model model(self);
    model.engine.begin_backward(Overlap::kReduce, {}, {});
    for (int index = 2; index > 0; --index) {
      model.gradients[index].assign(900, 2 * self.rank);
      model.engine.mark_ready(index, Gradient::kDense, Model::bytes_of(model.gradients[index]), 0);
      CHECK(model.engine.reduction()->released == 3 - index, "after parameter ", index);
      std::vector<float>().swap(model.gradients[index]);
    }
    model.engine.finish_backward(0);
    CHECK(model.engine.gradient_piece(1).memory.as<float>()[0] == 1, self.rank);
  });
}

// As when rank 0 saves the model while rank 1 waits for it in a barrier of the script's.
void check_one_rank_gets_its_weights_alone(CpuWay way) {
  const auto plan = plan_of(std::vector<int64_t>(8, 900), Role::kSharded, 2, 1);
  plan->chunk_bytes = 1;
  std::promise<void> saved;
  on_cpu_ranks(way, plan, [&](const CpuRank& self) {
    Model model(self);
    model.backward();
    Step step = model.sgd();
    step.leaves_gathering = true;
    model.engine.step(step, 0);
    if (self.rank == 1) saved.get_future().wait();
    model.engine.wait_for_weights(8, 0);
    model.expect_weights(-1);
    if (self.rank == 0) saved.set_value();
  });
}

void check_own_step(CpuWay way) {
  auto specs = plan_of({700, 300, 1, 450, 0}, Role::kSharded, 3)->parameters;
  for (ParameterSpec& spec : specs) spec.optimizer = 0, spec.cost = spec.count;
  const auto plan = std::make_shared<Plan>(specs, 3, 1 << 20);
  plan->chunk_bytes = 1;
  on_cpu_ranks(way, plan, [&](const CpuRank& self) {
    Model model(self);
    model.backward();
    const Step step{0, {}, model.sgd().updates};
    model.engine.open_step(step, 0);
    CHECK(!model.engine.intact(), "the weights are whole in the middle of a step");
    for (int index = 0; index < plan->size(); ++index) {
      const GradientPiece piece = model.engine.gradient_piece(index);
      const bool owns = plan->placements[index].owner == self.rank;
      CHECK(piece.count == (owns ? specs[index].count : 0), "parameter ", index, " is not whole");
      for (int64_t i = 0; i < piece.count; ++i)
        model.weights[index][i] -= piece.memory.as<float>()[i];
    }
    model.engine.gather_weights(step, 0);
    CHECK(model.engine.intact(), self.rank);
    model.expect_weights(-2);
  });
}

void check_writes_to_pieces(CpuWay way) {
  on_cpu_ranks(way, plan_of({1024}, Role::kSharded, 2), [](const CpuRank& self) {
    Model model(self);
    model.backward();
    double squares[2];
    model.engine.sum_squares(squares, 0);
    model.engine.barrier(Operation::kWrite, 0);
    std::fill_n(model.engine.gradient_piece(0).memory.as<float>(), 512, 3);
    model.engine.barrier(Operation::kWrite, 0);
    model.engine.sum_squares(squares, 0);
    CHECK(squares[0] + squares[1] == 9 * 1024, "the squares from before the write were used");
    model.engine.step(model.sgd(), 0);
    model.expect_weights(-3);
  });
}

void check_memory_from_the_caller() {
  on_cpu_ranks(CpuWay::kCollective, scenario_plan(2), [](const CpuRank& self) {
    int64_t given = 0;
    const auto allocate = [&](int64_t bytes) {
      const Buffer buffer = self.device->allocate(bytes);
      std::memset(buffer.at(0), 0xff, bytes);
      given += bytes;
      return buffer;
    };
    const auto transport =
        make_collective_transport(self.device, *self.plan, self.rank, self.communicator, allocate);
    CHECK(given > self.plan->arena_bytes + self.plan->shard_bytes, "only ", given, " bytes");
    Scenario(self.plan, self.device, transport, self.rank).run(Overlap::kReduce);
  });
}

// The first model's weights are still on their way when the second averages its gradients.
void check_two_models_on_one_communicator() {
  const auto other_plan = plan_of({500, 500}, Role::kReplicated, 2, 1);
  on_cpu_ranks(
      CpuWay::kCollective, plan_of({900, 900}, Role::kSharded, 2, 1), [&](const CpuRank& self) {
        const CpuRank other{
            other_plan, self.rank, self.device,
            make_collective_transport(self.device, *other_plan, self.rank, self.communicator)};
        Model first(self), second(other);
        for (int turn = 1; turn <= 4; ++turn) {
          first.backward();
          Step step = first.sgd();
          step.leaves_gathering = true;
          first.engine.step(step, 0);
          second.backward();
          CHECK(second.gradients[0][0] == 1 && second.gradients[1][499] == 1, self.rank);
          first.engine.wait_for_weights(2, 0);
          first.expect_weights(-turn);
        }
      });
}

}  // namespace
}  // namespace fastdp::test

int main() {
  using namespace fastdp;
  using namespace fastdp::test;
  for (const CpuWay way : kCpuWays) {
    for (unsigned seed = 0; seed < 60; ++seed) check_bits_of_random_plan(way, seed);
    for (const Role role : {Role::kReplicated, Role::kSharded}) {
      check_large_model(way, role);
      for (const int ranks : {2, 8}) check_memory(way, role, ranks);
    }
    check_gradients_are_released_as_they_leave(way);
    check_one_rank_gets_its_weights_alone(way);
    check_own_step(way);
    check_writes_to_pieces(way);
  }
  for (const int buckets : {1, 3}) check_collectives_of_a_steady_pass(buckets);
  check_gradients_that_are_views_of_the_arena();
  check_memory_from_the_caller();
  check_two_models_on_one_communicator();
}
