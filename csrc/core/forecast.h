// Lets an operation's header share a launch with its first data, without losing the guarantee that
// ranks which are out of step pair up once.
//
// A collective library needs every rank to launch the same transfers. Ranks that have agreed so far
// have the same history, so they forecast the same first launch for the next operation. A rank
// whose operation is another one makes the forecast launch anyway, with its header and dummy data.
#pragma once

#include <algorithm>
#include <cstdint>
#include <unordered_map>
#include <vector>

#include "core/dtype.h"

namespace fastdp {

enum class Collective {
  kMaximum,
  kTotal,
  kReduceScatter,
  kAllReduce,
  kAllGather,
  kBroadcast,
  // These two are among a subgroup. Every rank is in one of the same size, and all start together.
  kAllToAll,  // a part to send to each member, and then one to receive from each but oneself
  kSubgroupGather,
};

// Equally spaced ranks, of which this one has the index `own`.
struct Subgroup {
  int first = 0, stride = 0, size = 0, own = 0;
};

struct TransferShape {
  Collective collective;
  DType dtype;
  int64_t bytes;
  Subgroup subgroup = {};

  bool operator==(const TransferShape& other) const {
    return collective == other.collective && dtype == other.dtype && bytes == other.bytes &&
           subgroup.stride == other.subgroup.stride && subgroup.size == other.subgroup.size;
  }
};

// An operation's first launch. Its first transfer carries the headers.
struct Opening {
  uint64_t operation = 0;     // a hash of what it is and what it works on
  int64_t trailer_words = 0;  // of each rank, if the reports are a trailer
  std::vector<TransferShape> transfers;

  bool operator==(const Opening& other) const {
    return operation == other.operation && trailer_words == other.trailer_words &&
           transfers == other.transfers;
  }
};

class Forecast {
 public:
  // What followed the latest operation before, or null if that has varied too much.
  const Opening* next() const {
    const auto found = successors_.find(latest_);
    return found != successors_.end() && found->second.is_trusted() ? &found->second.opening
                                                                    : nullptr;
  }

  void record(const Opening& opening) {
    if (successors_.size() > kMaxOperations) successors_.clear();
    Successor& successor = successors_[latest_];
    if (!(successor.opening == opening)) {
      // A wrong forecast wastes a launch, so each one makes the next wait longer.
      const int needed = successor.repeats_needed * (successor.is_trusted() ? 2 : 1);
      successor = {opening, 0, std::min(needed, kMostRepeatsNeeded)};
    }
    successor.repeats = std::min(successor.repeats + 1, kMostRepeatsNeeded);
    latest_ = opening.operation;
  }

 private:
  static constexpr size_t kMaxOperations = 1024;
  static constexpr int kMostRepeatsNeeded = 64;

  struct Successor {
    Opening opening;
    int repeats = 0;
    int repeats_needed = 1;

    bool is_trusted() const { return repeats >= repeats_needed; }
  };

  uint64_t latest_ = 0;
  std::unordered_map<uint64_t, Successor> successors_;
};

}  // namespace fastdp
