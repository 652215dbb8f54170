// How gradients are averaged, and how sharded weights reach every rank.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "core/encoder.h"
#include "core/group.h"

namespace fastdp {

// What a transport offers if one rank can read the others' shards while they do something else.
// The shards change only inside operations that need every rank.
class OneSided {
 public:
  virtual ~OneSided() = default;
  // Says that our shard is complete. Every rank calls it at the same points.
  virtual void publish_shard() = 0;
  // Waits until every rank has published as often as we have.
  virtual void await_shards() = 0;
  virtual const Buffer& shard_of(int rank) const = 0;
  // Offers the published shard's sums of squares, one per parameter. With `weights`, as many more
  // follow for the weights.
  virtual void publish_squares(const double* sums, bool weights) = 0;
  // False if `owner` has not published by the deadline.
  virtual bool fetch_squares(int owner, double* sums, bool weights,
                             std::chrono::steady_clock::time_point deadline) = 0;
};

// Every operation starts with a report of at least this many words: see agreement.h.
inline constexpr int64_t kHeaderWords = 48;

// Takes the ranks' reports, of which the first `words` words have arrived. A transport may have
// folded them into a single row.
struct Receiver {
  std::function<void(const Board& board, int64_t words)> take;
  Flags flags = {};
  bool wants_sums = false;  // the words are doubles, and folding them adds them up

  void operator()(const Board& board, int64_t words) const { take(board, words); }
};

// Calls marked collective must come in the same order on every rank. All take effect in the order
// of the device's work, and their results are there after wait().
//
// open and exchange may only queue their report. It then leaves in one launch with the next data,
// so a check costs no launch of its own.
class Transport {
 public:
  virtual ~Transport() = default;

  // The device memory that this rank holds.
  virtual int64_t bytes() const = 0;
  // This rank's shard of the sharded buckets' means. A forked child must not read it.
  virtual const Buffer& shard() const = 0;
  // The arena in which replicated buckets are averaged and keep their means, if there is one. If
  // not, exchange does not queue, and calls its receiver before it returns.
  virtual const Buffer* averages() const { return nullptr; }
  // Writes a parameter's mean from that arena, if its bucket is encoded.
  virtual void decode_average(const Bucket&, int /*parameter*/, char* /*to*/) {}
  // Whether `reduce`, given no operands, adds up a plain replicated bucket as it lies in that
  // arena. The caller then packs the gradients, divided by the number of ranks, and unpacks their
  // means.
  virtual bool adds_in_place() const { return false; }
  virtual OneSided* one_sided() { return nullptr; }
  // Null unless some bucket is encoded.
  virtual Encoder* encoder() = 0;

  // Where to write the words that the next open or exchange sends. Those of one launch may add up
  // to report_capacity(plan).
  virtual uint64_t* report() = 0;
  // Collective: the first exchange of the operation with this hash. It pairs up with any other
  // operation's, in which case `receive` gets only the headers, and must throw.
  virtual void open(uint64_t operation, int64_t words, Receiver receive) = 0;
  // Collective. Besides the opening, those of at most one launch may be under way.
  virtual void exchange(int64_t words, Receiver receive) = 0;
  // Collective: rank 0's bytes replace the others'.
  virtual void broadcast(char* data, int64_t bytes) = 0;

  // Collective: averages all of a bucket's parameters. A replicated mean goes to Operand::to, which
  // may be Operand::from. A sharded one goes to shard(), and `from` is not read after this call.
  virtual void reduce(const Bucket& bucket, const std::vector<Operand>& operands) = 0;
  // Collective: what the other ranks fill in for their pieces of these sharded parameters goes to
  // Operand::to. `fill` is not called after this call. A gather that `is_left_running` must reach
  // the other ranks with no further call on this one.
  virtual void gather(const Bucket& bucket, const std::vector<Operand>& operands, const Fill& fill,
                      bool is_left_running) = 0;
  // The same for the weights of a bucket that encodes_changes(). See Encoder::encode_changes.
  virtual void gather_changes(const Bucket& bucket, const std::vector<Operand>& operands,
                              const Fill& fill, bool is_left_running) = 0;
  // Starts what is queued, and waits for all but the latest `spared` reductions and gathers.
  virtual void wait([[maybe_unused]] size_t spared = 0) {}

  // This rank cannot go on. Releases the others from their waits, with the reason if possible.
  virtual void abandon(const std::string& reason) noexcept = 0;
};

// A header, two words per parameter, and what a backward pass shares besides.
inline int64_t report_capacity(const Plan& plan) {
  return kHeaderWords + 2 * plan.size() + plan.buckets.size() + 2;
}

}  // namespace fastdp
