// A process per rank on this machine, without torch.distributed.
#pragma once

#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <set>

#include "core/group.h"
#include "harness.h"

namespace fastdp::bench {

// Memory that the ranks inherit, for Group::all_gather.
class Mailboxes {
 public:
  static constexpr int kMaxRanks = 256;

  static Mailboxes& make(int ranks) {
    if (ranks > kMaxRanks) throw InputError(text("pass at most ", kMaxRanks, " ranks"));
    void* memory =
        mmap(nullptr, sizeof(Mailboxes), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) throw TrainingError("cannot map memory for the ranks to meet in");
    return *new (memory) Mailboxes(ranks);
  }

  // These waits have no deadline, because the parent ends all ranks as soon as one fails.
  std::vector<std::string> all_gather(int rank, const std::string& ours) {
    boxes_[rank].length = ours.copy(boxes_[rank].data, sizeof boxes_[rank].data);
    pthread_barrier_wait(&barrier_);
    std::vector<std::string> all;
    for (int other = 0; other < ranks_; ++other) {
      all.emplace_back(boxes_[other].data, boxes_[other].length);
    }
    pthread_barrier_wait(&barrier_);
    return all;
  }

 private:
  explicit Mailboxes(int ranks) : ranks_(ranks) {
    pthread_barrierattr_t shared;
    pthread_barrierattr_init(&shared);
    pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
    pthread_barrier_init(&barrier_, &shared, ranks);
  }

  int ranks_;
  pthread_barrier_t barrier_;
  struct {
    size_t length;
    char data[4096];
  } boxes_[kMaxRanks];
};

// Calls body(group) in each. Call it before CUDA starts, which does not survive a fork.
inline void in_processes(int ranks, const std::function<void(const Group&)>& body) {
  Mailboxes& mailboxes = Mailboxes::make(ranks);
  std::set<pid_t> running;
  for (int rank = 0; rank < ranks; ++rank) {
    const pid_t child = fork();
    if (child < 0) throw TrainingError(text("cannot start rank ", rank));
    if (child == 0) {
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      const auto gather = [&](const std::string& ours) { return mailboxes.all_gather(rank, ours); };
      std::exit(report_errors([&] { body({rank, ranks, Seconds(120), gather}); }));
    }
    running.insert(child);
  }
  bool failed = false;
  while (!running.empty()) {
    int status = 0;
    running.erase(wait(&status));
    failed |= status != 0;
    for (const pid_t child : failed ? running : std::set<pid_t>{}) kill(child, SIGKILL);
  }
  if (failed) throw TrainingError("a rank failed, or was killed for lack of memory");
}

}  // namespace fastdp::bench
