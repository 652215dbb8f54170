// What the stand-in for NCCL does on a stream: the data movement and arithmetic of its calls.
#pragma once

#include <vector>

#include "cuda/simulation/network.h"

namespace simulation {

enum class Kind { kAllReduce, kReduceScatter, kReduce, kAllGather, kBroadcast, kSend, kReceive };

// `type` and `reduction` are the values of ncclDataType_t and ncclRedOp_t.
struct Call {
  Kind kind;
  const void* from;
  void* to;
  size_t count;  // of one rank's part
  int type;
  int reduction;
  int peer;  // or root

  size_t bytes() const;
};

// Whether NCCL takes these arguments, and the stand-in has that type and reduction.
bool is_valid(const Call& call, int ranks, int rank);

// Runs one launch. If the ranks' calls differ, or their grouping does, it waits for an abort. An
// abort leaves garbage in the outputs.
void run(Network& network, std::vector<Call> calls);

}  // namespace simulation
