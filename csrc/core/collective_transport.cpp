#include "core/collective_transport.h"

#include <algorithm>
#include <deque>
#include <set>
#include <tuple>
#include <utility>

#include "core/launch_queue.h"

namespace fastdp {
namespace {

struct RingSize {
  int64_t chunk_bytes;
  size_t slots;
};

// A host packs one chunk while others travel. A GPU's stream does one thing at a time, and a chunk
// holds a bucket of DDP's usual size, so that this takes one launch.
constexpr RingSize kHostRing{4 << 20, 3}, kGpuRing{32 << 20, 1};

// Beyond this, a trailer's bytes cost more than the collective that it saves.
constexpr int64_t kMostTrailerBytes = 256 << 10;

class CollectiveTransport final : public Transport {
 public:
  CollectiveTransport(std::shared_ptr<Device> device, const Plan& plan, int rank,
                      std::shared_ptr<Communicator> communicator, const Allocate& allocate)
      : device_(std::move(device)),
        rank_(rank),
        ranks_(plan.ranks),
        communicator_(std::move(communicator)),
        queue_(*device_, plan, rank, communicator_) {
    const auto obtain = [&](int64_t bytes, Buffer (Device::*own)(int64_t)) {
      if (!allocate || bytes == 0) return (*device_.*own)(bytes);
      const Buffer buffer = allocate(bytes);
      device_->zero(buffer.at(0), bytes);
      return buffer;
    };
    const RingSize ring = device_->asynchronous() ? kGpuRing : kHostRing;
    part_bytes_ = part_bytes_for(plan, ring.chunk_bytes, false);
    // Only a lone bucket's reports are always of one size. The size of an allreduce decides the
    // order in which the library adds.
    const bool is_lone = plan.buckets.size() == 1 && !plan.has_shards();
    if (is_lone && plan.buckets[0].gradient_dtype() == DType::kFloat32 &&
        !device_->asynchronous() && queue_.trailer_capacity() <= kMostTrailerBytes) {
      trailer_bytes_ = queue_.trailer_capacity();
    }
    // A forked child must be able to read it, since `.grad` may be a view of it.
    arena_ =
        obtain(plan.arena_bytes + trailer_bytes_, &Device::allocate).slice(0, plan.arena_bytes);
    shard_ = obtain(plan.shard_bytes, &Device::allocate_staging);
    while (plan.has_shards() && slots_.size() < ring.slots) {
      slots_.push_back({obtain(ranks_ * part_bytes_, &Device::allocate_staging)});
    }
    communicator_->warm_up(distinct_transfers(plan));
  }

  int64_t bytes() const override {
    return arena_.bytes + trailer_bytes_ + shard_.bytes + slots_.size() * ranks_ * part_bytes_ +
           queue_.bytes();
  }
  const Buffer& shard() const override { return shard_; }
  const Buffer* averages() const override { return &arena_; }
  bool adds_in_place() const override { return true; }
  uint64_t* report() override { return queue_.report(); }

  void open(uint64_t operation, int64_t words, Receiver receive) override {
    queue_.open(operation, words, std::move(receive));
  }

  void exchange(int64_t words, Receiver receive) override {
    queue_.exchange(words, std::move(receive));
  }

  void broadcast(char* data, int64_t bytes) override {
    const Buffer borrowed{{std::shared_ptr<char>(), data}, bytes, arena_.gpu};
    queue_.launch({Transfer{Collective::kBroadcast, DType::kByte, borrowed}});
  }

  void reduce(const Bucket& bucket, const std::vector<Operand>& operands) override {
    if (!bucket.sharded) return ends_.push_back(all_reduce(bucket, operands));
    uint64_t last = 0;
    for (const Chunk& chunk : cut_into_chunks(bucket, operands, ranks_, part_bytes_)) {
      Slot& slot = next_slot();
      last = slot.launch = reduce_scatter(bucket, chunk, slot.memory);
    }
    ends_.push_back(last);
  }

  void gather(const Bucket& bucket, const std::vector<Operand>& operands, const Fill& fill,
              bool is_left_running) override {
    if (is_left_running && !device_->asynchronous()) {
      // Only our own calls would turn the ring, and the script may now wait for another rank that
      // needs these weights. So all of them leave at once, from memory that goes when they arrive.
      const Chunk all = cut_into_chunks(bucket, operands, ranks_, bucket.bytes()).front();
      const Buffer memory =
          device_->allocate_staging(ranks_ * all.part_count * size_of(bucket.dtype));
      return ends_.push_back(all_gather(bucket, all, fill, memory));
    }
    uint64_t last = 0;
    for (const Chunk& chunk : cut_into_chunks(bucket, operands, ranks_, part_bytes_)) {
      Slot& slot = next_slot();
      last = slot.launch = all_gather(bucket, chunk, fill, slot.memory);
    }
    ends_.push_back(last);
  }

  void wait(size_t spared) override {
    for (; ends_.size() > spared; ends_.pop_front()) queue_.wait_for(ends_.front());
    if (spared == 0) queue_.drain();
  }

  void abandon(const std::string& reason) noexcept override { communicator_->abort(reason); }

 private:
  struct Slot {
    Buffer memory;
    uint64_t launch = 0;  // the latest that used it
  };

  Slot& next_slot() {
    Slot& slot = slots_[turns_++ % slots_.size()];
    queue_.wait_for(slot.launch);
    return slot;
  }

  // The library adds in the tensor's own type, so divide first, as DDP does: fp16 cannot overflow.
  float scale() const { return 1.0f / static_cast<float>(ranks_); }

