#include "core/collective_transport.h"

#include <deque>
#include <optional>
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
        opening_board_(device_->allocate(report_.bytes * ranks_)),
        board_(device_->allocate(report_.bytes * ranks_)),
        communicator_(std::move(communicator)) {}

  const Buffer& weights() const override { return weights_; }
  const Buffer& state() const override { return state_; }
  const Buffer* averages() const override { return &gradients_; }
  uint64_t* report() override { return report_.as<uint64_t>(); }

  void open(uint64_t operation, int64_t words, Receiver receive) override {
    wait();  // for weights that are still being gathered
    opening_ = operation;
    queue_report(opening_board_, words, std::move(receive));
  }

  void exchange(int64_t words, Receiver receive) override {
    queue_report(board_, words, std::move(receive));
  }

  void broadcast(char* data, int64_t bytes) override {
    const Buffer borrowed{{std::shared_ptr<char>(), data}, bytes, board_.gpu};
    queued_.push_back({Collective::kBroadcast, DType::kByte, borrowed});
  }

  // The library adds in the tensor's own type, so divide first, as DDP does: fp16 cannot overflow.
  Outbox outbox(const Bucket& bucket, int owner) override {
    return {shard(bucket, owner), 1.0f / static_cast<float>(ranks_), owner == rank_};
  }

  void scatter(const Bucket& bucket) override {
    const Collective sum = bucket.sharded ? Collective::kReduceScatter : Collective::kAllReduce;
    queued_.push_back({sum, bucket.gradient_dtype(), gradients(bucket)});
  }

  // Each launch of a reduction holds one bucket, and they are completed in the same order.
  void complete(const Bucket&) override {
    if (launched_.empty()) launch();
    wait_for_oldest_launch();
  }

  void gather_gradients(const Bucket& bucket) override {
    queued_.push_back({Collective::kAllGather, DType::kByte, gradients(bucket)});
    wait();
  }

  Sources gradient(const Bucket& bucket, int owner) override {
    return {shard(bucket, owner), 0, 1};
  }

  void update(const std::vector<UpdateBatch>& batches,
              const std::vector<const Bucket*>& buckets) override {
    for (const UpdateBatch& batch : batches) device_->update(batch);
    const Stopwatch::Lap lap(device_->stopwatch, Stopwatch::kCommunication);
    for (const Bucket* bucket : buckets) {
      queued_.push_back({Collective::kAllGather, DType::kByte,
                         weights_.slice(bucket->weight_offset, bucket->bytes())});
    }
    launch();
  }

  void launch() override {
    if (queued_.empty()) return;
    Launch transfers = std::exchange(queued_, {});
    if (opening_) pair_up(*std::exchange(opening_, std::nullopt), transfers);
    start(std::move(transfers));
  }

  void wait(size_t spared = 0) override {
    launch();
    while (launched_.size() > spared) wait_for_oldest_launch();
  }

  void abandon(const std::string& reason) noexcept override { communicator_->abort(reason); }

 private:
  struct Transfer {
    Collective collective;
    DType dtype;
    Buffer data;
    Receiver receive = nullptr;  // if `data` is a board
    int64_t words = 0;           // of each report, that mean anything
  };
  using Launch = std::vector<Transfer>;

  void queue_report(const Buffer& board, int64_t words, Receiver receive) {
    device_->copy(board.at(rank_ * words * kWord), report(), words * kWord);
    queued_.push_back({Collective::kAllGather, DType::kByte, board.slice(0, ranks_ * words * kWord),
                       std::move(receive), words});
  }

  // Unless `transfers` are what the others expect, first compares headers in a launch that is.
  void pair_up(uint64_t operation, const Launch& transfers) {
    Opening actual{operation, {}};
    for (const Transfer& transfer : transfers) {
      actual.transfers.push_back({transfer.collective, transfer.dtype, transfer.data.bytes});
    }
    const int64_t header_bytes = kHeaderWords * kWord;
    const Opening* forecast = communicator_->forecast.next();
    const Opening header_alone{operation,
                               {{Collective::kAllGather, DType::kByte, ranks_ * header_bytes}}};
    const Opening expected = forecast ? *forecast : header_alone;
    communicator_->forecast.record(actual);
    if (expected == actual) return;

    Launch dummies;
    for (const TransferShape& shape : expected.transfers) {
      // Only a wrong forecast allocates, and `board_` may hold a report that is queued.
      const Buffer data = forecast ? device_->allocate(shape.bytes) : header_board_;
      dummies.push_back({shape.collective, shape.dtype, data});
    }
    Transfer& headers = dummies.front();
    const Transfer& ours = transfers.front();
    device_->copy(headers.data.at(rank_ * (headers.data.bytes / ranks_)),
                  ours.data.at(rank_ * ours.words * kWord), header_bytes);
    headers.receive = ours.receive;
    headers.words = kHeaderWords;
    start(std::move(dummies));
    wait_for_oldest_launch();
  }

  void start(Launch transfers) {
    for (const auto& [collective, dtype, data, receive, words] : transfers) {
      switch (collective) {
        case Collective::kReduceScatter:
          communicator_->reduce_scatter(data, dtype);
          break;
        case Collective::kAllReduce:
          communicator_->all_reduce(data, dtype);
          break;
        case Collective::kAllGather:
          communicator_->all_gather(data);
          break;
        case Collective::kBroadcast:
          communicator_->broadcast(data);
      }
    }
    launched_.push_back(std::move(transfers));
  }

  // Receivers come last: one may throw, and borrowed memory must be out of use by then.
  void wait_for_oldest_launch() {
    const Launch transfers = std::move(launched_.front());
    launched_.pop_front();
    for (const Transfer& transfer : transfers) {
      // Reports are tiny, so the time that they take is that of the slowest rank's arrival.
      const Stopwatch::Lap lap(device_->stopwatch,
                               transfer.receive ? Stopwatch::kWaiting : Stopwatch::kCommunication);
      communicator_->wait_for_oldest();
    }
    for (const Transfer& transfer : transfers) {
      if (!transfer.receive) continue;
      const int64_t stride = transfer.data.bytes / ranks_ / kWord;
      transfer.receive({transfer.data.as<uint64_t>(), ranks_, stride}, transfer.words);
    }
  }

  Buffer gradients(const Bucket& bucket) const {
    return gradients_.slice(bucket.gradient_offset, bucket.gradient_bytes());
  }

  char* shard(const Bucket& bucket, int owner) const {
    return gradients_.at(bucket.gradient_offset + owner * bucket.gradient_shard_bytes());
  }

  std::shared_ptr<Device> device_;
  int rank_;
  int ranks_;
  Buffer weights_, gradients_, state_, report_, opening_board_, board_;
  Buffer header_board_ = device_->allocate(ranks_ * kHeaderWords * kWord);
  std::shared_ptr<Communicator> communicator_;
  std::optional<uint64_t> opening_;  // the operation whose header is first in `queued_`
  Launch queued_;
  std::deque<Launch> launched_;
};

}  // namespace

std::shared_ptr<Transport> make_collective_transport(std::shared_ptr<Device> device,
                                                     const Plan& plan, int rank,
                                                     std::shared_ptr<Communicator> communicator) {
  const auto transport =
      std::make_shared<CollectiveTransport>(std::move(device), plan, rank, communicator);
  communicator->warm_up(plan, *transport->averages(), transport->weights());
  return transport;
}

}  // namespace fastdp
