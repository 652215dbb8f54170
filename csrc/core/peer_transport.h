// The transport for ranks that map each other's memory. Data moves in rounds, a chunk at a time,
// through two staging slots on each rank, which take turns. A round is: write, meet, read.
//
//   scatter   each rank packs into the owners' slots   | from rank 0 | from rank 1 | ... |
//             and each owner sums its slot, taking its own term straight from its gradient
//   gather    each owner writes its part into its own slot, and the others copy it from there
//
// An allreduce is one of each. Ranks meet through counters in shared memory, which only increase.
// All ranks make the same calls, so they count alike.
//
//   reported   My report is written, and I have read the last one.
//   staged     My writes for this round are done, and so are my reads of the last round.
//   published  My shard is complete. Only a rank that reads the others' shards waits for this.
//
// So whoever has met the others in round n may read its slots, and write those of round n + 1.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "core/transport.h"

namespace fastdp {

enum class Counter { kReported, kStaged, kPublished };
inline constexpr int kCounters = 3;

// What a rank that is behind on `counter` has yet to do, for messages.
const char* awaited_action(Counter counter);

// Collective: allocates zeroed memory and returns every rank's, as mapped here.
using ShareMemory = std::function<std::vector<Buffer>(int64_t bytes)>;

struct PeerMemory {
  // `chunk_bytes` is the size of chunk that suits the device, and must be the same on every rank.
  static PeerMemory make(const Plan& plan, int64_t chunk_bytes, const ShareMemory& share);

  int64_t part_bytes;
  std::vector<Buffer> staging;  // by rank: two slots, then two reports
};

// The protocol. A subclass supplies the counters.
class PeerTransport : public Transport {
 public:
  int64_t bytes() const override;
  const Buffer& shard() const override { return shard_; }
  uint64_t* report() override { return report_of(rank_, reports_ + 1); }
  void open(uint64_t, int64_t words, Receiver receive) override { exchange(words, receive); }
  void exchange(int64_t words, Receiver receive) override;
  void broadcast(char* data, int64_t bytes) override;
  void reduce(const Bucket& bucket, const std::vector<Operand>& operands) override;
  void gather(const Bucket& bucket, const std::vector<Operand>& operands, const Fill& fill,
              bool is_left_running) override;
  void gather_changes(const Bucket& bucket, const std::vector<Operand>& operands, const Fill& fill,
                      bool is_left_running) override;
  Encoder* encoder() override { return encoder_ ? &*encoder_ : nullptr; }

 protected:
  PeerTransport(std::shared_ptr<Device> device, const Plan& plan, int rank, PeerMemory memory,
                Buffer shard);

  // Sets our counter, releasing the device's work so far. The device's later work then waits until
  // every rank's counter has reached `value`, and acquires.
  virtual void meet(Counter counter, uint64_t value) = 0;

 private:
  uint64_t* report_of(int rank, uint64_t number) const;
  char* slot_of(int rank, uint64_t round) const;
  char* part_of(int rank, uint64_t round, int writer) const;
  void scatter(const Bucket& bucket, const Chunk& chunk);
  Sources mean_of(const Bucket& bucket, const Segment& segment) const;
  void collect_means(const Bucket& bucket, const Chunk& chunk);
  void reduce_encoded(const Bucket& bucket, const Chunk& chunk);
  Encoder::PartOf gathered_parts() const;

  std::shared_ptr<Device> device_;
  int rank_;
  int ranks_;
  int64_t report_bytes_, slot_bytes_;
  PeerMemory memory_;
  Buffer shard_, board_;
  std::optional<Encoder> encoder_;
  uint64_t reports_ = 0, rounds_ = 0;  // so far
};

}  // namespace fastdp
