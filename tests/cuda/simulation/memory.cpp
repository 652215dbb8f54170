// The stand-in for the CUDA runtime: memory, copies and IPC.
//
// All of a process's allocations are parts of one anonymous file, so another process can map them.
#include <fcntl.h>
#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <optional>
#include <string>

#include "cuda/simulation/runtime.h"
#include "cuda/simulation/torch_writes.h"

using namespace simulation;

namespace {

// On both sides of each allocation, where AddressSanitizer reports any access. Whole pages.
constexpr size_t kGuardBytes = 64 << 10;

// Also serves as the IPC handle.
struct Allocation {
  char* data;
  size_t bytes;
  off_t offset;  // in the file, of the first guard
  pid_t owner;
  int file;
  int gpu;
  cudaMemoryType type;
  int imports;  // by ranks that are threads of the owner

  size_t mapped_bytes() const { return (bytes / kGuardBytes + 3) * kGuardBytes; }
};
static_assert(sizeof(Allocation) <= sizeof(cudaIpcMemHandle_t));

struct Heap {
  std::mutex mutex;
  std::map<const char*, Allocation> allocations;
  int file = -1;
  std::atomic<size_t> device_bytes{0};  // that cudaMalloc has given out
  off_t end = 0;                        // offsets are never used twice
};
Heap& heap = *new Heap;  // never destroyed: background threads outlive main

// With the heap locked. A `file` of -1 gives zeros that nobody else sees.
char* map(Allocation allocation, int file) {
  const size_t bytes = allocation.mapped_bytes();
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                     file < 0 ? MAP_PRIVATE | MAP_ANON : MAP_SHARED, file, allocation.offset);
  CHECK(start != MAP_FAILED, std::strerror(errno));
  allocation.data = static_cast<char*>(start) + kGuardBytes;
  ASAN_POISON_MEMORY_REGION(start, bytes);
  ASAN_UNPOISON_MEMORY_REGION(allocation.data, allocation.bytes);
  heap.allocations[allocation.data] = allocation;
  return allocation.data;
}

// With the heap locked.
void unmap(const Allocation allocation) {
  torch_writes().forget(allocation.data, allocation.bytes);
  ASAN_UNPOISON_MEMORY_REGION(allocation.data - kGuardBytes, allocation.mapped_bytes());
  munmap(allocation.data - kGuardBytes, allocation.mapped_bytes());
  heap.allocations.erase(allocation.data);
}

std::optional<Allocation> allocation_of(const void* address) {
  const std::lock_guard lock(heap.mutex);
  const auto next = heap.allocations.upper_bound(static_cast<const char*>(address));
  if (next == heap.allocations.begin()) return std::nullopt;
  const Allocation& found = std::prev(next)->second;
  return address < found.data + found.bytes ? std::optional(found) : std::nullopt;
}

size_t capacity() { return std::min(kMemoryBytes, size_t(settings.memory_mib) << 20); }
size_t free_bytes() {
  return capacity() - std::min(capacity(), heap.device_bytes.load(std::memory_order_relaxed));
}

cudaError_t allocate(void** data, size_t bytes, cudaMemoryType type) {
  count_blocking_call();
  start_current_gpu();
  const bool on_device = type == cudaMemoryTypeDevice;
  if (bytes > (on_device ? free_bytes() : kMemoryBytes)) return refuse(cudaErrorMemoryAllocation);
  if (bytes == 0) return *data = nullptr, cudaSuccess;
  const std::lock_guard lock(heap.mutex);
  if (heap.file < 0) heap.file = memfd_create("simulated-gpu", MFD_CLOEXEC);
  const Allocation allocation{nullptr, bytes, heap.end, getpid(), heap.file, current_gpu, type, 0};
  if (on_device) heap.device_bytes.fetch_add(bytes, std::memory_order_relaxed);
  heap.end += allocation.mapped_bytes();
  CHECK(ftruncate(heap.file, heap.end) == 0, std::strerror(errno));
  *data = map(allocation, heap.file);
  std::memset(*data, 0xff, bytes);  // NaN in every type
  ++live_objects;
  return cudaSuccess;
}

}  // namespace

