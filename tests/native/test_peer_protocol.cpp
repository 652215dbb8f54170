// The peer protocol under ThreadSanitizer, with each rank delayed at each edge in turn.
// Given a counter's number, its wait is left out, and the run must fail.
#include <optional>
#include <string>

#include "native/scenario.h"
#include "native/thread_ranks.h"

namespace fastdp::test {
namespace {

enum class Edge { kBeforeSignal, kAfterSignal, kAfterAwait };

struct Fault {
  int slow_rank;
  Counter counter;
  Edge edge;
  std::optional<Counter> ignored;
};

class FaultyTransport final : public cpu::SharedMemoryTransport {
 public:
  FaultyTransport(std::shared_ptr<cpu::CpuDevice> device, const Plan& plan, int rank, Memory memory,
                  Fault fault)
      : SharedMemoryTransport(device, plan, group_for_thread(rank, plan.ranks), memory),
        rank_(rank),
        fault_(fault) {}

 private:
  void signal(Counter counter, uint64_t value) override {
    delay(counter, Edge::kBeforeSignal);
    SharedMemoryTransport::signal(counter, value);
    delay(counter, Edge::kAfterSignal);
  }

  void await(Counter counter, uint64_t value) override {
    if (counter != fault_.ignored) SharedMemoryTransport::await(counter, value);
    delay(counter, Edge::kAfterAwait);
  }

  void delay(Counter counter, Edge edge) const {
    if (rank_ == fault_.slow_rank && counter == fault_.counter && edge == fault_.edge) {
      std::this_thread::sleep_for(std::chrono::microseconds(500));
    }
  }

  int rank_;
  Fault fault_;
};

void train(int ranks, Overlap overlap, Fault fault) {
  const auto plan = scenario_plan(ranks);
  const auto memory = memory_for_threads(*plan);
  on_each_rank(ranks, [&](int rank) {
    // The sanitizer cannot see the other kernels' stores past the cache.
    const auto device = std::make_shared<cpu::CpuDevice>(cpu::kPortable);
    const auto transport = std::make_shared<FaultyTransport>(device, *plan, rank, memory, fault);
    try {
      Scenario(plan, device, transport, rank).run(overlap);
    } catch (const TrainingError& error) {
      CHECK(false, error.what());  // without a wait, a rank may read a report that is not there yet
    }
  });
}

}  // namespace
}  // namespace fastdp::test

int main(int argc, char** argv) {
  using namespace fastdp;
  using test::Edge;
  std::optional<Counter> ignored;
  if (argc > 1) ignored = static_cast<Counter>(std::stoi(argv[1]));
  constexpr int kRanks = 3;
  for (const Overlap overlap : {Overlap::kReduce, Overlap::kUpdate}) {
    for (int slow = 0; slow < kRanks; ++slow) {
      for (int counter = 0; counter < kCounters; ++counter) {
        for (const Edge edge : {Edge::kBeforeSignal, Edge::kAfterSignal, Edge::kAfterAwait}) {
          test::train(kRanks, overlap, {slow, static_cast<Counter>(counter), edge, ignored});
        }
      }
    }
  }
}
