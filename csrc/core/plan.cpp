#include "core/plan.h"

#include <algorithm>
#include <map>
#include <optional>
#include <tuple>
#include <utility>

#include "core/error.h"

namespace fastdp {
namespace {

// Small, so that the link is busy from early in backward.
constexpr int64_t kFirstBucketBytes = 1 << 20;

int64_t padded_count(const ParameterSpec& spec) {
  return round_up(spec.count, kAlignment / size_of(spec.dtype));
}

int64_t largest(const std::vector<int64_t>& counts) {
  return *std::max_element(counts.begin(), counts.end());
}

// Optimizers step one after another, so each is balanced by itself. The costliest tensor goes
// first, to the least busy rank among those that are within their share of the elements. So no
// rank keeps more state than its share and one tensor.
std::vector<Placement> choose_owners(const std::vector<ParameterSpec>& specs, int ranks) {
  if (ranks < 1) throw InputError(text("a plan needs at least one rank, not ", ranks));
  std::map<int, std::vector<int>> by_optimizer;
  for (int index = static_cast<int>(specs.size()) - 1; index >= 0; --index) {
    const ParameterSpec& spec = specs[index];
    if (spec.role == Role::kSharded && spec.optimizer >= 0) {
      by_optimizer[spec.optimizer].push_back(index);
    }
  }
  std::vector<Placement> placements(specs.size());
  for (auto& [optimizer, indices] : by_optimizer) {
    // Stable, so that equal layers take turns, and the shards of a bucket fill evenly.
    std::stable_sort(indices.begin(), indices.end(),
                     [&](int a, int b) { return specs[a].cost > specs[b].cost; });
    int64_t total = 0;
    for (const int index : indices) total += specs[index].count;
    std::vector<double> costs(ranks);
    std::vector<int64_t> counts(ranks);
    const auto load = [&](int rank) {
      return std::pair(counts[rank] > total / ranks, costs[rank]);
    };
    for (const int index : indices) {
      int& owner = placements[index].owner = 0;
      for (int rank = 1; rank < ranks; ++rank) {
        if (load(rank) < load(owner)) owner = rank;
      }
      costs[owner] += specs[index].cost;
      counts[owner] += specs[index].count;
    }
  }
  return placements;
}

// Says where a run of whole tensors may be cut into buckets. Every shard of a bucket is as long as
// its longest, so a cut can add padding. The cuts of a run add at most an eighth to its size.
class PaddingBudget {
 public:
  explicit PaddingBudget(int ranks) : in_bucket_(ranks), to_come_(ranks) {}

  void expect(int owner, int64_t count) {
    to_come_[owner] += count;
    left_ = std::max(left_, to_come_[owner] + to_come_[owner] / 8);
  }

  void add(int owner, int64_t count) {
    to_come_[owner] -= count;
    in_bucket_[owner] += count;
  }

  bool try_to_cut() {
    if (largest(in_bucket_) + largest(to_come_) > left_) return false;
    left_ -= largest(in_bucket_);
    in_bucket_.assign(in_bucket_.size(), 0);
    return true;
  }

