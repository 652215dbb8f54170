// Stands in for the CUDA back end in a CPU-only build.
#include "cuda/backend.h"

namespace fastdp::cuda {
namespace {

[[noreturn]] void refuse() {
  throw InputError(
      "the model is on a GPU, but this fastdp was built without CUDA. Put the CUDA toolkit's nvcc "
      "on PATH and rebuild from the source folder: FASTDP_CUDA=1 pip install --force-reinstall "
      "--no-deps --no-cache-dir .");
}

}  // namespace

std::string build_description() { return ""; }

std::shared_ptr<Device> make_device(int, const Group&) { refuse(); }

void when_idle(const std::shared_ptr<Device>&, std::function<void()>) { refuse(); }

std::shared_ptr<Communicator> make_nccl_communicator(std::shared_ptr<Device>, const Group&,
                                                     const std::string&) {
  refuse();
}

std::pair<double, std::string> stream_state(const std::shared_ptr<Device>&) { refuse(); }

void rank_has_left(const std::shared_ptr<Device>&, const std::string&) { refuse(); }

std::shared_ptr<Transport> make_peer_transport(std::shared_ptr<Device>, const Plan&, const Group&,
                                               const Allocate&) {
  refuse();
}

}  // namespace fastdp::cuda
