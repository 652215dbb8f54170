// A build without CUDA must say how to get one with it.
#include <string>

#include "cuda/backend.h"
#include "native/check.h"

int main() {
  std::string message;
  try {
    fastdp::cuda::make_device(0, {});
  } catch (const fastdp::InputError& error) {
    message = error.what();
  }
  CHECK(message.find("FASTDP_CUDA=1 pip install") != std::string::npos, message);
}
