// Usage: PROGRAM PART. The same sources make the simulated programs and the one for a real GPU.
#include <map>

#include "cuda/background.h"
#include "cuda/gpu_ranks.h"
#include "cuda/tests.h"

#ifdef FASTDP_SIMULATED
#include "cuda/simulation/simulation.h"
#endif

int main(int count, char** arguments) {
  using namespace fastdp::test;
  const std::map<std::string, void (*)()> parts{
      {"kernels", test_kernels},           {"training", test_training},
      {"stream_order", test_stream_order},
#ifdef FASTDP_SIMULATED
      {"failures", test_failures},         {"lifetimes", test_lifetimes},
      {"stream_waits", test_stream_waits},
#endif
  };
  CHECK(count == 2 && parts.count(arguments[1]), "name one part to run, such as kernels");
  skip_without_gpu();
  parts.at(arguments[1])();
#ifdef FASTDP_SIMULATED
  const auto released = [] { return simulation::live_objects == 0; };
  CHECK(fastdp::cuda::poll_for(fastdp::Seconds(30), released), simulation::live_objects, " leaked");
#endif
  std::printf("%s passed on %s\n", arguments[1], kSimulated ? "the simulation" : "a GPU");
}
