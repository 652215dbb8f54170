#include "core/plan.h"

#include <algorithm>
#include <map>
#include <utility>

#include "core/error.h"

namespace fastdp {
namespace {

// Small, so that the link is busy from early in backward.
constexpr int64_t kFirstBucketBytes = 1 << 20;

int64_t round_up(int64_t value, int64_t unit) { return (value + unit - 1) / unit * unit; }

// Backward reaches the last parameter first, so buckets fill from the end. A bucket leaves when
// its lowest parameter is ready, which gives the order.
std::vector<Bucket> fill_buckets(const std::vector<ParameterSpec>& specs, int64_t cap_bytes) {
  std::vector<Bucket> buckets;
  std::map<std::pair<DType, Role>, size_t> open;
  for (int index = static_cast<int>(specs.size()) - 1; index >= 0; --index) {
    const ParameterSpec& spec = specs[index];
    if (spec.role != Role::kReplicated && spec.role != Role::kSharded) continue;
    if (spec.dtype == DType::kByte) throw InputError(text(spec.name, " is not floating-point"));
    const auto [entry, is_new] = open.try_emplace({spec.dtype, spec.role}, buckets.size());
    if (is_new) buckets.push_back({spec.dtype, spec.role == Role::kSharded, {}});
    Bucket& bucket = buckets[entry->second];
    bucket.parameters.push_back(index);
    bucket.count += spec.count;
    const int64_t cap = entry->second == 0 ? std::min(cap_bytes, kFirstBucketBytes) : cap_bytes;
    if (bucket.bytes() >= cap) open.erase(entry);
  }
  std::sort(buckets.begin(), buckets.end(), [](const Bucket& a, const Bucket& b) {
    return a.parameters.back() > b.parameters.back();
  });
  return buckets;
}

std::vector<Piece> cut_into_pieces(int64_t offset, int64_t count, int64_t shard_count) {
  std::vector<Piece> pieces;
  for (int64_t done = 0; done < count; done += pieces.back().count) {
    const int64_t at = offset + done, in_shard = at % shard_count;
    pieces.push_back({static_cast<int>(at / shard_count), done, in_shard,
                      std::min(count - done, shard_count - in_shard)});
  }
  return pieces;
}

}  // namespace

Plan::Plan(std::vector<ParameterSpec> specs, int ranks, int64_t bucket_cap_bytes,
           bool master_weights, Compression compression)
    : parameters(std::move(specs)),
      ranks(ranks),
      master_weights(master_weights),
      placements(parameters.size()),
      buckets(fill_buckets(parameters, bucket_cap_bytes)) {
  if (ranks < 1) throw InputError(text("a plan needs at least one rank, not ", ranks));
  for (size_t b = 0; b < buckets.size(); ++b) {
    Bucket& bucket = buckets[b];
    const int64_t unit = kAlignment / size_of(bucket.dtype);
    int64_t end = 0;
    int states = 0;
    for (const int index : bucket.parameters) {
      placements[index] = {static_cast<int>(b), end, {}};
      end += round_up(parameters[index].count, unit);
      states = std::max(states, parameters[index].states);
    }
    // Never empty, so that no transport has to move zero bytes.
    bucket.count = round_up(std::max<int64_t>(end, 1), unit * ranks);
    bucket.shard_count = bucket.count / ranks;
    for (const int index : bucket.parameters) {
      placements[index].pieces =
          cut_into_pieces(placements[index].offset, parameters[index].count, bucket.shard_count);
    }
    if (bucket.dtype == DType::kFloat32) bucket.compression = compression;
    bucket.gradient_offset = gradient_bytes;
    gradient_bytes += round_up(bucket.gradient_bytes(), kAlignment);
    if (!bucket.sharded) continue;
    bucket.planes = states + has_master(bucket.dtype);
    bucket.plane_bytes = bucket.shard_count * size_of(state_dtype(bucket.dtype));
    bucket.weight_offset = std::exchange(weight_bytes, weight_bytes + bucket.bytes());
    bucket.state_offset =
        std::exchange(state_bytes, state_bytes + bucket.planes * bucket.plane_bytes);
  }
}

}  // namespace fastdp
