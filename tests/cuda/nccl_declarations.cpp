// Compiles only if csrc/cuda/nccl_api.h agrees with NCCL's own header. See test_nccl_header.py.
#include <nccl.h>

#include <type_traits>

#include "cuda/nccl_api.h"

using namespace fastdp::cuda::nccl;

// NCCL's name for one of our types.
template <class T>
struct Their {
  using type = T;
};
template <class T>
using Theirs = typename Their<T>::type;
template <class T>
struct Their<T*> {
  using type = Theirs<T>*;
};
template <class Returned, class... Arguments>
struct Their<Returned(Arguments...)> {
  using type = Theirs<Returned>(Theirs<Arguments>...);
};
#define STANDS_FOR(ours, theirs) \
  template <>                    \
  struct Their<ours> {           \
    using type = theirs;         \
  }
STANDS_FOR(Comm, ncclComm);
STANDS_FOR(Config, ncclConfig_t);
STANDS_FOR(Reduction, ncclRedOp_t);
STANDS_FOR(Result, ncclResult_t);
STANDS_FOR(Type, ncclDataType_t);
STANDS_FOR(UniqueId, ncclUniqueId);

#define SAME_SIGNATURE(name) \
  static_assert(std::is_same_v<Theirs<decltype(Api::name)>, decltype(&nccl##name)>);
FASTDP_NCCL_FUNCTIONS(SAME_SIGNATURE)
#define COUNT(name) +1
static_assert(sizeof(Api) == (FASTDP_NCCL_FUNCTIONS(COUNT)) * sizeof(void*), "one is never loaded");

template <class T>
constexpr bool kSameSize = sizeof(T) == sizeof(Theirs<T>) && alignof(T) == alignof(Theirs<T>);
static_assert(kSameSize<Reduction> && kSameSize<Result> && kSameSize<Type> && kSameSize<UniqueId>);

static_assert(int(Result::kSuccess) == ncclSuccess && int(Result::kInProgress) == ncclInProgress);
static_assert(int(Type::kUint8) == ncclUint8 && int(Type::kFloat16) == ncclFloat16);
static_assert(int(Type::kFloat32) == ncclFloat32 && int(Type::kBFloat16) == ncclBfloat16);
static_assert(int(Type::kInt64) == ncclInt64 && int(Type::kFloat64) == ncclFloat64);
static_assert(int(Reduction::kSum) == ncclSum && int(Reduction::kMax) == ncclMax);

constexpr ncclConfig_t kTheirs = NCCL_CONFIG_INITIALIZER;
constexpr Config kOurs;
static_assert(kOurs.magic == kTheirs.magic && kOurs.version <= kTheirs.version);
static_assert(kOurs.cluster_size == kTheirs.cgaClusterSize);
static_assert(offsetof(Config, size) == offsetof(ncclConfig_t, size));
static_assert(offsetof(Config, magic) == offsetof(ncclConfig_t, magic));
static_assert(offsetof(Config, version) == offsetof(ncclConfig_t, version));
static_assert(offsetof(Config, blocking) == offsetof(ncclConfig_t, blocking));
static_assert(offsetof(Config, cluster_size) == offsetof(ncclConfig_t, cgaClusterSize));
static_assert(sizeof(Config) == offsetof(ncclConfig_t, minCTAs));
