// Two ranks that are real processes, over shared memory: what they leave behind, what a forked
// child gets, and what becomes of a rank whose peer has gone.
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "native/model.h"

namespace fastdp::test {
namespace {

Group group_over(int socket, int rank) {
  Group group = group_for_thread(rank, 2);
  group.all_gather = [=](const std::string& ours) {
    const std::string message = "." + ours;  // an empty one would read as the end
    char theirs[4096];
    CHECK(send(socket, message.data(), message.size(), 0) > 0, "rank ", 1 - rank, " has gone");
    const ssize_t length = recv(socket, theirs, sizeof theirs, 0);
    CHECK(length > 0, "rank ", 1 - rank, " has gone");
    std::vector<std::string> all(2, ours);
    all[1 - rank].assign(theirs + 1, length - 1);
    return all;
  };
  return group;
}

struct Trained {
  explicit Trained(const Group& group) : self(connect(group)), model(self) { step(); }

  static CpuRank connect(const Group& group) {
    CpuRank self{plan_of({20000, 77}, Role::kSharded, 2), group.rank,
                 std::make_shared<cpu::CpuDevice>()};
    self.device->set_threads(1 + group.rank);  // the ranks must still agree on the size of a chunk
    self.transport = cpu::make_shared_memory_transport(self.device, *self.plan, group);
    return self;
  }

  void step() {
    model.backward();
    model.engine.step(model.sgd(), 0);
  }

  CpuRank self;
  Model model;
};

int64_t entries_in(const char* folder) {
  return std::distance(std::filesystem::directory_iterator(folder), {});
}

int64_t mapped_pages() {
  int64_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages;
  return pages;
}

int shared_mappings() {
  std::ifstream maps("/proc/self/maps");
  int count = 0;
  for (std::string line; std::getline(maps, line);) count += line.find("memfd:fastdp") != line.npos;
  return count;
}

void expect_success(pid_t child) {
  int status = -1;
  waitpid(child, &status, 0);
  CHECK(status == 0, "a process ended with status ", status);
}

void check_nothing_is_left(const Group& group) {
  Trained{group};
  const int64_t files = entries_in("/proc/self/fd"), threads = entries_in("/proc/self/task");
  const int64_t pages = mapped_pages();
  constexpr int kModels = 200;
  for (int i = 0; i < kModels; ++i) Trained(group).model.expect_weights(-1);
  CHECK(entries_in("/proc/self/fd") == files, "descriptors were left");
  CHECK(entries_in("/proc/self/task") == threads, "threads were left");
  CHECK(shared_mappings() == 0, "shared memory was left");
  CHECK(mapped_pages() - pages < kModels, mapped_pages() - pages, " pages were left");
}

void check_forked_child(const Group& group) {
  auto trained = std::make_unique<Trained>(group);
  CHECK(shared_mappings() > 0, "the test cannot see shared memory");
  const Buffer staging = trained->self.device->allocate_staging(4096);
  staging.at(0)[0] = 1;
  if (const pid_t child = fork()) {
    expect_success(child);
  } else {
    CHECK(shared_mappings() == 0 && staging.at(0)[0] == 0,
          "a child has its parent's staging memory");
    trained->model.expect_weights(-1);
    expect_error<TrainingError>({"a forked process"}, [&] { trained->step(); });
    trained->model.engine.fail("only the child has failed");
    // The child may have put anything where the parent has its shard.
    char* const reused = trained->self.transport->shard().at(0);
    CHECK(mmap(reused, 4096, PROT_READ | PROT_WRITE, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1,
               0) == reused,
          errno);
    trained.reset();
    _exit(*static_cast<volatile char*>(reused));
  }
  // Long enough for rank 1 to look whether rank 0 is still there.
  if (group.rank == 0) std::this_thread::sleep_for(std::chrono::milliseconds(100));
  trained->step();
  trained->model.expect_weights(-2);
}

void check_departure(const Group& group) {
  Trained trained(group);
  if (group.rank == 1) return;
  expect_error<TrainingError>({"rank 1 has exited or closed its model"}, [&] { trained.step(); });
  CHECK(trained.model.engine.intact(), "the last whole step cannot be saved");
}

}  // namespace
}  // namespace fastdp::test

int main() {
  using namespace fastdp::test;
  int sockets[2];
  CHECK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets) == 0, errno);
  const pid_t other = fork();
  const int rank = other == 0;
  close(sockets[1 - rank]);
  const fastdp::Group group = group_over(sockets[rank], rank);
  check_nothing_is_left(group);
  check_forked_child(group);
  check_departure(group);
  if (rank == 0) expect_success(other);
}
