// What the stand-in for NCCL sends through: a byte pipe in shared memory for each pair of ranks,
// which may be threads or processes.
#pragma once

#include <atomic>
#include <string>
#include <vector>

namespace simulation {

class Network {
 public:
  // A name for a new network. This process must live until every rank has joined.
  static std::string create();

  Network(const std::string& name, int ranks, int rank);
  ~Network();
  Network(const Network&) = delete;

  bool all_have_joined() const;

  // Sends out[r] to each rank r, while it fills in[r] with what r sends. Waits until that is done,
  // and returns true, or until abort(). One call at a time.
  bool exchange(const std::vector<std::string>& out, std::vector<std::string>& in);
  void wait_for_abort() const;

  // Ends our waits, and loses what we have sent that has not arrived.
  void abort();
  bool is_aborted() const { return aborted_; }
  // Whether an exchange has waited for a rank that has aborted, closed its end or exited.
  bool has_lost_a_rank() const { return lost_; }

  const int ranks, rank;

 private:
  struct Pipe;

  Pipe& pipe(int from, int to) const;
  size_t mapped_bytes() const;
  size_t write(int to, const char* data, size_t bytes);
  size_t read(int from, char* data, size_t bytes);
  bool has_left(int other) const;

  int file_;
  Pipe* pipes_;
  std::atomic<bool> aborted_{false}, lost_{false};
};

}  // namespace simulation
