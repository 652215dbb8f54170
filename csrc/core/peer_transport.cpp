#include "core/peer_transport.h"

#include <algorithm>
#include <utility>

namespace fastdp {
namespace {

constexpr int64_t kWord = sizeof(uint64_t);
// Keeps a small model's broadcasts to few rounds.
constexpr int64_t kLeastSlotBytes = 256 << 10;

int64_t slot_bytes(int ranks, int64_t part_bytes) {
  return std::max(ranks * part_bytes, kLeastSlotBytes);
}

// Whether an owner's own term goes through its slot like the others'.
bool packs_own_term(const Bucket& bucket, const Segment& segment) {
  return bucket.compression != Compression::kNone || !segment.operand->from;
}

}  // namespace

const char* awaited_action(Counter counter) {
  switch (counter) {
    case Counter::kReported:
      return "to reach the same backward() or step()";
    case Counter::kStaged:
      return "to send its gradients or weights";
    case Counter::kPublished:
      break;
  }
  return "to finish averaging its gradients";
}

PeerMemory PeerMemory::make(const Plan& plan, int64_t chunk_bytes, const ShareMemory& share) {
  const int64_t part_bytes = part_bytes_for(plan, chunk_bytes, true);
  return {part_bytes,
          share(2 * (slot_bytes(plan.ranks, part_bytes) + report_capacity(plan) * kWord))};
}

PeerTransport::PeerTransport(std::shared_ptr<Device> device, const Plan& plan, int rank,
                             PeerMemory memory, Buffer shard)
    : device_(std::move(device)),
      rank_(rank),
      ranks_(plan.ranks),
      report_bytes_(report_capacity(plan) * kWord),
      slot_bytes_(slot_bytes(ranks_, memory.part_bytes)),
      memory_(std::move(memory)),
      shard_(std::move(shard)),
      board_(device_->allocate_staging(ranks_ * report_bytes_)) {
  if (plan.has_encoded()) encoder_.emplace(*device_, plan, rank, memory_.part_bytes);
}

int64_t PeerTransport::bytes() const {
  return memory_.staging[rank_].bytes + shard_.bytes + board_.bytes +
         (encoder_ ? encoder_->bytes() : 0);
}

// Two reports take turns. We write number n + 1 after all have reported n, and so have read n - 1.
uint64_t* PeerTransport::report_of(int rank, uint64_t number) const {
  char* const reports = memory_.staging[rank].at(2 * slot_bytes_);
  return reinterpret_cast<uint64_t*>(reports + number % 2 * report_bytes_);
}

char* PeerTransport::slot_of(int rank, uint64_t round) const {
  return memory_.staging[rank].at(round % 2 * slot_bytes_);
}

char* PeerTransport::part_of(int rank, uint64_t round, int writer) const {
  return slot_of(rank, round) + writer * memory_.part_bytes;
}

void PeerTransport::exchange(int64_t words, Receiver receive) {
  meet(Counter::kReported, ++reports_);
  std::vector<CopyTask> tasks;
  for (int other = 0; other < ranks_; ++other) {
    tasks.push_back({reinterpret_cast<char*>(report_of(other, reports_)),
                     board_.at(other * words * kWord), words * kWord});
  }
  device_->copy(tasks);
  receive({board_.as<uint64_t>(), ranks_, words}, words);
}

void PeerTransport::broadcast(char* data, int64_t bytes) {
  for (int64_t done = 0; done < bytes; done += slot_bytes_) {
    const int64_t length = std::min(slot_bytes_, bytes - done);
    if (rank_ == 0) device_->copy(slot_of(0, rounds_ + 1), data + done, length);
    meet(Counter::kStaged, ++rounds_);
    if (rank_ != 0) device_->copy(data + done, slot_of(0, rounds_), length);
  }
}

void PeerTransport::reduce(const Bucket& bucket, const std::vector<Operand>& operands) {
  for (const Chunk& chunk : cut_into_chunks(bucket, operands, ranks_, memory_.part_bytes)) {
    if (bucket.bits) {
      reduce_encoded(bucket, chunk);
      continue;
    }
    scatter(bucket, chunk);
    std::vector<SumTask> sums;
    for (const Segment& segment : segments_of(chunk, rank_)) {
      const Sources mean = mean_of(bucket, segment);
      if (bucket.sharded) {
        sums.push_back(accumulate_task(bucket, segment, mean, shard_));
      } else {
        const int64_t offset = segment.in_part * size_of(bucket.gradient_dtype());
        sums.push_back({mean, part_of(rank_, rounds_ + 1, rank_) + offset, nullptr, segment.count,
                        bucket.compression});
      }
    }
    device_->sum(bucket.dtype, sums);
    if (!bucket.sharded) collect_means(bucket, chunk);
  }
}

void PeerTransport::scatter(const Bucket& bucket, const Chunk& chunk) {
  std::vector<SumTask> packs;
  for (const Segment& segment : chunk.segments) {
    if (segment.owner == rank_ && !packs_own_term(bucket, segment)) continue;
    packs.push_back(pack_task(bucket, segment, 1, part_of(segment.owner, rounds_ + 1, rank_)));
  }
  device_->sum(bucket.dtype, packs);
  meet(Counter::kStaged, ++rounds_);
}

Sources PeerTransport::mean_of(const Bucket& bucket, const Segment& segment) const {
  Sources terms = packed_at(bucket, slot_of(rank_, rounds_), segment.in_part);
  terms.stride = memory_.part_bytes;
  terms.count = ranks_;
  terms.scale = 1.0f / static_cast<float>(ranks_);
  if (!packs_own_term(bucket, segment)) {
    terms.own_index = rank_;
    terms.own = segment.operand->from + segment.in_parameter * size_of(bucket.dtype);
  }
  return terms;
}

// The gradients were read a moment ago, so writing over them finds them in the cache. An owner too
// takes its mean from the slot: with compression, every rank then gets the same rounded value.
void PeerTransport::collect_means(const Bucket& bucket, const Chunk& chunk) {
  meet(Counter::kStaged, ++rounds_);
  std::vector<SumTask> tasks;
  for (const Segment& segment : chunk.segments) {
    if (!segment.operand->to) continue;
    const char* part = part_of(segment.owner, rounds_, segment.owner);
    tasks.push_back({packed_at(bucket, part, segment.in_part),
                     segment.operand->to + segment.in_parameter * size_of(bucket.dtype), nullptr,
                     segment.count});
  }
  device_->sum(bucket.dtype, tasks);
}

void PeerTransport::gather(const Bucket& bucket, const std::vector<Operand>& operands,
                           const Fill& fill, bool) {
  for (const Chunk& chunk : cut_into_chunks(bucket, operands, ranks_, memory_.part_bytes)) {
    fill(segments_of(chunk, rank_), part_of(rank_, rounds_ + 1, rank_));
    meet(Counter::kStaged, ++rounds_);
    std::vector<CopyTask> tasks;
    for (const Segment& segment : chunk.segments) {
      if (segment.owner == rank_) continue;
      tasks.push_back(unpack_task(bucket, segment, part_of(segment.owner, rounds_, segment.owner),
                                  shard_.bytes > kCacheBytes));
    }
    device_->copy(tasks);
  }
}

Encoder::PartOf PeerTransport::gathered_parts() const {
  return [this](int owner) { return part_of(owner, rounds_, owner); };
}

void PeerTransport::reduce_encoded(const Bucket& bucket, const Chunk& chunk) {
  device_->transcode(encoder_->encode_terms(
      bucket, chunk, [&](int owner) { return part_of(owner, rounds_ + 1, rank_); }));
  meet(Counter::kStaged, ++rounds_);
  const Encoder::Terms terms{slot_of(rank_, rounds_), memory_.part_bytes, ranks_};
  if (bucket.sharded) {
    return device_->transcode(encoder_->accumulate_mean(bucket, chunk, terms, shard_));
  }
  device_->transcode(
      encoder_->encode_mean(bucket, chunk, terms, part_of(rank_, rounds_ + 1, rank_)));
  meet(Counter::kStaged, ++rounds_);
  device_->transcode(encoder_->decode_means(bucket, chunk, gathered_parts()));
}

void PeerTransport::gather_changes(const Bucket& bucket, const std::vector<Operand>& operands,
                                   const Fill& fill, bool) {
  for (const Chunk& chunk : cut_into_chunks(bucket, operands, ranks_, memory_.part_bytes)) {
    encoder_->encode_changes(bucket, chunk, fill, part_of(rank_, rounds_ + 1, rank_));
    meet(Counter::kStaged, ++rounds_);
    device_->transcode(encoder_->add_changes(bucket, chunk, gathered_parts()));
  }
}

}  // namespace fastdp
