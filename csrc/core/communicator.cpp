#include "core/communicator.h"

namespace fastdp {
namespace {

// Each rank starts with another, so that they do not all send to the same one.
std::vector<Exchange> exchanges_of(const Transfer& transfer) {
  const auto [first, stride, size, own] = transfer.subgroup;
  const bool is_gather = transfer.collective == Collective::kSubgroupGather;
  const int64_t bytes = transfer.data.bytes / (is_gather ? size : 2 * size);
  const auto part = [&](int index) { return transfer.data.slice(index * bytes, bytes); };
  std::vector<Exchange> exchanges;
  for (int distance = 1; distance < size; ++distance) {
    const int other = (own + distance) % size;
    exchanges.push_back({first + other * stride, part(is_gather ? own : other),
                         part(is_gather ? other : size + other)});
  }
  return exchanges;
}

}  // namespace

uint64_t Communicator::start(const Transfer& transfer) {
  switch (transfer.collective) {
    case Collective::kMaximum:
      maximum(transfer.data);
      break;
    case Collective::kTotal:
      total(transfer.data);
      break;
    case Collective::kReduceScatter:
      reduce_scatter(transfer.data, transfer.dtype);
      break;
    case Collective::kAllReduce:
      all_reduce(transfer.data, transfer.dtype);
      break;
    case Collective::kAllGather:
      all_gather(transfer.data);
      break;
    case Collective::kAllToAll:
    case Collective::kSubgroupGather:
      all_to_all(exchanges_of(transfer));
      break;
    case Collective::kBroadcast:
      broadcast(transfer.data);
  }
  return ++started_;
}

void Communicator::wait_for(uint64_t number) {
  for (; finished_ < number; ++finished_) wait_for_oldest();
}

}  // namespace fastdp
