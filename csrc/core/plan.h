// Which parameters share a bucket, which rank owns which elements, and where everything lies.
//
//   bucket   | parameter 2  .| parameter 1          ..| parameter 0 .......|     . is padding
//   shards   | rank 0               | rank 1               | rank 2        |     equal in size
//
// A piece is the part of one parameter that lies in one shard. Parameters and shards both start on
// 256-byte boundaries, so pieces do too. Compressed gradients have the same places at half the
// size.
//
// An optimizer that runs its own step needs whole tensors, so each of its parameters is one piece:
//
//   bucket   | parameter 2 .| 0 ....| parameter 1          | parameter 3 ..........|
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/dtype.h"

namespace fastdp {

inline constexpr int64_t kAlignment = 256;
// Biases and the gains of norms are few, and a model is sensitive to them.
inline constexpr int64_t kMostExactCount = 4096;

constexpr int64_t round_up(int64_t value, int64_t unit) { return (value + unit - 1) / unit * unit; }

enum class Role {
  kLocal,       // this rank's own: neither averaged nor compared
  kWatched,     // frozen: only compared across ranks
  kReplicated,  // every rank gets the mean gradient
  kSharded,     // each element is summed and updated by its owner alone
};

struct ParameterSpec {
  std::string name;
  int64_t count;
  DType dtype;
  Role role;
  bool compared = true;  // false if the model itself writes to it, differently on each rank
  // For a sharded parameter that must have one owner: which optimizer steps it, and at what cost.
  int optimizer = -1;
  double cost = 0;
};

struct Piece {
  int owner;
  int64_t in_parameter;  // elements from the start of the parameter
  int64_t in_shard;      // elements from the start of the owner's shard
  int64_t count;
};

struct Placement {
  int bucket = -1;     // none for local and watched parameters
  int64_t offset = 0;  // elements from the start of the bucket
  std::vector<Piece> pieces;
  int owner = -1;  // of all of it, if it has an optimizer in its spec
};

struct Bucket {
  DType dtype;
  bool sharded;
  std::vector<int> parameters;
  int64_t count = 0;  // with padding
  int64_t shard_count = 0;
  // Bytes into Transport::shard() if it is sharded, and otherwise into Transport::averages().
  int64_t gradient_offset = 0;
  Compression compression = Compression::kNone;
  int bits = 0;  // 8 or 4 if it travels through the codec, and then it has no place in averages()

  // A 16-bit weight cannot absorb a small change, so it travels as it is.
  bool encodes_changes() const { return bits && sharded && dtype == DType::kFloat32; }

  // Of the weights.
  int64_t bytes() const { return count * size_of(dtype); }

  // Of the gradients while they travel, and in Transport::averages().
  DType gradient_dtype() const { return stored_as(dtype, compression); }
  int64_t gradient_bytes() const { return count * size_of(gradient_dtype()); }
};

// Equal arguments give equal plans, so ranks that compared their models need not compare this.
struct Plan {
  // With `bits`, parameters of more than kMostExactCount elements get buckets that are encoded.
  Plan(std::vector<ParameterSpec> specs, int ranks, int64_t bucket_cap_bytes,
       Compression compression = Compression::kNone, int bits = 0);

  int size() const { return static_cast<int>(parameters.size()); }
  bool has_shards() const { return shard_bytes > 0; }
  bool has_replicas() const;
  bool has_encoded() const;
  // Empty if `owner` has none of that parameter. No rank has two pieces of one.
  Piece piece_of(int parameter, int owner) const;

  std::vector<ParameterSpec> parameters;
  int ranks;
  std::vector<Placement> placements;
  std::vector<Bucket> buckets;  // in the order in which backward is likely to fill them
  int64_t arena_bytes = 0;      // of all replicated buckets, as they travel
  int64_t shard_bytes = 0;      // of one rank's shards, in the weights' types
  // If positive, it replaces the size of chunk that a transport would choose. Results do not depend
  // on it, except through the order in which a collective library adds.
  int64_t chunk_bytes = 0;
  // A divisor of `ranks`, if each run of that many is on a machine of its own. Encoded gradients
  // are then summed there first.
  int ranks_per_machine = 1;
};

}  // namespace fastdp
