// How encoded buckets move over a collective library, which cannot add them.
//
// A chunk goes through stages, each a launch whose arrival starts the next: an all-to-all brings
// the terms to their owners, and an all-gather spreads the result. With several ranks on each of
// several machines, each of those is two. The ranks at one place on all machines form a column:
//
//   exact all-to-all in the machine, sum and encode, all-to-all in the column, sum and encode,
//   gather in the column, gather in the machine
//
// So a machine sends what one rank would, with no more rounding.
#pragma once

#include <memory>
#include <vector>

#include "core/encoder.h"
#include "core/launch_queue.h"

namespace fastdp {

class EncodedCollectives {
 public:
  // `obtain` gives zeroed device memory. `queue` and `shard` must outlive this.
  EncodedCollectives(Device& device, const Plan& plan, int rank, LaunchQueue& queue,
                     const Buffer& shard, const std::function<Buffer(int64_t bytes)>& obtain);

  int64_t bytes() const;
  Encoder& encoder() { return encoder_; }
  // Of a step over all parameters.
  std::vector<Transfer> transfers() const;

  // As Transport's.
  Progress reduce(const Bucket& bucket, const std::vector<Operand>& operands);
  Progress gather_changes(const Bucket& bucket, const std::vector<Operand>& operands,
                          const Fill& fill, bool is_left_running);
  void decode_average(const Bucket& bucket, int parameter, char* to);

 private:
  struct Stage {
    Transfer transfer;
    CodecBatch then;
  };
  struct Slot {
    Buffer memory;
    Progress user = std::make_shared<uint64_t>(0);
  };

  // Parts lie column by column, so that a column's are together.
  int place_of(int owner) const {
    return owner % machine_.size * column_.size + owner / machine_.size;
  }
  Slot& next_slot();
  std::vector<Chunk> chunks_of(const Bucket& bucket, const std::vector<Operand>& operands) const;
  bool has_machines() const { return machine_.size > 1; }
  int64_t slot_bytes(const Bucket& bucket, int64_t part_count) const;
  std::vector<Transfer> scatters(const Bucket& bucket, const Chunk& chunk,
                                 const Buffer& slot) const;
  Stage sum_in_machine(const Bucket& bucket, const Chunk& chunk, const Transfer& transfer,
                       const Encoder::PartOf& to);
  std::vector<Transfer> gathers(const Buffer& parts, int64_t part) const;
  std::vector<Stage> reduce_chunk(const Bucket& bucket, const Chunk& chunk, const Buffer& slot,
                                  const Buffer& means);
  void add_gathers(std::vector<Stage>& stages, const Buffer& parts, int64_t part,
                   CodecBatch then) const;
  void run(std::shared_ptr<const std::vector<Stage>> stages, size_t next, const Progress& progress);

  Device& device_;
  Plan plan_;
  int rank_;
  LaunchQueue& queue_;
  const Buffer& shard_;
  Subgroup machine_, column_;  // with one machine, or one rank on each, all ranks are one column
  int64_t part_bytes_;
  Encoder encoder_;
  std::vector<Slot> slots_;
  uint64_t turns_ = 0;
  // The encoded means of the replicated buckets. A rank learns only after the last bucket that it
  // needs one for which it had no gradient.
  Buffer means_;
  std::vector<int64_t> offsets_;  // into that, by bucket
};

}  // namespace fastdp
