// Groups collectives into launches, and keeps track of those that are under way.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "core/communicator.h"
#include "core/transport.h"

namespace fastdp {

// The latest of a series of launches, each of which is made when the one before has arrived.
using Progress = std::shared_ptr<uint64_t>;

// Reports wait for the next launch, and leave with it in one allreduce that folds them: see fold.h.
// Those that are to be added up take a second.
//
// A library on the host charges for each collective. So there, while they are few and small, all
// ranks' reports can instead be a trailer to an fp32 allreduce, at 16 bits to a float. Each rank
// writes zeros in the others' places.
//
//   | gradients | rank 0's reports | rank 1's | ... |
class LaunchQueue {
 public:
  // One launch's data, and what is to be done when it has arrived, which may be to launch more.
  struct Payload {
    std::optional<Transfer> transfer;
    std::function<void()> then = nullptr;
    bool takes_trailer = false;  // its data is followed by trailer_capacity() spare bytes
  };

  LaunchQueue(Device& device, const Plan& plan, int rank,
              std::shared_ptr<Communicator> communicator);

  int64_t bytes() const;
  int64_t trailer_capacity() const;

  // As Transport's.
  uint64_t* report() const { return report_.as<uint64_t>() + reported_words_; }
  void open(uint64_t operation, int64_t words, Receiver receive);
  void exchange(int64_t words, Receiver receive);

  // Returns the launch's number, counting from 1.
  uint64_t launch(Payload payload);
  uint64_t launched() const { return launched_; }
  // Finishes the launches up to that one, in order.
  void wait_for(uint64_t number);
  void wait_for(const Progress& progress) {
    for (uint64_t done = 0; done != *progress;) wait_for(done = *progress);
  }
  // Launches any reports, and finishes everything.
  void drain();

 private:
  struct Report {
    int64_t first_word, words;
    Receiver receive;
    Buffer folded = {};  // unless it is in a trailer
  };

  struct Launch {
    std::vector<Transfer> transfers;  // the first carries the reports, if there are any
    std::vector<Report> reports;
    int64_t trailer_words = 0;  // of each rank, or 0 if the reports are folded
    std::function<void()> then = nullptr;
    uint64_t last_transfer = 0;  // its number in the communicator's sequence
  };

  int64_t trailer_bytes(int64_t words) const;
  float* trailer_of(const Launch& launch) const;
  void place_reports(Launch& launch, const Buffer& board) const;
  void write_report(const Launch& launch, const Report& report);
  void pair_up(uint64_t operation, const Launch& launch);
  void start(Launch& launch);
  void finish(const Launch& launch);

  Device& device_;
  int rank_;
  int ranks_;
  Buffer report_, opening_board_, board_, header_board_;
  std::shared_ptr<Communicator> communicator_;
  std::optional<uint64_t> opening_;  // the operation whose header is first in `report_`
  std::vector<Report> reports_;
  int64_t reported_words_ = 0;
  std::deque<Launch> under_way_;
  uint64_t launched_ = 0;
};

}  // namespace fastdp
