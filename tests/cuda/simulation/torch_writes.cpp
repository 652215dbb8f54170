#include "cuda/simulation/torch_writes.h"

#include <algorithm>
#include <cstring>

namespace simulation {
namespace {

void raise_to(VectorClock& into, const VectorClock& from) {
  for (const auto& [stream, count] : from) into[stream] = std::max(into[stream], count);
}

}  // namespace

TorchWrites& torch_writes() {
  static TorchWrites& writes = *new TorchWrites;  // never destroyed: threads outlive main
  return writes;
}

// Keeps the parts of older writes that lie on either side.
void TorchWrites::erase(const char* start, const char* end) {
  for (const char* edge : {start, end}) {
    auto next = writes_.lower_bound(edge);
    if (next == writes_.begin() || (--next)->second.end <= edge) continue;
    writes_[edge] = next->second;
    next->second.end = edge;
  }
  writes_.erase(writes_.lower_bound(start), writes_.lower_bound(end));
}

void TorchWrites::record(const void* stream, VectorClock& clock, const char* start, size_t bytes) {
  used_ = true;
  const std::lock_guard lock(mutex_);
  erase(start, start + bytes);
  writes_[start] = {start + bytes, stream, ++clock[stream]};
}

void TorchWrites::forget(const char* start, size_t bytes) {
  if (is_unused()) return;
  const std::lock_guard lock(mutex_);
  erase(start, start + bytes);
}

bool TorchWrites::covers(const VectorClock& clock, const void* words, size_t bytes) {
  if (is_unused()) return true;
  const std::lock_guard lock(mutex_);
  VectorClock known = host_;
  raise_to(known, clock);
  for (size_t offset = 0; offset + sizeof(char*) <= bytes; offset += sizeof(char*)) {
    const char* address;
    std::memcpy(&address, static_cast<const char*>(words) + offset, sizeof address);
    if (!address) continue;
    const auto next = writes_.upper_bound(address);
    if (next == writes_.begin()) continue;
    const Write& write = std::prev(next)->second;
    if (address < write.end && known[write.stream] < write.number) return false;
  }
  return true;
}

void TorchWrites::merge(VectorClock& into, const VectorClock& from) {
  if (is_unused()) return;
  const std::lock_guard lock(mutex_);
  raise_to(into, from);
}

void TorchWrites::copy(VectorClock& into, const VectorClock& from) {
  if (is_unused()) return;
  const std::lock_guard lock(mutex_);
  into = from;
}

}  // namespace simulation
