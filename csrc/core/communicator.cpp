#include "core/communicator.h"

namespace fastdp {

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
    case Collective::kBroadcast:
      broadcast(transfer.data);
  }
  return ++started_;
}

void Communicator::wait_for(uint64_t number) {
  for (; finished_ < number; ++finished_) wait_for_oldest();
}

}  // namespace fastdp
