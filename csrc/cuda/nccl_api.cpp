#include "cuda/nccl_api.h"

#include <dlfcn.h>

#include "core/error.h"
#include "cuda/runtime.h"

namespace fastdp::cuda::nccl {
namespace {

Api find_functions() {
  void* library = dlopen("libnccl.so.2", RTLD_NOW | RTLD_NOLOAD);
  // A torch built from source may have NCCL linked into its own library.
  if (!library) library = dlopen("libtorch_cuda.so", RTLD_NOW | RTLD_NOLOAD);
  const auto find = [&](const char* name) {
    // In the order in which torch's own calls are resolved, so a preloaded NCCL serves both.
    if (void* function = dlsym(RTLD_DEFAULT, name)) return function;
    if (void* function = library ? dlsym(library, name) : nullptr) return function;
    throw TrainingError(text("cannot find ", name,
                             " in this process. Install a CUDA build of torch, which brings NCCL, "
                             "or name libnccl.so.2 in LD_PRELOAD."));
  };
  Api found;
#define FASTDP_FIND(name) found.name = reinterpret_cast<decltype(found.name)>(find("nccl" #name));
  FASTDP_NCCL_FUNCTIONS(FASTDP_FIND)
#undef FASTDP_FIND
  return found;
}

}  // namespace

const Api& api() {
  static const Api found = find_functions();
  return found;
}

std::string version() {
  try {
    int code = 0;
    api().GetVersion(&code);
    return text(code / 10000, ".", code / 100 % 100, ".", code % 100);
  } catch (const TrainingError&) {
    return "not loaded";
  }
}

std::string describe(const char* call, Result result) {
  const std::string detail = api().GetLastError(nullptr);
  return text(call, " failed: ", api().GetErrorString(result), detail.empty() ? "" : ": ", detail,
              " (", versions(),
              "). If another rank has failed, its output has the cause; otherwise run again with "
              "NCCL_DEBUG=INFO.");
}

}  // namespace fastdp::cuda::nccl
