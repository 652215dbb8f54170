#include "core/encoded_collectives.h"

#include <algorithm>
#include <utility>

namespace fastdp {
namespace {

// A chunk's size is that of its plain values. A host has two buckets or so under way while it goes
// on with backward. A GPU's stream does one thing at a time.
constexpr RingSize kHostRing{4 << 20, 8}, kGpuRing{32 << 20, 1};

const RingSize& ring_of(const Device& device) {
  return device.asynchronous() ? kGpuRing : kHostRing;
}

}  // namespace

EncodedCollectives::EncodedCollectives(Device& device, const Plan& plan, int rank,
                                       LaunchQueue& queue, const Buffer& shard,
                                       const std::function<Buffer(int64_t bytes)>& obtain)
    : device_(device),
      plan_(plan),
      rank_(rank),
      queue_(queue),
      shard_(shard),
      part_bytes_(part_bytes_for(plan, ring_of(device).chunk_bytes, true)),
      encoder_(device, plan, rank, part_bytes_) {
  const int size = plan.ranks_per_machine < plan.ranks ? plan.ranks_per_machine : 1;
  machine_ = {rank / size * size, 1, size, rank % size};
  column_ = {rank % size, size, plan.ranks / size, rank / size};
  int64_t largest = 0, total = 0;
  size_t chunks = 0;
  for (const Bucket& bucket : plan.buckets) {
    offsets_.push_back(total);
    if (!bucket.bits) continue;
    // A step that leaves parameters out is cut elsewhere, but into no larger parts than this.
    const int64_t count = std::min(bucket.shard_count, part_bytes_ / size_of(bucket.dtype));
    largest = std::max(largest, slot_bytes(bucket, count));
    for (const Chunk& chunk : chunks_of(bucket, operands_of(plan, bucket))) {
      ++chunks;
      if (!bucket.sharded) total += plan.ranks * Encoder::part_bytes(bucket, chunk);
    }
  }
  means_ = obtain(total);
  while (slots_.size() < std::min(chunks, ring_of(device).slots)) {
    slots_.push_back({obtain(largest)});
  }
}

int64_t EncodedCollectives::bytes() const {
  return means_.bytes + slots_.size() * slots_.front().memory.bytes + encoder_.bytes();
}

std::vector<Chunk> EncodedCollectives::chunks_of(const Bucket& bucket,
                                                 const std::vector<Operand>& operands) const {
  return cut_into_chunks(bucket, operands, plan_.ranks, part_bytes_);
}

EncodedCollectives::Slot& EncodedCollectives::next_slot() {
  Slot& slot = slots_[turns_++ % slots_.size()];
  queue_.wait_for(slot.user);
  slot.user = std::make_shared<uint64_t>(0);
  return slot;
}

// Room for scatters(), which is more than gathers() need.
int64_t EncodedCollectives::slot_bytes(const Bucket& bucket, int64_t part_count) const {
  return 2 * column_.size * encoded_bytes(part_count, bucket.bits) +
         (has_machines() ? 2 * plan_.ranks * part_count * size_of(bucket.dtype) : 0);
}

std::vector<Transfer> EncodedCollectives::scatters(const Bucket& bucket, const Chunk& chunk,
                                                   const Buffer& slot) const {
  const int64_t encoded = 2 * column_.size * Encoder::part_bytes(bucket, chunk);
  const int64_t plain = slot_bytes(bucket, chunk.part_count) - encoded;
  const Transfer last{Collective::kAllToAll, DType::kByte, slot.slice(plain, encoded), column_};
  if (!has_machines()) return {last};
  return {{Collective::kAllToAll, DType::kByte, slot.slice(0, plain), machine_}, last};
}

std::vector<Transfer> EncodedCollectives::gathers(const Buffer& parts, int64_t part) const {
  const Buffer all = parts.slice(0, plan_.ranks * part);
  if (!has_machines()) return {{Collective::kAllGather, DType::kByte, all}};
  const Buffer ours = all.slice(machine_.own * column_.size * part, column_.size * part);
  return {{Collective::kSubgroupGather, DType::kByte, ours, column_},
          {Collective::kSubgroupGather, DType::kByte, all, machine_}};
}

std::vector<Transfer> EncodedCollectives::transfers() const {
  std::vector<Transfer> all;
  for (const Bucket& bucket : plan_.buckets) {
    if (!bucket.bits) continue;
    for (const Chunk& chunk : chunks_of(bucket, operands_of(plan_, bucket))) {
      const Buffer& slot = slots_.front().memory;
      const int64_t part = Encoder::part_bytes(bucket, chunk);
      for (const Transfer& transfer : scatters(bucket, chunk, slot)) all.push_back(transfer);
      for (const Transfer& transfer : gathers(slot, part)) all.push_back(transfer);
    }
  }
  return all;
}

void EncodedCollectives::add_gathers(std::vector<Stage>& stages, const Buffer& parts, int64_t part,
                                     CodecBatch then) const {
  for (const Transfer& transfer : gathers(parts, part)) stages.push_back({transfer, {}});
  stages.back().then = std::move(then);
}

void EncodedCollectives::run(std::shared_ptr<const std::vector<Stage>> stages, size_t next,
                             const Progress& progress) {
  *progress = queue_.launch({(*stages)[next].transfer, [=] {
                               device_.transcode((*stages)[next].then);
                               if (next + 1 < stages->size()) run(stages, next + 1, progress);
                             }});
}

// An all-to-all does not move a rank's own part, so that is written where it would arrive.
EncodedCollectives::Stage EncodedCollectives::sum_in_machine(const Bucket& bucket,
                                                             const Chunk& chunk,
                                                             const Transfer& transfer,
                                                             const Encoder::PartOf& to) {
  const int64_t part = chunk.part_count * size_of(bucket.dtype);
  char* const sent = transfer.data.at(0);
  char* const received = sent + plan_.ranks * part;
  const auto is_in_column = [&](int owner) { return owner % machine_.size == machine_.own; };
  std::vector<SumTask> packs;
  for (const Segment& segment : chunk.segments) {
    char* const parts = is_in_column(segment.owner) ? received : sent;
    packs.push_back(pack_task(bucket, segment, 1, parts + place_of(segment.owner) * part));
  }
  device_.sum(bucket.dtype, packs);
  const auto terms = [&](int owner) {
    return Encoder::Terms{received + owner / machine_.size * part, column_.size * part,
                          is_in_column(owner) ? machine_.size : 0};
  };
  return {transfer, encoder_.encode_machine_sums(bucket, chunk, column_.own, terms, to)};
}

std::vector<EncodedCollectives::Stage> EncodedCollectives::reduce_chunk(const Bucket& bucket,
                                                                        const Chunk& chunk,
                                                                        const Buffer& slot,
                                                                        const Buffer& means) {
  const int64_t part = Encoder::part_bytes(bucket, chunk);
  const std::vector<Transfer> transfers = scatters(bucket, chunk, slot);
  char* const sent = transfers.back().data.at(0);
  const Encoder::Terms terms{sent + column_.size * part, part, column_.size};
  const auto term_for = [&](int owner) {
    return (owner == rank_ ? terms.first : sent) + owner / machine_.size * part;
  };
  std::vector<Stage> stages;
  if (has_machines()) {
    stages.push_back(sum_in_machine(bucket, chunk, transfers.front(), term_for));
  } else {
    device_.transcode(encoder_.encode_terms(bucket, chunk, term_for));
  }
  if (bucket.sharded) {
    stages.push_back({transfers.back(), encoder_.accumulate_mean(bucket, chunk, terms, shard_)});
    return stages;
  }
  const auto mean_of = [&](int owner) { return means.at(place_of(owner) * part); };
  stages.push_back({transfers.back(), encoder_.encode_mean(bucket, chunk, terms, mean_of(rank_))});
  add_gathers(stages, means, part, encoder_.decode_means(bucket, chunk, mean_of));
  return stages;
}

Progress EncodedCollectives::reduce(const Bucket& bucket, const std::vector<Operand>& operands) {
  const uint64_t earlier = queue_.launched();
  Progress last;
  int64_t offset = offsets_[operands.front().placement->bucket];
  for (const Chunk& chunk : chunks_of(bucket, operands)) {
    const Slot& slot = next_slot();
    const int64_t bytes = bucket.sharded ? 0 : plan_.ranks * Encoder::part_bytes(bucket, chunk);
    auto stages = reduce_chunk(bucket, chunk, slot.memory, means_.slice(offset, bytes));
    run(std::make_shared<std::vector<Stage>>(std::move(stages)), 0, last = slot.user);
    offset += bytes;
  }
  // Earlier buckets move on by a stage. They have had this one's share of backward to arrive in,
  // and if that was too short, the link is busy with this one afterwards.
  queue_.wait_for(earlier);
  return last;
}

Progress EncodedCollectives::gather_changes(const Bucket& bucket,
                                            const std::vector<Operand>& operands, const Fill& fill,
                                            bool is_left_running) {
  // Only our own calls would turn the ring or start a second stage, and the script may now wait for
  // a rank that needs these weights. So each chunk takes one stage, and has memory of its own.
  const bool is_unattended = is_left_running && !device_.asynchronous();
  Progress last;
  for (const Chunk& chunk : chunks_of(bucket, operands)) {
    const int64_t part = Encoder::part_bytes(bucket, chunk);
    const Slot slot =
        is_unattended ? Slot{device_.allocate_staging(plan_.ranks * part)} : next_slot();
    const auto part_of = [&](int owner) {
      return slot.memory.at((is_unattended ? owner : place_of(owner)) * part);
    };
    encoder_.encode_changes(bucket, chunk, fill, part_of(rank_));
    CodecBatch add = encoder_.add_changes(bucket, chunk, part_of);
    std::vector<Stage> stages;
    if (is_unattended) {
      stages.push_back({{Collective::kAllGather, DType::kByte, slot.memory}, std::move(add)});
    } else {
      add_gathers(stages, slot.memory, part, std::move(add));
    }
    run(std::make_shared<std::vector<Stage>>(std::move(stages)), 0, last = slot.user);
  }
  return last;
}

void EncodedCollectives::decode_average(const Bucket& bucket, int parameter, char* to) {
  std::vector<Operand> operands = operands_of(plan_, bucket);
  for (Operand& operand : operands) operand.to = operand.parameter == parameter ? to : nullptr;
  int64_t offset = offsets_[operands.front().placement->bucket];
  for (const Chunk& chunk : chunks_of(bucket, operands)) {
    const int64_t part = Encoder::part_bytes(bucket, chunk);
    device_.transcode(encoder_.decode_means(
        bucket, chunk, [&](int owner) { return means_.at(offset + place_of(owner) * part); }));
    offset += plan_.ranks * part;
  }
}

}  // namespace fastdp