 private:
  std::vector<int64_t> in_bucket_, to_come_;  // elements, by owner
  int64_t left_ = 0;                          // elements that the shards to come may have
};

// Backward reaches the last parameter first, so buckets fill from the end. A bucket leaves when
// its lowest parameter is ready, which gives the order.
std::vector<Bucket> fill_buckets(const std::vector<ParameterSpec>& specs,
                                 const std::vector<Placement>& placements, int ranks,
                                 int64_t cap_bytes, int bits) {
  if (bits != 0 && bits != 4 && bits != 8) throw InputError(text("no codec has ", bits, " bits"));
  using Kind = std::tuple<DType, Role, int, int>;
  const auto bits_of = [&](const ParameterSpec& s) { return s.count > kMostExactCount ? bits : 0; };
  const auto kind_of = [&](const ParameterSpec& s) {
    return Kind{s.dtype, s.role, s.optimizer, bits_of(s)};
  };
  std::map<Kind, PaddingBudget> budgets;
  for (size_t index = 0; index < specs.size(); ++index) {
    if (placements[index].owner < 0) continue;
    PaddingBudget& budget = budgets.try_emplace(kind_of(specs[index]), ranks).first->second;
    budget.expect(placements[index].owner, padded_count(specs[index]));
  }

  std::vector<Bucket> buckets;
  std::map<Kind, size_t> open;
  std::optional<size_t> first;
  for (int index = static_cast<int>(specs.size()) - 1; index >= 0; --index) {
    const ParameterSpec& spec = specs[index];
    if (spec.role != Role::kReplicated && spec.role != Role::kSharded) continue;
    if (spec.dtype == DType::kByte) throw InputError(text(spec.name, " is not floating-point"));
    const auto [entry, is_new] = open.try_emplace(kind_of(spec), buckets.size());
    if (is_new) buckets.push_back({spec.dtype, spec.role == Role::kSharded, {}});
    Bucket& bucket = buckets[entry->second];
    bucket.bits = bits_of(spec);
    bucket.parameters.push_back(index);
    bucket.count += spec.count;
    // Beside encoded buckets, an exact one takes all of backward to fill.
    if (!first && bucket.bits == bits) first = entry->second;
    const int64_t cap = entry->second == first ? std::min(cap_bytes, kFirstBucketBytes) : cap_bytes;
    const int owner = placements[index].owner;
    PaddingBudget* budget = owner < 0 ? nullptr : &budgets.at(kind_of(spec));
    if (budget) budget->add(owner, padded_count(spec));
    if (bucket.bytes() >= cap && (!budget || budget->try_to_cut())) open.erase(entry);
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
           Compression compression, int bits)
    : parameters(std::move(specs)),
      ranks(ranks),
      placements(choose_owners(parameters, ranks)),
      buckets(fill_buckets(parameters, placements, ranks, bucket_cap_bytes, bits)) {
  for (size_t b = 0; b < buckets.size(); ++b) {
    Bucket& bucket = buckets[b];
    const int64_t unit = kAlignment / size_of(bucket.dtype);
    // Parameters are laid end to end: in each owner's shard if they are whole, else in the bucket.
    const bool whole = placements[bucket.parameters.front()].owner >= 0;
    std::vector<int64_t> ends(whole ? ranks : 1);
    for (const int index : bucket.parameters) {
      int64_t& end = ends[whole ? placements[index].owner : 0];
      placements[index].bucket = static_cast<int>(b);
      placements[index].offset = std::exchange(end, end + padded_count(parameters[index]));
    }
    // Never empty, so that no transport has to move zero bytes.
    bucket.count = round_up(std::max<int64_t>(largest(ends) * ends.size(), 1), unit * ranks);
    bucket.shard_count = bucket.count / ranks;
    for (const int index : bucket.parameters) {
      Placement& placement = placements[index];
      if (whole) placement.offset += placement.owner * bucket.shard_count;
      placement.pieces =
          cut_into_pieces(placement.offset, parameters[index].count, bucket.shard_count);
    }
    if (bucket.bits && !bucket.sharded) continue;
    if (bucket.dtype == DType::kFloat32 && !bucket.bits) bucket.compression = compression;
    int64_t& end = bucket.sharded ? shard_bytes : arena_bytes;
    bucket.gradient_offset = end;
    end += bucket.sharded ? bucket.bytes() / ranks : round_up(bucket.gradient_bytes(), kAlignment);
  }
}

bool Plan::has_replicas() const {
  return std::any_of(buckets.begin(), buckets.end(), [](const Bucket& b) { return !b.sharded; });
}

bool Plan::has_encoded() const {
  return std::any_of(buckets.begin(), buckets.end(), [](const Bucket& b) { return b.bits; });
}

Piece Plan::piece_of(int parameter, int owner) const {
  for (const Piece& piece : placements.at(parameter).pieces) {
    if (piece.owner == owner) return piece;
  }
  return {owner, 0, 0, 0};
}

}  // namespace fastdp
