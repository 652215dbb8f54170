#include "core/peer_transport.h"

#include <algorithm>
#include <utility>

namespace fastdp {
namespace {

constexpr int64_t kWord = sizeof(uint64_t);

}  // namespace

const char* awaited_action(Counter counter) {
  switch (counter) {
    case Counter::kBegin:
      return "to reach the same backward() or step()";
    case Counter::kArrived:
      return "to send its gradients";
    case Counter::kOpen:
      return "to start the update";
    case Counter::kDone:
      break;
  }
  return "to finish the update";
}

PeerArenas PeerArenas::make(const Plan& plan,
                            const std::function<std::vector<Buffer>(int64_t)>& share) {
  // A braced list is evaluated in order, which keeps these collectives in step.
  return {share(plan.weight_bytes), share(plan.gradient_bytes), share(plan.state_bytes),
          share(2 * report_capacity(plan) * kWord)};
}

PeerTransport::PeerTransport(std::shared_ptr<Device> device, const Plan& plan, int rank,
                             PeerArenas arenas)
    : device_(std::move(device)),
      rank_(rank),
      ranks_(plan.ranks),
      report_bytes_(report_capacity(plan) * kWord),
      arenas_(std::move(arenas)),
      board_(device_->allocate(ranks_ * report_bytes_)),
      replica_offsets_(device_->allocate(ranks_ * kWord)) {
  const auto address = [&](int of) {
    return reinterpret_cast<intptr_t>(arenas_.weights[of].at(0));
  };
  std::vector<int64_t> offsets;
  for (int other = 0; other < ranks_; ++other) {
    if (other != rank_) offsets.push_back(address(other) - address(rank_));
  }
  device_->upload(replica_offsets_.at(0), offsets.data(), (ranks_ - 1) * kWord);
}

// Two reports take turns. We write number n + 1 after all have begun n, and so have read n - 1.
uint64_t* PeerTransport::report_of(int rank, uint64_t operation) const {
  return reinterpret_cast<uint64_t*>(arenas_.reports[rank].at(operation % 2 * report_bytes_));
}

void PeerTransport::begin() {
  signal(Counter::kBegin, ++begun_);
  await(Counter::kBegin, begun_);
}

void PeerTransport::exchange(int64_t words, Receiver receive) {
  const Stopwatch::Lap lap(device_->stopwatch, Stopwatch::kWaiting);
  begin();
  for (int other = 0; other < ranks_; ++other) {
    device_->copy(board_.at(other * words * kWord), report_of(other, begun_), words * kWord);
  }
  receive({board_.as<uint64_t>(), ranks_, words}, words);
}

void PeerTransport::broadcast(char* data, int64_t bytes) {
  for (int64_t done = 0; done < bytes; done += report_bytes_) {
    const int64_t part = std::min(report_bytes_, bytes - done);
    if (rank_ == 0) device_->copy(report(), data + done, part);
    begin();
    if (rank_ != 0) device_->copy(data + done, report_of(0, begun_), part);
  }
}

char* PeerTransport::slot(const Bucket& bucket, int owner, int sender) const {
  return arenas_.inboxes[owner].at(bucket.gradient_offset + sender * bucket.gradient_shard_bytes());
}

Sources PeerTransport::inbox(const Bucket& bucket, int owner) const {
  return {slot(bucket, owner, 0), bucket.gradient_shard_bytes(), ranks_,
          1.0f / static_cast<float>(ranks_)};
}

Outbox PeerTransport::outbox(const Bucket& bucket, int owner) {
  return {slot(bucket, owner, rank_), 1.0f, true};
}

void PeerTransport::scatter(const Bucket&) { signal(Counter::kArrived, ++arrived_); }

void PeerTransport::complete(const Bucket& bucket) {
  if (all_arrived_ < arrived_) await(Counter::kArrived, all_arrived_ = arrived_);
  if (bucket.sharded) return;
  // Every rank reads all of a replicated bucket. The owner first averages its inbox into its own
  // slot, so that this costs one read per element however many ranks there are.
  device_->sum(bucket.gradient_dtype(),
               {{inbox(bucket, rank_), slot(bucket, rank_, rank_), nullptr, bucket.shard_count}});
  signal(Counter::kArrived, ++arrived_);
  await(Counter::kArrived, all_arrived_ = arrived_);
}

Sources PeerTransport::gradient(const Bucket& bucket, int owner) {
  return bucket.sharded ? inbox(bucket, owner) : Sources{slot(bucket, owner, owner), 0, 1};
}

void PeerTransport::update(const std::vector<UpdateBatch>& batches,
                           const std::vector<const Bucket*>& buckets) {
  std::vector<const UpdateBatch*> sharded;
  for (const UpdateBatch& batch : batches) {
    if (batch.sharded) {
      sharded.push_back(&batch);
    } else {
      device_->update(batch);
    }
  }
  if (buckets.empty()) return;
  update_replicas(sharded, {replica_offsets_.as<int64_t>(), ranks_ - 1}, ++updated_);
}

}  // namespace fastdp
