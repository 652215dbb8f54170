// What is known of the gradients in one backward pass, and the order in which buckets leave.
#pragma once

#include <vector>

#include "core/agreement.h"
#include "core/update.h"

namespace fastdp {

// Ranks may mix the first two. On the CPU's `peer` transport a bucket holds up its rank until it
// has been summed, so there kReduce gains no time. It lets sharded gradients be freed early.
enum class Overlap {
  kNone,    // buckets leave at the end of backward
  kReduce,  // each leaves when it is full
  kUpdate,  // each leaves, is updated and comes back when it is full
};

struct Step {
  uint64_t optimizer = 0;  // which one, to compare across ranks
  std::vector<Hyper> groups;
  std::vector<Update> updates;
  std::vector<Setting> settings = {};  // of an optimizer that has no kernel, to compare
  bool leaves_gathering = false;       // see Engine::wait_for_weights
  // This rank abstains from the comparison of settings, step counts, pending factors and weights.
  // It must still update the same parameters as the others.
  bool is_unchecked = false;
  // And not just the part whose turn it is. Pass it on every rank or on none.
  bool compares_all_weights = false;
};

struct Reduction {
  struct Entry {
    bool ready = false;
    bool carried = false;  // its last mean is added to this one
    bool used = false;     // by any rank, once the reports on it have been read
    Gradient kind = Gradient::kNone;
    char* gradient = nullptr;
    Stream stream = 0;       // on which it was made
    bool is_packed = false;  // by the caller: see Engine::Packing
    char* room = nullptr;    // takes the mean if there is no gradient
    int update = -1;         // its index in step.updates

    char* mean() const { return gradient ? gradient : room; }
  };

  Overlap overlap;
  Step step;                     // for Overlap::kUpdate
  std::vector<Entry> entries;    // by parameter
  std::vector<int> missing;      // by bucket: how many parameters are not ready
  std::vector<uint64_t> filled;  // by bucket: how many parameters were ready when it filled up
  int ready = 0;
  int sent = 0, completed = 0;  // positions in the order of leaving
  // The caller may free the gradients of the sharded buckets before this position. On a GPU the
  // streams that made them already wait for our last read.
  int released = 0;
  std::vector<Stream> streams;                 // on which gradients were made
  std::vector<std::vector<uint64_t>> reports;  // every rank's latest, if this rank needs them
  std::vector<int> used_elsewhere;
};

}  // namespace fastdp