  Transfer reducing(const Bucket& bucket) const {
    return {Collective::kAllReduce, bucket.gradient_dtype(),
            arena_.slice(bucket.gradient_offset, bucket.gradient_bytes())};
  }

  Transfer scattering(const Bucket& bucket, const Chunk& chunk, const Buffer& memory) const {
    const DType dtype = bucket.gradient_dtype();
    return {Collective::kReduceScatter, dtype,
            memory.slice(0, ranks_ * chunk.part_count * size_of(dtype))};
  }

  Transfer gathering(const Bucket& bucket, const Chunk& chunk, const Buffer& memory) const {
    return {Collective::kAllGather, DType::kByte,
            memory.slice(0, ranks_ * chunk.part_count * size_of(bucket.dtype))};
  }

  char* part_of(const Transfer& transfer, int owner) const {
    return transfer.data.at(owner * (transfer.data.bytes / ranks_));
  }

  uint64_t all_reduce(const Bucket& bucket, const std::vector<Operand>& operands) {
    const Transfer transfer = reducing(bucket);
    std::vector<SumTask> packs, unpacks;
    for (const Operand& operand : operands) {
      const Placement& placement = *operand.placement;
      if (placement.pieces.empty()) continue;
      const int64_t count = placement.pieces.back().in_parameter + placement.pieces.back().count;
      const Segment whole{{rank_, 0, 0, count}, &operand, placement.offset};
      SumTask& pack = packs.emplace_back(pack_task(bucket, whole, scale(), transfer.data.at(0)));
      pack.bypasses_cache = arena_.bytes > kCacheBytes && pack.to != operand.from;
      if (!operand.to || operand.to == pack.to) continue;
      unpacks.push_back({packed_at(bucket, pack.to, 0), operand.to, nullptr, count,
                         Compression::kNone, arena_.bytes > kCacheBytes});
    }
    device_->sum(bucket.dtype, packs);
    auto unpack = [this, dtype = bucket.dtype, unpacks = std::move(unpacks)] {
      device_->sum(dtype, unpacks);
    };
    return queue_.launch({transfer, std::move(unpack), trailer_bytes_ > 0});
  }

  uint64_t reduce_scatter(const Bucket& bucket, const Chunk& chunk, const Buffer& memory) {
    const Transfer transfer = scattering(bucket, chunk, memory);
    std::vector<SumTask> packs, sums;
    for (const Segment& segment : chunk.segments) {
      char* const part = part_of(transfer, segment.owner);
      packs.push_back(pack_task(bucket, segment, scale(), part));
      if (segment.owner != rank_) continue;
      sums.push_back(
          accumulate_task(bucket, segment, packed_at(bucket, part, segment.in_part), shard_));
    }
    device_->sum(bucket.dtype, packs);
    return queue_.launch({transfer, [this, dtype = bucket.dtype, sums = std::move(sums)] {
                            device_->sum(dtype, sums);
                          }});
  }

  uint64_t all_gather(const Bucket& bucket, const Chunk& chunk, const Fill& fill,
                      const Buffer& memory) {
    const Transfer transfer = gathering(bucket, chunk, memory);
    fill(segments_of(chunk, rank_), part_of(transfer, rank_));
    std::vector<CopyTask> copies;
    for (const Segment& segment : chunk.segments) {
      if (segment.owner == rank_) continue;
      copies.push_back(unpack_task(bucket, segment, part_of(transfer, segment.owner),
                                   shard_.bytes > kCacheBytes));
    }
    return queue_.launch({transfer, [this, copies = std::move(copies)] { device_->copy(copies); }});
  }

  // One of each shape that a step over all parameters makes.
  std::vector<Transfer> distinct_transfers(const Plan& plan) const {
    std::vector<Transfer> transfers;
    std::set<std::tuple<Collective, DType, int64_t>> seen;
    const auto add = [&](const Transfer& t) {
      if (seen.insert({t.collective, t.dtype, t.data.bytes}).second) transfers.push_back(t);
    };
    for (const Bucket& bucket : plan.buckets) {
      if (!bucket.sharded) {
        add(reducing(bucket));
        continue;
      }
      std::vector<Operand> operands;
      for (const int index : bucket.parameters) {
        operands.push_back({index, &plan.placements[index], nullptr, nullptr});
      }
      for (const Chunk& chunk : cut_into_chunks(bucket, operands, ranks_, part_bytes_)) {
        add(scattering(bucket, chunk, slots_.front().memory));
        add(gathering(bucket, chunk, slots_.front().memory));
      }
    }
    return transfers;
  }

  std::shared_ptr<Device> device_;
  int rank_;
  int ranks_;
  int64_t part_bytes_;
  int64_t trailer_bytes_ = 0;  // spare, behind the arena
  Buffer arena_, shard_;
  std::vector<Slot> slots_;
  uint64_t turns_ = 0;
  std::shared_ptr<Communicator> communicator_;
  LaunchQueue queue_;
  std::deque<uint64_t> ends_;  // the last launch of each reduction or gather not yet waited for
};

}  // namespace

std::shared_ptr<Transport> make_collective_transport(std::shared_ptr<Device> device,
                                                     const Plan& plan, int rank,
                                                     std::shared_ptr<Communicator> communicator,
                                                     const Allocate& allocate) {
  return std::make_shared<CollectiveTransport>(std::move(device), plan, rank,
                                               std::move(communicator), allocate);
}

}  // namespace fastdp
