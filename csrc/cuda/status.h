// How kernels and the host tell each other of a failure without waiting for each other.
#pragma once

#include <cstdint>

#include "core/device.h"

namespace fastdp::cuda {

// What a kernel found wrong.
enum class Fault : uint32_t {
  kNone,
  kDiffer,  // two ranks' reports
  kGone,    // a rank that we wait for will never come
  kLate,    // it has not come within the timeout
};

// In host memory that the GPU maps. Each field is written by one side only, since atomic
// read-modify-write does not cross PCIe. None is ever reset.
struct Status {
  uint32_t stop;          // host: give up
  uint32_t fault;         // GPU: released after the two fields below
  uint64_t explanation;   // which Explain turns `difference` into a message
  Difference difference;  // of a barrier: the Counter, our rank, the rank awaited, 0, the Fault
  uint64_t marker;        // GPU: how many launches of NCCL the stream has got past
};

// Every kernel takes this. Reading host memory from every block would cost more than an update, so
// kernels that wait for other ranks copy `stop` to `halted`, and the rest look only there.
struct StopFlags {
  uint32_t* halted;  // in device memory. Once it is set, every kernel does nothing.
  Status* status;
};

// The `peer` transport's counters, as one rank's kernels see them.
struct Barrier {
  // counters[r][counter * ranks + s] is rank s's counter, kept in rank r's memory: so a rank
  // signals with remote stores and spins on local loads.
  uint64_t* const* counters;
  const uint32_t* gone;  // mapped host memory: by rank, set if it will never signal again
  int rank;
  int ranks;
  uint64_t value;
  int64_t timeout_ns;
  uint64_t explanation;
};

}  // namespace fastdp::cuda
