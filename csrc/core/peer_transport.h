// The transport for ranks that map each other's memory. Packing stores into the owner's inbox, and
// the update sums the inbox and stores into every replica.
//
//   a bucket in an owner's inbox   | from rank 0 | from rank 1 | ... |    one shard's size each
//
// Ranks synchronise through four counters in shared memory, which only increase. All ranks make the
// same calls, so they count alike.
//
//   begin    I have begun this operation, my report is written, and I have finished reading the
//            last reduction's gradients. Nobody writes an inbox until all have begun.
//   arrived  My writes to the inboxes are done. Nobody reads an inbox until all have arrived.
//   open     I am done with the weights. Nobody stores into a replica until all have opened.
//   done     My stores are visible. Nobody uses the weights until all are done.
#pragma once

#include <memory>
#include <vector>

#include "core/transport.h"

namespace fastdp {

enum class Counter { kBegin, kArrived, kOpen, kDone };
inline constexpr int kCounters = 4;

// What a rank that is behind on `counter` has yet to do, for messages.
const char* awaited_action(Counter counter);

// Every rank's memory as mapped here, by rank. `states` needs only our own entry.
struct PeerArenas {
  // `share(bytes)` is collective: it allocates zeroed memory and returns every rank's.
  static PeerArenas make(const Plan& plan,
                         const std::function<std::vector<Buffer>(int64_t)>& share);

  std::vector<Buffer> weights, inboxes, states, reports;
};

// The protocol. A subclass supplies the counters and the kernel that stores into the replicas.
class PeerTransport : public Transport {
 public:
  const Buffer& weights() const override { return arenas_.weights[rank_]; }
  const Buffer& state() const override { return arenas_.states[rank_]; }
  uint64_t* report() override { return report_of(rank_, begun_ + 1); }
  void open(uint64_t, int64_t words, Receiver receive) override { exchange(words, receive); }
  void exchange(int64_t words, Receiver receive) override;
  void broadcast(char* data, int64_t bytes) override;
  Outbox outbox(const Bucket& bucket, int owner) override;
  void scatter(const Bucket& bucket) override;
  void complete(const Bucket& bucket) override;
  void gather_gradients(const Bucket&) override {}
  Sources gradient(const Bucket& bucket, int owner) override;
  void update(const std::vector<UpdateBatch>& batches,
              const std::vector<const Bucket*>& buckets) override;

 protected:
  PeerTransport(std::shared_ptr<Device> device, const Plan& plan, int rank, PeerArenas arenas);

  // Sets our counter, releasing the device's work so far.
  virtual void signal(Counter counter, uint64_t value) = 0;
  // The device's later work waits until every rank's counter has reached `value`, and acquires.
  virtual void await(Counter counter, uint64_t value) = 0;
  // Signals and awaits kOpen, runs the batches into all replicas, then signals and awaits kDone.
  // There may be no batch: this rank may own none of the elements.
  virtual void update_replicas(const std::vector<const UpdateBatch*>& batches,
                               const Replicas& replicas, uint64_t value) = 0;

  const PeerArenas& arenas() const { return arenas_; }
  // Names the current reduction: it is the same on every rank from its last complete() to the next.
  uint64_t round() const { return arrived_; }

 private:
  uint64_t* report_of(int rank, uint64_t operation) const;
  char* slot(const Bucket& bucket, int owner, int sender) const;
  Sources inbox(const Bucket& bucket, int owner) const;
  void begin();

  std::shared_ptr<Device> device_;
  int rank_;
  int ranks_;
  int64_t report_bytes_;
  PeerArenas arenas_;
  Buffer board_;
  Buffer replica_offsets_;  // from our weights to each other rank's, in rank order
  uint64_t begun_ = 0, arrived_ = 0, updated_ = 0;
  uint64_t all_arrived_ = 0;  // the highest kArrived awaited
};

}  // namespace fastdp
