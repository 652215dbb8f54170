// What the CUDA part of the build offers. It names no CUDA type, and a build without CUDA links
// absent.cpp in its place.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <utility>

#include "core/collective_transport.h"

namespace fastdp::cuda {

// The toolkit and architectures that were built, or "" if none were. Does not start CUDA.
std::string build_description();

// One GPU with its side stream and watchdog, shared by every engine on `group`.
std::shared_ptr<Device> make_device(int gpu, const Group& group);

// For destructors: see SideStream::when_idle.
void when_idle(const std::shared_ptr<Device>& device, std::function<void()> release);

// Collective. `device` must come from make_device. `options` are the bytes of an ncclConfig_t, or
// none for NCCL's defaults. Whether the communicator blocks is not taken from them.
std::shared_ptr<Communicator> make_nccl_communicator(std::shared_ptr<Device> device,
                                                     const Group& group,
                                                     const std::string& options = "");

// NCCL may never notice that a rank has gone, and cannot say which. These let another thread find
// out: see fastdp/parallel/peers/side_channel.py.

// The seconds for which the stream has waited for a collective, and its failure or "".
std::pair<double, std::string> stream_state(const std::shared_ptr<Device>& device);
// See Watchdog::rank_has_left.
void rank_has_left(const std::shared_ptr<Device>& device, const std::string& reason);

// Collective. Throws UnavailableError on every rank unless all can reach each other's memory.
// The shard, which no other rank maps, comes from `allocate` if that is given.
std::shared_ptr<Transport> make_peer_transport(std::shared_ptr<Device> device, const Plan& plan,
                                               const Group& group,
                                               const Allocate& allocate = nullptr);

}  // namespace fastdp::cuda
