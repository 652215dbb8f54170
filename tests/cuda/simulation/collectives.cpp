#include "cuda/simulation/collectives.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <cstring>
#include <iterator>

#include "core/error.h"

namespace simulation {
namespace {

enum Reduction { kSum, kProduct, kMax, kMin, kAverage };

// In rank order, rounding to T after each term as NCCL does.
template <class T, class Wide = T>
void reduce(const Call& call, const std::vector<const char*>& parts) {
  const auto combine = [&](Wide a, Wide b) -> Wide {
    if (call.reduction == kMax) return std::max(a, b);
    if (call.reduction == kMin) return std::min(a, b);
    return call.reduction == kProduct ? a * b : a + b;
  };
  for (size_t i = 0; i < call.count; ++i) {
    T total{}, term;
    for (size_t rank = 0; rank < parts.size(); ++rank) {
      std::memcpy(&term, parts[rank] + i * sizeof term, sizeof term);
      total = rank == 0 ? term : T(combine(Wide(total), Wide(term)));
    }
    if (call.reduction == kAverage) total = T(Wide(total) / Wide(parts.size()));
    static_cast<T*>(call.to)[i] = total;
  }
}

struct Type {
  size_t bytes;
  void (*reduce)(const Call&, const std::vector<const char*>&);
};
template <class T, class Wide = T>
constexpr Type kType{sizeof(T), reduce<T, Wide>};
constexpr Type kTypes[] = {kType<int8_t>,        kType<uint8_t>,
                           kType<int32_t>,       kType<uint32_t>,
                           kType<int64_t>,       kType<uint64_t>,
                           kType<__half, float>, kType<float>,
                           kType<double>,        kType<__nv_bfloat16, float>};

bool is_collective(const Call& call) {
  return call.kind != Kind::kSend && call.kind != Kind::kReceive;
}

// How much of the call's data goes from one rank to another.
size_t payload_bytes(const Call& call, int from, int to) {
  if (call.kind == Kind::kBroadcast && from != call.peer) return 0;
  if (call.kind == Kind::kReduce && to != call.peer) return 0;
  return call.bytes();
}

// Goes ahead of each payload, and must be what the receiver expects.
std::string label_of(const Call& call, size_t collectives_in_group) {
  std::string label = is_collective(call)
                          ? fastdp::text(int(call.kind), " ", call.count, " ", call.type, " ",
                                         call.reduction, " ", call.peer, " ", collectives_in_group)
                          : fastdp::text("message ", call.bytes());
  label.resize(64);
  return label;
}

bool sends_to(const Call& call, int rank) {
  return is_collective(call) || (call.kind == Kind::kSend && call.peer == rank);
}

bool receives_from(const Call& call, int rank) {
  return is_collective(call) || (call.kind == Kind::kReceive && call.peer == rank);
}

size_t output_bytes(const Call& call, int ranks, int rank) {
  if (call.kind == Kind::kSend || (call.kind == Kind::kReduce && rank != call.peer)) return 0;
  return call.bytes() * (call.kind == Kind::kAllGather ? ranks : 1);
}

// `parts` has each rank's payload.
void write_output(const Call& call, const std::vector<const char*>& parts) {
  if (call.kind == Kind::kBroadcast || call.kind == Kind::kReceive) {
    std::memcpy(call.to, parts[call.peer], call.bytes());
  } else if (call.kind == Kind::kAllGather) {
    for (size_t rank = 0; rank < parts.size(); ++rank) {
      std::memcpy(static_cast<char*>(call.to) + rank * call.bytes(), parts[rank], call.bytes());
    }
  } else {
    kTypes[call.type].reduce(call, parts);
  }
}

// False if the launch did not succeed.
bool exchange_and_combine(Network& network, const std::vector<Call>& calls) {
  const int ranks = network.ranks, rank = network.rank;
  const size_t collectives = std::count_if(calls.begin(), calls.end(), is_collective);
  std::vector<std::string> out(ranks), in(ranks);
  for (const Call& call : calls) {
    const std::string label = label_of(call, collectives);
    for (int other = 0; other < ranks; ++other) {
      const size_t start = call.kind == Kind::kReduceScatter ? other * call.bytes() : 0;
      if (sends_to(call, other)) {
        out[other] += label;
        out[other].append(static_cast<const char*>(call.from) + start,
                          payload_bytes(call, rank, other));
      }
      if (receives_from(call, other)) {
        in[other].append(label.size() + payload_bytes(call, other, rank), '\0');
      }
    }
  }
  if (!network.exchange(out, in)) return false;

  std::vector<size_t> used(ranks);
  for (const Call& call : calls) {
    const std::string label = label_of(call, collectives);
    std::vector<const char*> parts(ranks);
    for (int other = 0; other < ranks; ++other) {
      if (!receives_from(call, other)) continue;
      if (in[other].compare(used[other], label.size(), label) != 0) return false;
      parts[other] = in[other].data() + used[other] + label.size();
      used[other] += label.size() + payload_bytes(call, other, rank);
    }
    if (output_bytes(call, ranks, rank) > 0) write_output(call, parts);
  }
  return true;
}

}  // namespace

size_t Call::bytes() const { return count * kTypes[type].bytes; }

bool is_valid(const Call& call, int ranks, int rank) {
  if (size_t(call.type) >= std::size(kTypes) || call.reduction > kAverage) return false;
  if (call.peer < 0 || call.peer >= ranks) return false;
  // Input and output may overlap only where the smaller is exactly this rank's part of the larger.
  const bool scatters = call.kind == Kind::kReduceScatter, gathers = call.kind == Kind::kAllGather;
  const char* part = static_cast<const char*>(scatters ? call.to : call.from);
  const char* whole = static_cast<const char*>(scatters ? call.from : call.to);
  const size_t parts = scatters || gathers ? ranks : 1;
  const bool overlaps = part + call.bytes() > whole && part < whole + parts * call.bytes();
  return !overlaps || part == whole + rank % parts * call.bytes();
}

void run(Network& network, std::vector<Call> calls) {
  // In a group, messages need not keep their place among the collectives.
  std::stable_partition(calls.begin(), calls.end(), is_collective);
  if (exchange_and_combine(network, calls)) return;
  network.wait_for_abort();
  for (const Call& call : calls) {
    // The same in every part, so that only the stop word keeps an update from using it.
    const size_t bytes = output_bytes(call, network.ranks, network.rank);
    if (bytes > 0) std::memset(call.to, 0x3c, bytes);
  }
}

}  // namespace simulation
