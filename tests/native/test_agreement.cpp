// What the ranks notice about each other: drift is reported, and what would hang is an error.
#include "native/model.h"

namespace fastdp::test {
namespace {

constexpr int kRanks = 3;

template <class Body>
void with_models(CpuWay way, Role role, Body body) {
  auto specs = plan_of({50000, 64, 7}, role, kRanks)->parameters;
  specs.push_back({"frozen", 100, DType::kFloat32, Role::kWatched});
  specs.push_back({"own statistics", 100, DType::kFloat32, Role::kWatched, false});
  on_cpu_ranks(way, std::make_shared<Plan>(specs, kRanks, 1 << 20), [&](const CpuRank& self) {
    Model model(self);
    model.weights.back()[0] = self.rank;
    body(model, self.rank);
  });
}

// Two periods of passes must give this description once, or none if it is empty, and average as
// ever.
template <class Before>
void expect_drift(CpuWay way, const std::string& words, Before before) {
  with_models(way, Role::kReplicated, [&](Model& model, int rank) {
    std::vector<std::string> found;
    for (int pass = 0; pass < 2 * Engine::kChecksumPeriod; ++pass) {
      Step step;
      before(model, rank, step);
      model.backward(step);
      CHECK(model.gradients[0].back() == kRanks - 1, "drift stopped the averaging");
      if (std::string drift = model.engine.take_drift(); !drift.empty()) {
        CHECK(pass < Engine::kChecksumPeriod, "found only in pass ", pass);
        found.push_back(drift);
      }
    }
    CHECK(found.size() == !words.empty(), found.size(), " reports; expected '", words, "'");
    CHECK(words.empty() || found[0].find(words) != std::string::npos, found[0]);
  });
}

void check_drift(CpuWay way) {
  const Hyper sgd{Rule::kSgd, 0.1};
  expect_drift(way, "",
               [&](Model& model, int, Step&) { model.engine.note_step({sgd}, {{"a", 1}}, 5); });
  for (const int element : {0, 25000, 49999}) {
    expect_drift(way, "parameter 'p0' differs between rank 0 and rank 2",
                 [&](Model& model, int rank, Step&) { model.weights[0][element] = rank == 2; });
  }
  expect_drift(way, "parameter 'p1' differs", [](Model& model, int rank, Step&) {
    for (int row = 0; row < 8; ++row) model.weights[1][(rank ? 7 - row : row) * 8 + row] = 1;
  });
  expect_drift(way, "parameter 'frozen' differs",
               [](Model& model, int rank, Step&) { model.weights[3][9] = rank; });
  // The cause is named, and not the weights that follow from it.
  expect_drift(way, "lr differs between rank 0 and rank 1", [](Model& model, int rank, Step&) {
    model.engine.note_step({{Rule::kSgd, 0.1 + rank}}, {}, 5);
    std::fill(model.weights[0].begin(), model.weights[0].end(), rank);
  });
  expect_drift(way, "rho differs", [](Model& model, int rank, Step&) {
    model.engine.note_step({}, {{"alpha", 1}}, 5);
    model.engine.note_step({}, {{"rho", rank}, {"alpha", 1}}, 5);
  });
  expect_drift(way, "step counts differ between rank 0 and rank 1",
               [&](Model& model, int rank, Step&) {
                 if (rank == 0) model.engine.note_step({sgd}, {}, 0);
               });

  // A rank that abstains differs from nobody, and does not keep the others from being compared.
  for (const bool others_differ : {false, true}) {
    const std::string words = others_differ ? "differs between rank 1 and rank 2" : "";
    expect_drift(way, words, [&](Model& model, int rank, Step& step) {
      step.is_unchecked = rank == 0;
      if (rank != 0) model.engine.note_step({sgd}, {}, 5);
      model.weights[2][0] = others_differ ? rank : rank == 0;
    });
    expect_drift(way, words, [&](Model& model, int rank, Step&) {
      if (rank == 0) model.engine.bind_weights(std::vector<char*>(model.weights.size()));
      model.weights[2][0] = others_differ ? rank : rank == 0;
    });
  }
}

// After some sound steps, so that a collective transport has a forecast to be wrong about.
template <class Body>
void expect_failure(CpuWay way, const std::string& words, Body body) {
  with_models(way, Role::kSharded, [&](Model& model, int rank) {
    for (int step = 0; step < 4; ++step) {
      model.backward();
      model.engine.step(model.sgd(0), 0);
    }
    expect_error<TrainingError>({words}, [&] { body(model, rank); });
    CHECK(model.weights[1][0] == 0 && model.engine.intact(), "an update ran after: ", words);
    expect_error<TrainingError>({words}, [&] { model.engine.check(); });
  });
}

void check_errors(CpuWay way) {
  expect_failure(way, "rank 0 is averaging gradients while rank 1 is writing",
                 [](Model& model, int rank) {
                   rank == 1 ? model.engine.barrier(Operation::kWrite, 0) : model.backward();
                 });
  expect_failure(way, "different models, optimizers",
                 [](Model& model, int rank) { model.engine.barrier(Operation::kWrite, 0, rank); });
  expect_failure(way, "lr differs between rank 0 and rank 2",
                 [](Model& model, int rank) { model.engine.step(model.sgd(1 + rank / 2), 0); });
  expect_failure(way, "clipped", [](Model& model, int rank) {
    model.pending[1] = rank;
    model.engine.step(model.sgd(), 0);
  });
  // The very next step finds any edit of a small weight, and an edit of all of a large one.
  expect_failure(way, "parameter 'p2' differs", [](Model& model, int rank) {
    model.weights[2][6] = rank;
    model.engine.step(model.sgd(), 0);
  });
  expect_failure(way, "parameter 'p0' differs", [](Model& model, int rank) {
    std::fill(model.weights[0].begin(), model.weights[0].end(), rank);
    model.engine.step(model.sgd(), 0);
  });
  for (const int element : {0, 49999}) {
    expect_failure(way, "parameter 'p0' differs", [&](Model& model, int rank) {
      model.weights[0][element] = rank;
      Step step = model.sgd();
      step.compares_all_weights = true;
      model.engine.step(step, 0);
    });
  }
  expect_failure(way, "parameter 'p0' differs", [](Model& model, int rank) {
    for (int step = 0; step < Engine::kChecksumPeriod; ++step) {
      model.weights[0][777] = rank;
      model.engine.step(model.sgd(0), 0);
    }
  });
  expect_failure(way, "the .grad of 'p1' was edited differently", [](Model& model, int rank) {
    Step step = model.sgd();
    model.gradients[1].assign(64, rank);
    step.updates[1].gradient = Model::bytes_of(model.gradients[1]);
    model.engine.step(step, 0);
  });

  with_models(way, Role::kSharded, [](Model& model, int rank) {
    model.weights[0][49999] = rank;  // the first step compares everything
    expect_error<TrainingError>({"parameter 'p0' differs"},
                                [&] { model.engine.step(model.sgd(), 0); });
  });
  // With one bucket, a collective transport expects the headers inside its allreduce.
  with_models(way, Role::kReplicated, [](Model& model, int rank) {
    for (int pass = 0; pass < 4; ++pass) model.backward();
    model.engine.barrier(Operation::kNewPlan, 0);
    for (int pass = 0; pass < 8; ++pass) model.backward();
    expect_error<TrainingError>(
        {"rank 0 is averaging gradients while rank 2 is taking in a new"},
        [&] { rank == 2 ? model.engine.barrier(Operation::kNewPlan, 0) : model.backward(); });
    CHECK(model.gradients[0][0] == (rank == 2 ? kRanks - 1 : 2 * rank), "a false mean was written");
  });
  with_models(way, Role::kReplicated, [](Model& model, int rank) {
    expect_error<std::exception>({"'p1' has a sparse gradient"}, [&] {
      model.engine.begin_backward(Overlap::kReduce, {}, {});
      if (rank == 1) model.engine.mark_ready(1, Gradient::kSparse, nullptr, 0);
      model.engine.finish_backward(0);
    });
  });
}

void check_empty_plan(CpuWay way) {
  on_cpu_ranks(way, plan_of({}, Role::kSharded, 2), [](const CpuRank& self) {
    Model model(self);
    model.engine.step({0, {}, {}, {{"period", 4}}}, 0);
    expect_error<TrainingError>(
        {"period differs"}, [&] { model.engine.step({0, {}, {}, {{"period", self.rank}}}, 0); });
  });
}

}  // namespace
}  // namespace fastdp::test

int main() {
  using namespace fastdp::test;
  for (const CpuWay way : kCpuWays) {
    check_drift(way);
    check_errors(way);
    check_empty_plan(way);
  }
}
