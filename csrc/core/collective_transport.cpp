#include "core/collective_transport.h"

#include <utility>

namespace fastdp {
namespace {

constexpr int64_t kWord = sizeof(uint64_t);

class CollectiveTransport final : public Transport {
 public:
  CollectiveTransport(std::shared_ptr<Device> device, const Plan& plan, int rank,
                      std::shared_ptr<Communicator> communicator)
      : device_(std::move(device)),
        rank_(rank),
        ranks_(plan.ranks),
        weights_(device_->allocate(plan.weight_bytes)),
        gradients_(device_->allocate(plan.gradient_bytes)),
        state_(device_->allocate(plan.state_bytes)),
        report_(device_->allocate(report_capacity(plan) * kWord)),
        board_(device_->allocate(report_.bytes * ranks_)),
        communicator_(std::move(communicator)) {}

  const Buffer& weights() const override { return weights_; }
  const Buffer& state() const override { return state_; }
  const Buffer* averages() const override { return &gradients_; }
  uint64_t* report() override { return report_.as<uint64_t>(); }

  Board exchange(int64_t words) override {
    device_->copy(board_.at(rank_ * words * kWord), report(), words * kWord);
    communicator_->all_gather(board_.slice(0, ranks_ * words * kWord));
    communicator_->wait();
    return {board_.as<uint64_t>(), ranks_, words};
  }

  void broadcast(char* data, int64_t bytes) override {
    communicator_->broadcast({{std::shared_ptr<char>(), data}, bytes, board_.gpu});  // borrowed
    communicator_->wait();
  }

  // The library adds in the tensor's own type, so divide first, as DDP does: fp16 cannot overflow.
  Outbox outbox(const Bucket& bucket, int owner) override {
    return {shard(bucket, owner), 1.0f / static_cast<float>(ranks_), owner == rank_};
  }

  void scatter(const Bucket& bucket) override {
    if (bucket.sharded) {
      communicator_->reduce_scatter(gradients(bucket), bucket.dtype);
    } else {
      communicator_->all_reduce(gradients(bucket), bucket.dtype);
    }
  }

  void complete(const Bucket&) override { communicator_->wait_for_oldest(); }

  void gather_gradients(const Bucket& bucket) override {
    communicator_->all_gather(gradients(bucket));
    communicator_->wait();
  }

  Sources gradient(const Bucket& bucket, int owner) override {
    return {shard(bucket, owner), 0, 1};
  }

  void update(const std::vector<UpdateBatch>& batches,
              const std::vector<const Bucket*>& buckets) override {
    for (const UpdateBatch& batch : batches) device_->update(batch);
    const Stopwatch::Lap lap(device_->stopwatch, Stopwatch::kCommunication);
    for (const Bucket* bucket : buckets) {
      communicator_->all_gather(weights_.slice(bucket->weight_offset, bucket->bytes()));
    }
    communicator_->wait();
  }

  void abandon(const std::string& reason) noexcept override { communicator_->abort(reason); }

 private:
  Buffer gradients(const Bucket& bucket) const {
    return gradients_.slice(bucket.gradient_offset, bucket.bytes());
  }

  char* shard(const Bucket& bucket, int owner) const {
    return gradients_.at(bucket.gradient_offset + owner * bucket.shard_bytes());
  }

  std::shared_ptr<Device> device_;
  int rank_;
  int ranks_;
  Buffer weights_, gradients_, state_, report_, board_;
  std::shared_ptr<Communicator> communicator_;
};

}  // namespace

std::shared_ptr<Transport> make_collective_transport(std::shared_ptr<Device> device,
                                                     const Plan& plan, int rank,
                                                     std::shared_ptr<Communicator> communicator) {
  const auto transport =
      std::make_shared<CollectiveTransport>(std::move(device), plan, rank, communicator);
  communicator->warm_up(plan, *transport->averages());
  return transport;
}

}  // namespace fastdp
