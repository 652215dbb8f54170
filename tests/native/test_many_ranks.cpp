// Over a collective library, a step's checks cost the same at any number of ranks, and still name
// ranks that differ.
#include <random>

#include "native/model.h"

namespace fastdp::test {
namespace {

constexpr int kSizes[] = {4, 16, 64};

// Two buckets, which every size divides without padding.
std::shared_ptr<Plan> even_plan(Role role, int ranks) {
  return plan_of({4096, 4096}, role, ranks, 1);
}

// One rank's, beside the gradients and the weights.
struct Cost {
  int64_t collectives, bytes_sent, bytes_held;
};

Cost cost_of_a_steady_step(Role role, int ranks) {
  const auto plan = even_plan(role, ranks);
  const bool is_sharded = role == Role::kSharded;
  Cost cost{};
  on_cpu_ranks(CpuWay::kCollective, plan, [&](const CpuRank& self) {
    Model model(self);
    std::vector<double> table(ranks * 2, -1);
    int64_t posted = 0, bytes = 0;
    for (int turn = 0; turn < 5; ++turn) {
      posted = self.communicator->posted, bytes = self.communicator->bytes;
      model.backward();
      if (!is_sharded) continue;
      model.engine.sum_squares(table.data(), 0);  // as for clipping
      double squares = 0;
      for (int row = 0; row < ranks; ++row) squares += table[row * 2];
      CHECK(squares == 4096.0 * (ranks - 1) * (ranks - 1), squares, " at ", ranks, " ranks");
      model.engine.step(model.sgd(), 0);
    }
    if (is_sharded) model.expect_weights(-5 * (ranks - 1));
    if (self.rank != ranks - 1) return;
    const int64_t data = (1 + is_sharded) * 2 * 4096 * sizeof(float);
    cost = {self.communicator->posted - posted, self.communicator->bytes - bytes - data,
            self.transport->bytes() - plan->arena_bytes - plan->shard_bytes};
  });
  return cost;
}

void check_costs(Role role) {
  std::vector<Cost> costs;
  for (const int ranks : kSizes) {
    const Cost cost = costs.emplace_back(cost_of_a_steady_step(role, ranks));
    std::printf("%s, %d ranks: %ld collectives, %ld bytes of reports, %ld bytes of staging\n",
                role == Role::kSharded ? "sharded" : "replicated", ranks, cost.collectives,
                cost.bytes_sent, cost.bytes_held);
    CHECK(cost.collectives == costs[0].collectives && cost.bytes_sent == costs[0].bytes_sent &&
              cost.bytes_held == costs[0].bytes_held,
          "the cost grew at ", ranks, " ranks");
  }
}

// The reference is the board of whole reports.
void check_keys_against_whole_reports(unsigned seed) {
  std::mt19937_64 random(seed);
  const int ranks = 2 + random() % (seed % 2 ? 3 : 200);
  const uint64_t values[] = {0, 1, kValueMask, random() & kValueMask, random() & kValueMask};
  const uint64_t usual = values[random() % 5];
  const uint64_t rarity = 1 + random() % ranks;
  std::vector<uint64_t> words(ranks), keys(kKeysPerWord);
  for (int rank = 0; rank < ranks; ++rank) {
    words[rank] = random() % rarity ? usual : values[random() % 5];
    for (int key = 0; key < kKeysPerWord; ++key) {
      const auto ours = static_cast<int64_t>(key_at({&words[rank], 1, {}, rank, nullptr}, key));
      keys[key] = std::max<int64_t>(keys[key], ours);
    }
  }
  const Difference want = difference_in({words.data(), ranks, 1}, 0);
  const Difference got = difference_in({keys.data(), 1, 0, true}, 0);
  CHECK((got.rank == 0) == (want.rank == 0), "seed ", seed);
  if (want.rank == 0) return;
  CHECK(got.first_rank == want.first_rank && got.first_value == want.first_value, "seed ", seed);
  CHECK(got.value == words[got.rank] && got.value != 0 && got.value != got.first_value, "seed ",
        seed);
  CHECK(ranks > 3 || got.rank == want.rank, "seed ", seed);
}

template <class Body>
void expect_failure(int ranks, const std::string& words, Body body) {
  on_cpu_ranks(CpuWay::kCollective, even_plan(Role::kSharded, ranks), [&](const CpuRank& self) {
    Model model(self);
    for (int step = 0; step < 3; ++step) {
      model.backward();
      model.engine.step(model.sgd(0), 0);
    }
    expect_error<TrainingError>({words}, [&] { body(model, self.rank); });
  });
}

void check_the_odd_rank_is_named(int ranks) {
  const int odd = ranks - 5;
  expect_failure(ranks, text("'p1' differs between rank 0 and rank ", odd, "."),
                 [&](Model& model, int rank) {
                   model.weights[1][77] = rank == odd;
                   model.engine.step(model.sgd(), 0);
                 });
  expect_failure(ranks, text("rank 0 is averaging gradients while rank ", odd, " is writing"),
                 [&](Model& model, int rank) {
                   rank >= odd ? model.engine.barrier(Operation::kWrite, 0) : model.backward();
                 });
  expect_failure(ranks, "lr differs between rank 0 and rank 1.",
                 [](Model& model, int rank) { model.engine.step(model.sgd(1 + rank), 0); });
}

// Each parameter but the last has a gradient on one rank, and their flags fill several words.
void check_gradients_that_one_rank_has(int ranks) {
  constexpr int kParameters = 131;
  const auto plan = plan_of(std::vector<int64_t>(kParameters, 1), Role::kReplicated, ranks, 9000);
  on_cpu_ranks(CpuWay::kCollective, plan, [&](const CpuRank& self) {
    Model model(self);
    for (int pass = 0; pass < 4; ++pass) {
      std::vector<int> want;
      model.engine.begin_backward(Overlap::kReduce, {}, {});
      for (int index = 0; index < kParameters - 1; ++index) {
        if ((index + pass) % ranks != self.rank) {
          want.push_back(index);
        } else {
          model.engine.mark_ready(index, Gradient::kDense, Model::bytes_of(model.gradients[index]),
                                  0);
        }
      }
      std::vector<int> got = model.engine.finish_backward(0);
      std::sort(got.begin(), got.end());
      CHECK(got == want, got.size(), " were used elsewhere, not ", want.size());
    }
  });
}

// Bucket 0 fills first on every rank but one, which is enough to hold it back.
void check_the_order_follows_the_latest_rank(int ranks) {
  const auto plan = plan_of({64, 64, 64}, Role::kReplicated, ranks, 1);
  on_cpu_ranks(CpuWay::kCollective, plan, [&](const CpuRank& self) {
    Model model(self);
    model.engine.begin_backward(Overlap::kReduce, {}, {});
    for (const int bucket : self.rank == ranks - 3 ? std::vector{1, 2, 0} : std::vector{0, 1, 2}) {
      const int index = plan->buckets[bucket].parameters[0];
      model.engine.mark_ready(index, Gradient::kDense, Model::bytes_of(model.gradients[index]), 0);
    }
    model.engine.finish_backward(0);
    CHECK(&model.engine.bucket_at(0) == &plan->buckets[1], "on rank ", self.rank);
  });
}

}  // namespace
}  // namespace fastdp::test

int main() {
  using namespace fastdp;
  using namespace fastdp::test;
  for (unsigned seed = 0; seed < 5000; ++seed) check_keys_against_whole_reports(seed);
  for (const Role role : {Role::kReplicated, Role::kSharded}) check_costs(role);
  for (const int ranks : {16, 64}) {
    check_the_odd_rank_is_named(ranks);
    check_gradients_that_one_rank_has(ranks);
    check_the_order_follows_the_latest_rank(ranks);
  }
}
