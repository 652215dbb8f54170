#include "core/chunks.h"

#include <algorithm>

namespace fastdp {
namespace {

// With many ranks a chunk grows, rather than be all latency.
constexpr int64_t kLeastPartBytes = 32 << 10;

}  // namespace

std::vector<Operand> operands_of(const Plan& plan, const Bucket& bucket) {
  std::vector<Operand> operands;
  for (const int index : bucket.parameters) {
    operands.push_back({index, &plan.placements[index], nullptr, nullptr});
  }
  return operands;
}

std::vector<Chunk> cut_into_chunks(const Bucket& bucket, const std::vector<Operand>& operands,
                                   int ranks, int64_t part_bytes) {
  std::vector<int64_t> starts(ranks, bucket.shard_count);
  for (const Operand& operand : operands) {
    for (const Piece& piece : operand.placement->pieces) {
      starts[piece.owner] = std::min(starts[piece.owner], piece.in_shard);
    }
  }
  const int64_t unit = kAlignment / size_of(bucket.dtype);
  int64_t longest = unit;
  for (const Operand& operand : operands) {
    for (const Piece& piece : operand.placement->pieces) {
      longest = std::max(longest, piece.in_shard + piece.count - starts[piece.owner]);
    }
  }
  longest = round_up(longest, unit);

  // Nearly equal in size, so that the last is no sliver that costs a whole launch.
  const int64_t most = part_bytes / size_of(bucket.dtype), count = (longest + most - 1) / most;
  const int64_t each = round_up((longest + count - 1) / count, unit);
  std::vector<Chunk> chunks;
  for (int64_t done = 0; done < longest; done += each) {
    chunks.push_back({std::min(each, longest - done), {}});
  }
  for (const Operand& operand : operands) {
    for (Piece rest : operand.placement->pieces) {
      while (rest.count > 0) {
        const int64_t at = rest.in_shard - starts[rest.owner];
        Segment segment{rest, &operand, at % each};
        segment.count = std::min(rest.count, each - segment.in_part);
        chunks[at / each].segments.push_back(segment);
        rest.in_parameter += segment.count;
        rest.in_shard += segment.count;
        rest.count -= segment.count;
      }
    }
  }
  return chunks;
}

int64_t part_bytes_for(const Plan& plan, int64_t chunk_bytes, bool stages_replicated) {
  int64_t needed = 0;
  for (const Bucket& bucket : plan.buckets) {
    if (bucket.sharded || stages_replicated) needed = std::max(needed, bucket.bytes() / plan.ranks);
  }
  const int64_t wanted = plan.chunk_bytes > 0 ? (plan.chunk_bytes + plan.ranks - 1) / plan.ranks
                                              : std::max(chunk_bytes / plan.ranks, kLeastPartBytes);
  return std::min(needed, round_up(wanted, kAlignment));
}

std::vector<Segment> segments_of(const Chunk& chunk, int owner) {
  std::vector<Segment> segments;
  std::copy_if(chunk.segments.begin(), chunk.segments.end(), std::back_inserter(segments),
               [owner](const Segment& segment) { return segment.owner == owner; });
  return segments;
}

SumTask pack_task(const Bucket& bucket, const Segment& segment, float scale, char* part) {
  const char* gradient = segment.operand->from;
  const Sources from =
      gradient ? Sources{gradient + segment.in_parameter * size_of(bucket.dtype), 0, 1, scale}
               : Sources{};
  return {from, part + segment.in_part * size_of(bucket.gradient_dtype()), nullptr, segment.count,
          bucket.compression};
}

Sources packed_at(const Bucket& bucket, const char* start, int64_t index) {
  return {start + index * size_of(bucket.gradient_dtype()), 0, 1, 1, nullptr, bucket.compression};
}

SumTask accumulate_task(const Bucket& bucket, const Segment& segment, const Sources& mean,
                        const Buffer& shard) {
  char* const to = shard.at(bucket.gradient_offset + segment.in_shard * size_of(bucket.dtype));
  return {mean,
          to,
          segment.operand->keep,
          segment.count,
          Compression::kNone,
          shard.bytes > kCacheBytes};
}

CopyTask unpack_task(const Bucket& bucket, const Segment& segment, const char* part,
                     bool bypasses_cache) {
  const int64_t size = size_of(bucket.dtype);
  return {part + segment.in_part * size, segment.operand->to + segment.in_parameter * size,
          segment.count * size, bypasses_cache};
}

}  // namespace fastdp