extern "C" {

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return *free = free_bytes(), *total = capacity(), cudaSuccess;
}

cudaError_t cudaMalloc(void** data, size_t bytes) {
  return allocate(data, bytes, cudaMemoryTypeDevice);
}

cudaError_t cudaHostAlloc(void** data, size_t bytes, unsigned) {
  return allocate(data, bytes, cudaMemoryTypeHost);
}

cudaError_t cudaFree(void* data) {
  if (!data) return cudaSuccess;
  cudaDeviceSynchronize();
  const std::lock_guard lock(heap.mutex);
  const Allocation& allocation = heap.allocations.at(static_cast<char*>(data));
  CHECK(allocation.imports == 0, "memory was freed while another rank maps it");
  if (allocation.type == cudaMemoryTypeDevice) {
    heap.device_bytes.fetch_sub(allocation.bytes, std::memory_order_relaxed);
  }
  // Another process that still maps it now reads zeros.
  fallocate(heap.file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, allocation.offset,
            allocation.mapped_bytes());
  unmap(allocation);
  --live_objects;
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* data) { return cudaFree(data); }

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  *attributes = {};
  if (const auto allocation = allocation_of(address)) {
    attributes->type = allocation->type;
    attributes->device = allocation->gpu;
  }
  return cudaSuccess;
}

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* handle, void* data) {
  const auto allocation = allocation_of(data);
  if (!allocation || allocation->data != data) return refuse(cudaErrorInvalidValue);
  std::memcpy(handle->reserved, &*allocation, sizeof *allocation);
  return cudaSuccess;
}

cudaError_t cudaIpcOpenMemHandle(void** data, cudaIpcMemHandle_t handle, unsigned) {
  if (current_gpu == settings.gpu_refusing_ipc) return refuse(cudaErrorPeerAccessUnsupported);
  Allocation theirs;
  std::memcpy(&theirs, handle.reserved, sizeof theirs);
  const bool same_process = theirs.owner == getpid();
  if (same_process && theirs.gpu == current_gpu) return refuse(cudaErrorDeviceUninitialized);
  theirs.imports = 0;
  const std::lock_guard lock(heap.mutex);
  if (current_gpu == settings.gpu_with_dead_ipc) {
    *data = map(theirs, -1);
  } else if (same_process) {
    // At the owner's address, or ThreadSanitizer would not see the two ranks' accesses meet.
    ++heap.allocations.at(theirs.data).imports;
    *data = theirs.data;
  } else {
    const std::string path = fastdp::text("/proc/", theirs.owner, "/fd/", theirs.file);
    const int file = open(path.c_str(), O_RDWR | O_CLOEXEC);
    if (file < 0) return refuse(cudaErrorInvalidResourceHandle);
    *data = map(theirs, file);
    close(file);
  }
  ++live_objects;
  return cudaSuccess;
}

cudaError_t cudaIpcCloseMemHandle(void* data) {
  const std::lock_guard lock(heap.mutex);
  Allocation& allocation = heap.allocations.at(static_cast<char*>(data));
  if (allocation.imports > 0) {
    --allocation.imports;
  } else {
    unmap(allocation);
  }
  --live_objects;
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  enqueue(stream, [=] { std::memset(to, value, bytes); });
  return cudaSuccess;
}

// As in CUDA, pageable memory has been read, or written, when the call returns.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t stream) {
  if (bytes == 0) return cudaSuccess;
  if (allocation_of(from)) {
    enqueue(stream, [=] { std::memmove(to, from, bytes); });
  } else {
    const std::string staged(static_cast<const char*>(from), bytes);
    enqueue(stream, [=] { std::memcpy(to, staged.data(), bytes); });
  }
  return allocation_of(to) ? cudaSuccess : cudaStreamSynchronize(stream);
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t bytes,
                                cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  cudaMemcpyAsync(to, from, bytes, kind, nullptr);
  return cudaStreamSynchronize(nullptr);
}
}
