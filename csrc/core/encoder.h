// What the codec does to a chunk at each stage of a transfer. A transport says where the parts lie.
//
//   gradients:  each rank encodes its terms --> the owner sums them --> its shard, or
//                                               encodes the mean --> every rank decodes it
//   weights:    the owner encodes their change --> every rank adds it, the owner too
//
// The rounding is keyed by the weights, the element, and who encodes it at which stage. So it is
// new in each step, although it has no state, and it does not depend on buckets, chunks or owners.
#pragma once

#include <functional>
#include <vector>

#include "core/chunks.h"

namespace fastdp {

// Each batch holds all that it needs, so it may run after the chunk has gone.
class Encoder {
 public:
  using PartOf = std::function<char*(int owner)>;
  // Parts for one owner from `count` senders, equally spaced.
  struct Terms {
    char* first;
    int64_t stride;
    int count;
  };

  // `part_bytes` is that of the transport's chunks.
  Encoder(Device& device, const Plan& plan, int rank, int64_t part_bytes);

  int64_t bytes() const { return key_.bytes + previous_.bytes; }
  // The size of each of a chunk's parts, encoded.
  static int64_t part_bytes(const Bucket& bucket, const Chunk& chunk) {
    return encoded_bytes(chunk.part_count, bucket.bits);
  }

  // Takes a new key from a sample of the weights. `weights` is by parameter, and may have nulls.
  void rekey(const Plan& plan, const std::vector<char*>& weights);

  CodecBatch encode_terms(const Bucket& bucket, const Chunk& chunk, const PartOf& to) const;
  // Sums a machine's plain gradients into one term, for every owner for whom `terms` has any.
  CodecBatch encode_machine_sums(const Bucket& bucket, const Chunk& chunk, int machine,
                                 const std::function<Terms(int owner)>& terms,
                                 const PartOf& to) const;
  // These two sum all ranks' terms for this one.
  CodecBatch encode_mean(const Bucket& bucket, const Chunk& chunk, Terms terms, char* to) const;
  CodecBatch accumulate_mean(const Bucket& bucket, const Chunk& chunk, Terms terms,
                             const Buffer& shard) const;
  // Into each Operand::to that there is.
  CodecBatch decode_means(const Bucket& bucket, const Chunk& chunk, const PartOf& from) const;

  // For a step in which the weights change before they are gathered: copies this rank's pieces of
  // those at Operand::to. The first call allocates.
  void remember(const Plan& plan, const std::vector<Operand>& operands);
  // Runs `fill`, and encodes how that, or whatever has run since remember(), changed this rank's
  // segments. It leaves them as the other ranks will have them.
  void encode_changes(const Bucket& bucket, const Chunk& chunk, const Fill& fill, char* part);
  void forget() { has_remembered_ = false; }
  CodecBatch add_changes(const Bucket& bucket, const Chunk& chunk, const PartOf& from) const;

 private:
  enum class Stage { kTerm, kMean, kChange };

  CodecBatch batch(CodecForm form, const Bucket& bucket) const {
    return {form, bucket.dtype, bucket.bits, key_.as<uint64_t>()};
  }
  static CodecTask encoding(const Bucket& bucket, const Chunk& chunk, const Segment& segment,
                            Stage stage, int sender, char* part);
  static void set_terms(CodecTask& task, const Bucket& bucket, const Chunk& chunk,
                        const Segment& segment, Terms terms);
  static CodecTask decoding(const Bucket& bucket, const Chunk& chunk, const Segment& segment,
                            char* part);

  Device& device_;
  int rank_;
  float mean_scale_;
  Buffer key_;
  Buffer previous_;  // this rank's weights before the step: of one chunk, or of its whole shard
  bool has_remembered_ = false;
};

}  // namespace fastdp
