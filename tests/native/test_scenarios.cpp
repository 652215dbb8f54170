// The scenario on CPUs under ThreadSanitizer, for each transport, sharding, overlap and
// compression.
#include "native/scenario.h"
#include "native/thread_ranks.h"

int main() {
  using namespace fastdp;
  using namespace fastdp::test;
  const std::pair<int, Compression> cases[] = {{2, Compression::kNone},
                                               {3, Compression::kNone},
                                               {8, Compression::kNone},
                                               {2, Compression::kFloat16},
                                               {4, Compression::kBFloat16}};
  for (const CpuWay way : kCpuWays) {
    for (const Sharding sharding : {Sharding::kNone, Sharding::kMixed, Sharding::kAll}) {
      for (const auto& [ranks, compression] : cases) {
        for (const Overlap overlap : {Overlap::kNone, Overlap::kReduce, Overlap::kUpdate}) {
          const auto train = [&](const CpuRank& self) {
            const bool mixes = overlap == Overlap::kNone && self.rank == 1;
            Scenario(self.plan, self.device, self.transport, self.rank)
                .run(mixes ? Overlap::kReduce : overlap);
          };
          // The sanitizer cannot see the other kernels' stores past the cache.
          on_cpu_ranks(way, scenario_plan(ranks, sharding, compression), train, cpu::kPortable);
        }
      }
    }
  }
}
