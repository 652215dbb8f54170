// Cuts a transfer of any size into chunks that fit a slot of staging memory.
//
//   bucket   | shard of rank 0    | shard of rank 1    |
//            |aaaaaa|bbbbbb|cccc  |AAAAAA|BBBBBB|CCCC  |
//   chunks   |aaaaaa|AAAAAA|   |bbbbbb|BBBBBB|   |cccc|CCCC|     one part for each owner
#pragma once

#include <functional>
#include <vector>

#include "core/device.h"
#include "core/plan.h"

namespace fastdp {

// One parameter's share in a transfer. Both arrays are whole, and in the weight's type.
struct Operand {
  int parameter;
  const Placement* placement;
  const char* from;  // this rank's gradient; null counts as zeros
  char* to;          // null if the result is not wanted
  const float* keep =
      nullptr;  // on the device: adds this multiple of a sharded gradient's last mean
};

// The elements of one piece that travel in one chunk.
struct Segment : Piece {
  const Operand* operand;
  int64_t in_part;  // elements from the start of the owner's part
};

struct Chunk {
  int64_t part_count;  // never 0, and whole multiples of kAlignment in the weight's type
  std::vector<Segment> segments;
};

// Writes this rank's segments of a chunk, each at its Segment::in_part in `part`. An update that is
// given no part writes only the weights.
using Fill = std::function<void(const std::vector<Segment>& segments, char* part)>;

// The staging slots through which chunks pass in turn.
struct RingSize {
  int64_t chunk_bytes;
  size_t slots;
};

// All of a bucket's parameters, with no arrays.
std::vector<Operand> operands_of(const Plan& plan, const Bucket& bucket);

// At least one chunk, with parts of at most `part_bytes` in the weight's type. What lies before an
// owner's first operand or after its last is left out.
std::vector<Chunk> cut_into_chunks(const Bucket& bucket, const std::vector<Operand>& operands,
                                   int ranks, int64_t part_bytes);

// The size of a part for a transport that likes chunks of `chunk_bytes`: less if the buckets that
// it stages are smaller, and 0 if there are none.
int64_t part_bytes_for(const Plan& plan, int64_t chunk_bytes, bool stages_replicated);

std::vector<Segment> segments_of(const Chunk& chunk, int owner);

// An array that is larger than this has left the cache by the time that it is next used.
inline constexpr int64_t kCacheBytes = 8 << 20;

// Writes the segment's gradient times `scale` to its place in `part`, in the type that it travels
// in.
SumTask pack_task(const Bucket& bucket, const Segment& segment, float scale, char* part);
// Gradients in that type, from element `index` of the array at `start`.
Sources packed_at(const Bucket& bucket, const char* start, int64_t index);
// Writes or adds `mean` to the segment's place in `shard`, this rank's of all sharded gradients.
SumTask accumulate_task(const Bucket& bucket, const Segment& segment, const Sources& mean,
                        const Buffer& shard);
// Copies the segment from `part`, where it has the weight's type, to its operand's `to`.
CopyTask unpack_task(const Bucket& bucket, const Segment& segment, const char* part,
                     bool bypasses_cache);

}  // namespace fastdp
