// The simulation's settings and counters, and their names for Python.
#include <algorithm>
#include <map>
#include <string>

#include "cuda/simulation/runtime.h"

namespace simulation {

Settings::Settings() {
  const auto from_environment = [](std::string name, std::atomic<int>& setting) {
    std::transform(name.begin(), name.end(), name.begin(), toupper);
    if (const char* value = getenv(("FASTDP_SIMULATED_" + name).c_str())) setting = atoi(value);
  };
#define FASTDP_READ(name, usual) from_environment(#name, name);
  FASTDP_SIMULATION_SETTINGS(FASTDP_READ)
  CHECK(gpus <= kMaxGpus, "the simulation has at most ", kMaxGpus, " GPUs");
}

Settings settings;
Totals totals;
std::atomic<cudaStream_t> capturing_stream{nullptr};
std::atomic<int> live_objects{0};
thread_local int blocking_calls = 0, launches = 0, connections = 0;

// A setting or a total, or null if there is none of that name.
extern "C" std::atomic<int>* simulation_variable(const char* name) {
#define FASTDP_NAME(name, usual) {#name, &settings.name},
  const std::map<std::string, std::atomic<int>*> variables{
      {"blocking_calls", &totals.blocking_calls},
      {"kernel_launches", &totals.kernel_launches},
      {"live_objects", &live_objects},
      {"nccl_launches", &totals.nccl_launches},
      {"nccl_max_ctas", &totals.nccl_max_ctas},
      FASTDP_SIMULATION_SETTINGS(FASTDP_NAME)};
  return variables.count(name) ? variables.at(name) : nullptr;
}

extern "C" void simulation_capture(cudaStream_t stream) { capturing_stream = stream; }

}  // namespace simulation
