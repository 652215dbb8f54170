// The part of NCCL's interface that we use, declared here so that building needs no NCCL.
// tests/cuda/nccl_declarations.cpp checks every line against NCCL's own header.
#pragma once

#include <cuda_runtime_api.h>

#include <climits>
#include <cstddef>
#include <string>

namespace fastdp::cuda::nccl {

struct Comm;

struct UniqueId {
  char bytes[128];
};

enum class Result : int { kSuccess = 0, kInProgress = 7 };
enum class Type : int {
  kUint8 = 1,
  kInt64 = 4,
  kFloat16 = 6,
  kFloat32 = 7,
  kFloat64 = 8,
  kBFloat16 = 9
};
enum class Reduction : int { kSum = 0, kMax = 2 };

inline bool is_error(Result result) {
  return result != Result::kSuccess && result != Result::kInProgress;
}

// The start of ncclConfig_t. NCCL reads `size` bytes and gives the later fields their defaults.
struct Config {
  size_t size = sizeof(Config);
  unsigned magic = 0xcafebeef;
  unsigned version = 21700;
  int blocking = 1;
  int cluster_size = INT_MIN;  // unset; it would otherwise be read from this struct's padding
};

// Each is the function whose name is "nccl" and the member's.
struct Api {
  Result (*GetVersion)(int*);
  const char* (*GetErrorString)(Result);
  const char* (*GetLastError)(Comm*);
  Result (*GetUniqueId)(UniqueId*);
  Result (*CommInitRankConfig)(Comm**, int, UniqueId, int, Config*);
  Result (*CommGetAsyncError)(Comm*, Result*);
  Result (*CommFinalize)(Comm*);
  Result (*CommDestroy)(Comm*);
  Result (*CommAbort)(Comm*);
  Result (*GroupStart)();
  Result (*GroupEnd)();
  Result (*AllReduce)(const void*, void*, size_t, Type, Reduction, Comm*, cudaStream_t);
  Result (*ReduceScatter)(const void*, void*, size_t, Type, Reduction, Comm*, cudaStream_t);
  Result (*AllGather)(const void*, void*, size_t, Type, Comm*, cudaStream_t);
  Result (*Broadcast)(const void*, void*, size_t, Type, int, Comm*, cudaStream_t);
  Result (*Send)(const void*, size_t, Type, int, Comm*, cudaStream_t);
  Result (*Recv)(void*, size_t, Type, int, Comm*, cudaStream_t);
};

#define FASTDP_NCCL_FUNCTIONS(X) \
  X(GetVersion)                  \
  X(GetErrorString)              \
  X(GetLastError)                \
  X(GetUniqueId)                 \
  X(CommInitRankConfig)          \
  X(CommGetAsyncError)           \
  X(CommFinalize)                \
  X(CommDestroy)                 \
  X(CommAbort)                   \
  X(GroupStart)                  \
  X(GroupEnd)                    \
  X(AllReduce)                   \
  X(ReduceScatter)               \
  X(AllGather)                   \
  X(Broadcast)                   \
  X(Send)                        \
  X(Recv)

// The NCCL that torch has loaded: a second copy in one process would not work. Throws if none is.
const Api& api();

// Such as "2.28.9", or "not loaded".
std::string version();

// A message for a call that did not succeed.
std::string describe(const char* call, Result result);

}  // namespace fastdp::cuda::nccl
