// What the native benchmarks share: options, input data and timing in turns.
#pragma once

#include <algorithm>
#include <charconv>
#include <chrono>
#include <cstdio>
#include <functional>
#include <map>
#include <random>
#include <string>
#include <vector>

#include "core/device.h"
#include "cpu/cpu_device.h"
#include "cuda/backend.h"

namespace fastdp::bench {

struct Option {
  int64_t value;
  int64_t least;
  const char* meaning;
};
using Options = std::map<std::string, Option>;

// Every option is `--name NUMBER`. Exits with the usage on anything else.
inline Options parse(int argc, char** argv, Options options) {
  const Options defaults = options;
  for (int i = 1; i < argc; i += 2) {
    const std::string name = argv[i], given = i + 1 < argc ? argv[i + 1] : "";
    if (const auto option = options.find(name); option != options.end()) {
      const char* end = given.data() + given.size();
      const auto [stop, error] = std::from_chars(given.data(), end, option->second.value);
      if (error == std::errc{} && stop == end && option->second.value >= option->second.least) {
        continue;
      }
    }
    if (name != "--help") std::fprintf(stderr, "cannot use '%s %s'\n", argv[i], given.c_str());
    for (const auto& [known, option] : defaults) {
      std::fprintf(stderr, "  %-12s N  %s (default %ld, at least %ld)\n", known.c_str(),
                   option.meaning, option.value, option.least);
    }
    std::exit(name == "--help" ? 0 : 2);
  }
  return options;
}

// Arrays that lie a large power of two apart evict each other from some CPUs' first cache.
inline Options kernel_options(int64_t least_elements) {
  return {{"--elements", {26'000'000, least_elements, "in each array"}},
          {"--gpu", {-1, -1, "which GPU, or -1 for one CPU thread"}},
          {"--rounds", {21, 1, "timed turns"}}};
}

template <class Body>
int report_errors(Body body) {
  try {
    body();
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 1;
  }
}

// A CPU with one thread if `gpu` is negative.
inline std::shared_ptr<Device> make_device(int gpu, const Group& group) {
  return gpu < 0 ? std::make_shared<cpu::CpuDevice>() : cuda::make_device(gpu, group);
}

inline std::string name_of(int gpu) {
  return gpu < 0 ? text("CPU (", cpu::chosen_kernels().name, ")") : text("GPU ", gpu);
}

// Values near 1, in any of the three types: zeros and denormals would take a different time.
inline void fill(Device& device, const Buffer& buffer, unsigned seed) {
  std::mt19937 random(seed);
  std::vector<uint16_t> halves(std::min<int64_t>(buffer.bytes / 2, 1 << 14));
  for (uint16_t& half : halves) half = 0x3f00 | random() % 0x100;
  int64_t done = 2 * halves.size();
  device.upload(buffer.at(0), halves.data(), done);
  for (; done < buffer.bytes; done *= 2) {
    device.copy(buffer.at(done), buffer.at(0), std::min(done, buffer.bytes - done));
  }
}

struct Timing {
  double low, median, high;  // quartiles, in seconds
};

// Runs each job `repeats` times in a row, once to warm up and then in `rounds` timed turns.
inline std::vector<Timing> time_in_turns(Device& device,
                                         const std::vector<std::function<void()>>& jobs, int rounds,
                                         int64_t repeats) {
  std::vector<std::vector<double>> seconds(jobs.size());
  for (int round = -1; round < rounds; ++round) {
    for (size_t job = 0; job < jobs.size(); ++job) {
      const auto start = std::chrono::steady_clock::now();
      for (int64_t i = 0; i < repeats; ++i) jobs[job]();
      device.finish();
      const Seconds taken = std::chrono::steady_clock::now() - start;
      if (round >= 0) seconds[job].push_back(taken.count() / repeats);
    }
  }
  std::vector<Timing> timings;
  for (std::vector<double>& row : seconds) {
    std::sort(row.begin(), row.end());
    timings.push_back({row[rounds / 4], row[rounds / 2], row[3 * rounds / 4]});
  }
  return timings;
}

}  // namespace fastdp::bench
