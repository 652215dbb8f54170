// How gradients reach their owners and weights reach every replica.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "core/device.h"
#include "core/group.h"
#include "core/plan.h"

namespace fastdp {

// Where this rank packs its part of one owner's shard.
struct Outbox {
  char* data;
  float scale;
  // Whether it still holds a share of the last reduction's sum. Adding to every such outbox, and
  // overwriting the rest, accumulates.
  bool holds_previous;
};

// What a transport offers if one rank can read the others' shards while they do something else.
class OneSided {
 public:
  virtual ~OneSided() = default;
  virtual const Buffer& state_of(int rank) const = 0;
  // Offers this reduction's sums of squares of our shards, one per parameter. With `weights`, as
  // many more follow for the weights.
  virtual void publish_squares(const double* sums, bool weights) = 0;
  // False if `owner` has not published by the deadline.
  virtual bool fetch_squares(int owner, double* sums, bool weights,
                             std::chrono::steady_clock::time_point deadline) = 0;
};

// Every operation starts with a report of at least this many words: see agreement.h.
inline constexpr int64_t kHeaderWords = 48;

// Takes every rank's report, of which the first `words` words have arrived.
using Receiver = std::function<void(const Board& board, int64_t words)>;

// Calls marked collective must come in the same order on every rank. All take effect in the order
// of the device's work. One reduction is: open; then pack, scatter and complete for each bucket.
//
// open, exchange, broadcast and scatter may only queue their transfer. Whatever is queued leaves in
// one launch, so a check costs no launch of its own if it is queued beside a bucket.
class Transport {
 public:
  virtual ~Transport() = default;

  // This rank's replica of the sharded weights, and its shard of their state.
  virtual const Buffer& weights() const = 0;
  virtual const Buffer& state() const = 0;
  // The arena in which replicated buckets hold their whole average after a reduction, if they do.
  virtual const Buffer* averages() const { return nullptr; }
  virtual OneSided* one_sided() { return nullptr; }

  // Room for report_capacity(plan) words, which the next exchange sends.
  virtual uint64_t* report() = 0;
  // Collective: the first exchange of the operation with this hash. It pairs up with any other
  // operation's, in which case `receive` gets only the headers, and must throw.
  virtual void open(uint64_t operation, int64_t words, Receiver receive) = 0;
  // Collective. At most one may be under way.
  virtual void exchange(int64_t words, Receiver receive) = 0;
  // Collective: rank 0's bytes replace the others'.
  virtual void broadcast(char* data, int64_t bytes) = 0;

  // Starts what is queued.
  virtual void launch() {}
  // Also waits for all that has started, except for the latest `spared` launches.
  virtual void wait([[maybe_unused]] size_t spared = 0) {}

  virtual Outbox outbox(const Bucket& bucket, int owner) = 0;
  // Collective: the bucket is packed and may leave.
  virtual void scatter(const Bucket& bucket) = 0;
  // Collective: makes gradient() good for our shard, or for all of a replicated bucket.
  virtual void complete(const Bucket& bucket) = 0;
  // Collective unless one-sided: makes gradient() good for all of a sharded bucket.
  virtual void gather_gradients(const Bucket& bucket) = 0;
  // The average over ranks, from the start of `owner`'s shard. Good until the next reduction.
  virtual Sources gradient(const Bucket& bucket, int owner) = 0;

  // Collective: runs the batches, and starts one launch that brings the sharded `buckets` to every
  // replica.
  virtual void update(const std::vector<UpdateBatch>& batches,
                      const std::vector<const Bucket*>& buckets) = 0;
  // True if update throws ReplicasDiffer rather than overwrite a replica that is unlike ours.
  virtual bool compares_replicas() const { return false; }

  // This rank cannot go on. Releases the others from their waits, with the reason if possible.
  virtual void abandon(const std::string& reason) noexcept = 0;
};

struct ReplicasDiffer : TrainingError {
  ReplicasDiffer(int parameter, int rank)
      : TrainingError("replicas differ"), parameter(parameter), rank(rank) {}
  int parameter;
  int rank;
};

// At least a header and two words per parameter. The floor keeps small models' broadcasts to few
// exchanges.
inline int64_t report_capacity(const Plan& plan) { return 2 * plan.size() + int64_t{32768}; }

}  // namespace fastdp
