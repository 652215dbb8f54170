#include "cuda/simulation/network.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstring>

#include "cuda/simulation/simulation.h"
#include "native/check.h"

namespace simulation {
namespace {

using std::chrono::microseconds;

constexpr size_t kPipeBytes = 512 << 10;
constexpr microseconds kPoll{100};
constexpr int kPollsPerLookForLostRanks = 100;

int64_t now_us() {
  const auto now = std::chrono::steady_clock::now().time_since_epoch();
  return std::chrono::duration_cast<microseconds>(now).count();
}

// Each rank locks one byte of the file, and the system drops that lock however the rank ends.
struct flock lock_of(int rank, short type = F_WRLCK) {
  struct flock lock{};
  lock.l_type = type;
  lock.l_start = rank;
  lock.l_len = 1;
  return lock;
}

}  // namespace

// Starts as zeros. The reader writes `read`, and the writer all the rest.
struct Network::Pipe {
  std::atomic<bool> joined, cut;
  std::atomic<size_t> written, read;
  std::atomic<int64_t> arrival_us;  // of the bytes that have not been read
  char ring[kPipeBytes];
};

std::string Network::create() {
  return fastdp::text("/proc/", getpid(), "/fd/", memfd_create("simulated-nccl", MFD_CLOEXEC));
}

Network::Network(const std::string& name, int ranks, int rank)
    : ranks(ranks), rank(rank), file_(open(name.c_str(), O_RDWR | O_CLOEXEC)) {
  const struct flock lock = lock_of(rank);
  CHECK(
      file_ >= 0 && ftruncate(file_, mapped_bytes()) == 0 && fcntl(file_, F_OFD_SETLK, &lock) == 0,
      "rank ", rank, " cannot join ", name, ": ", std::strerror(errno));
  pipes_ = static_cast<Pipe*>(
      mmap(nullptr, mapped_bytes(), PROT_READ | PROT_WRITE, MAP_SHARED, file_, 0));
  pipe(rank, rank).joined = true;
}

Network::~Network() {
  munmap(pipes_, mapped_bytes());
  close(file_);
}

Network::Pipe& Network::pipe(int from, int to) const { return pipes_[from * ranks + to]; }
size_t Network::mapped_bytes() const { return sizeof(Pipe) * ranks * ranks; }

bool Network::all_have_joined() const {
  for (int other = 0; other < ranks; ++other) {
    if (!pipe(other, other).joined) return false;
  }
  return true;
}

bool Network::has_left(int other) const {
  struct flock lock = lock_of(other);
  return other != rank && fcntl(file_, F_OFD_GETLK, &lock) == 0 && lock.l_type == F_UNLCK;
}

void Network::abort() {
  aborted_ = true;
  for (int other = 0; other < ranks; ++other) {
    if (pipe(rank, other).arrival_us > now_us()) pipe(rank, other).cut = true;
  }
  const struct flock lock = lock_of(rank, F_UNLCK);
  fcntl(file_, F_OFD_SETLK, &lock);
}

void Network::wait_for_abort() const {
  while (!aborted_) std::this_thread::sleep_for(kPoll);
}

size_t Network::write(int to, const char* data, size_t bytes) {
  Pipe& out = pipe(rank, to);
  const size_t start = out.written % kPipeBytes;
  bytes = std::min({bytes, kPipeBytes - start, kPipeBytes - (out.written - out.read)});
  if (bytes == 0) return 0;
  std::memcpy(out.ring + start, data, bytes);
  if (rank == 0 && to != 0) out.arrival_us = now_us() + settings.network_delay_us;
  out.written += bytes;
  return bytes;
}

size_t Network::read(int from, char* data, size_t bytes) {
  Pipe& in = pipe(from, rank);
  const size_t start = in.read % kPipeBytes;
  bytes = std::min({bytes, kPipeBytes - start, in.written - in.read});
  if (in.arrival_us > now_us() || in.cut) return 0;
  std::memcpy(data, in.ring + start, bytes);
  in.read += bytes;
  return bytes;
}

bool Network::exchange(const std::vector<std::string>& out, std::vector<std::string>& in) {
  std::vector<size_t> sent(ranks), received(ranks);
  for (int polls = 1; !aborted_; ++polls) {
    bool finished = true, moved = false;
    for (int other = 0; other < ranks; ++other) {
      size_t &put = sent[other], &got = received[other];
      // Asked first: a rank that sends its part and then leaves has not been lost.
      const bool left = polls % kPollsPerLookForLostRanks == 0 && has_left(other);
      const size_t before = put + got;
      put += write(other, out[other].data() + put, out[other].size() - put);
      got += read(other, in[other].data() + got, in[other].size() - got);
      if (put == out[other].size() && got == in[other].size()) continue;
      finished = false;
      moved |= put + got > before;
      if (left && put + got == before) lost_ = true;
    }
    if (finished) return true;
    if (!moved) std::this_thread::sleep_for(kPoll);
  }
  return false;
}

}  // namespace simulation
