// What is known of the gradients in one backward pass, and the order in which buckets leave.
#pragma once

#include <vector>

#include "core/agreement.h"
#include "core/work.h"

namespace fastdp {

enum class Overlap {
  kNone,    // buckets leave at the end of backward
  kReduce,  // each leaves when it is full
  kUpdate,  // each leaves, is updated and comes back when it is full
};

// A step under Rule::kOwnStep is given to the engine twice, before and after the caller's work.
enum class Stage { kWhole, kGradientsToOwners, kWeightsToReplicas };

struct Step {
  uint64_t optimizer = 0;  // which one, to compare across ranks
  std::vector<Hyper> groups;
  std::vector<Update> updates;
  std::vector<Setting> settings = {};  // of an optimizer that has no kernel, to compare
  bool compares_all_weights = false;   // and not just the part whose turn it is
  bool leaves_gathering = false;       // see Engine::wait_for_weights
  bool is_local = false;               // some ranks take no part, so nothing is compared or sharded
  Stage stage = Stage::kWhole;
};

struct Reduction {
  struct Entry {
    bool ready = false;
    bool carried = false;  // its last average is added to this one
    Gradient kind = Gradient::kNone;
    char* gradient = nullptr;
    int update = -1;  // its index in step.updates
  };

  Overlap overlap;
  Step step;                     // for Overlap::kUpdate
  std::vector<Entry> entries;    // by parameter
  std::vector<int> missing;      // by bucket: how many parameters are not ready
  std::vector<uint64_t> filled;  // by bucket: how many parameters were ready when it filled up
  int ready = 0;
  int sent = 0, completed = 0;                 // positions in the order of leaving
  std::vector<Stream> streams;                 // on which gradients were made
  std::vector<std::vector<uint64_t>> reports;  // every rank's latest, if this rank needs them
  std::vector<int> used_elsewhere;
};

}  // namespace fastdp
