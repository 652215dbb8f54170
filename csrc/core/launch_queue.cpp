#include "core/launch_queue.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace fastdp {
namespace {

constexpr int64_t kWord = sizeof(uint64_t);

// A float holds these exactly, and so does its sum with zeros in any order.
using Digit = uint16_t;

int64_t trailer_bytes(const Buffer& board) { return board.bytes / sizeof(Digit) * sizeof(float); }

}  // namespace

LaunchQueue::LaunchQueue(Device& device, const Plan& plan, int rank,
                         std::shared_ptr<Communicator> communicator)
    : device_(device),
      rank_(rank),
      ranks_(plan.ranks),
      report_(device.allocate_staging(report_capacity(plan) * kWord)),
      opening_board_(device.allocate_staging(ranks_ * report_.bytes)),
      board_(device.allocate_staging(ranks_ * report_.bytes)),
      header_board_(device.allocate_staging(ranks_ * kHeaderWords * kWord)),
      communicator_(std::move(communicator)) {}

int64_t LaunchQueue::bytes() const {
  return report_.bytes + opening_board_.bytes + board_.bytes + header_board_.bytes;
}

int64_t LaunchQueue::trailer_capacity() const { return trailer_bytes(board_); }

float* LaunchQueue::Launch::trailer() const {
  if (reports.empty() || transfers.front().collective != Collective::kAllReduce) return nullptr;
  const Buffer& data = transfers.front().data;
  return reinterpret_cast<float*>(data.at(data.bytes - trailer_bytes(board)));
}

void LaunchQueue::open(uint64_t operation, int64_t words, Receiver receive) {
  wait_for(launched_);  // weights may still be gathering
  opening_ = operation;
  exchange(words, std::move(receive));
}

void LaunchQueue::exchange(int64_t words, Receiver receive) {
  reports_.push_back({reported_words_, words, std::move(receive)});
  reported_words_ += words;
}

uint64_t LaunchQueue::launch(Payload payload) {
  Launch launch{{}, {}, std::exchange(reports_, {}), std::move(payload.then)};
  if (const int64_t bytes = std::exchange(reported_words_, 0) * kWord) {
    launch.board = (opening_ ? opening_board_ : board_).slice(0, ranks_ * bytes);
    device_.copy(launch.board.at(rank_ * bytes), report_.at(0), bytes);
    if (payload.takes_trailer) {
      payload.transfer->data.bytes += trailer_bytes(launch.board);
    } else {
      launch.transfers.push_back({Collective::kAllGather, DType::kByte, launch.board});
    }
  }
  if (payload.transfer) launch.transfers.push_back(std::move(*payload.transfer));
  if (opening_) pair_up(*std::exchange(opening_, std::nullopt), launch);
  start(launch);
  under_way_.push_back(std::move(launch));
  return ++launched_;
}

void LaunchQueue::wait_for(uint64_t number) {
  while (launched_ - under_way_.size() < number) {
    const Launch launch = std::move(under_way_.front());
    under_way_.pop_front();
    finish(launch);
  }
}

void LaunchQueue::drain() {
  if (!reports_.empty()) launch({});
  wait_for(launched_);
}

// Unless `launch` is what the others expect, first compares headers in a launch that is.
void LaunchQueue::pair_up(uint64_t operation, const Launch& launch) {
  Opening actual{operation, launch.board.bytes, {}};
  for (const Transfer& transfer : launch.transfers) {
    actual.transfers.push_back(transfer.shape());
  }
  const Opening* forecast = communicator_->forecast.next();
  const Opening header_alone{operation,
                             header_board_.bytes,
                             {{Collective::kAllGather, DType::kByte, header_board_.bytes}}};
  const Opening expected = forecast ? *forecast : header_alone;
  communicator_->forecast.record(actual);
  if (expected == actual) return;

  Launch dummy{{}, {}, {{0, kHeaderWords, launch.reports.front().receive}}};
  for (const TransferShape& shape : expected.transfers) {
    // Only a wrong forecast allocates.
    const Buffer data = forecast ? device_.allocate_staging(shape.bytes) : header_board_;
    dummy.transfers.push_back({shape.collective, shape.dtype, data, shape.subgroup});
  }
  const Transfer& first = dummy.transfers.front();
  dummy.board = first.collective == Collective::kAllGather
                    ? first.data
                    : device_.allocate_staging(expected.board_bytes);
  device_.copy(dummy.board.at(rank_ * (dummy.board.bytes / ranks_)), report_.at(0),
               kHeaderWords * kWord);
  start(dummy);
  finish(dummy);
}

void LaunchQueue::start(Launch& launch) {
  if (float* const trailer = launch.trailer()) {
    const int64_t digits = launch.board.bytes / sizeof(Digit), each = digits / ranks_;
    std::fill_n(trailer, digits, 0);
    for (int64_t i = rank_ * each; i < (rank_ + 1) * each; ++i) {
      Digit digit;
      std::memcpy(&digit, launch.board.at(i * sizeof digit), sizeof digit);
      trailer[i] = digit;
    }
  }
  for (const Transfer& transfer : launch.transfers) {
    launch.last_transfer = communicator_->start(transfer);
  }
}

// Receivers come after all waits: one may throw, and borrowed memory must be out of use by then.
void LaunchQueue::finish(const Launch& launch) {
  const float* const trailer = launch.trailer();
  if (!launch.reports.empty() && !trailer) {
    // Reports are tiny, so the time that they take is that of the slowest rank's arrival.
    const Stopwatch::Lap lap(device_.stopwatch, Stopwatch::kWaiting);
    communicator_->wait_for(launch.last_transfer + 1 - launch.transfers.size());
  }
  communicator_->wait_for(launch.last_transfer);
  const Buffer& board = launch.board;
  for (size_t i = 0; trailer && i < board.bytes / sizeof(Digit); ++i) {
    const Digit digit = static_cast<Digit>(trailer[i]);
    std::memcpy(board.at(i * sizeof digit), &digit, sizeof digit);
  }
  for (const Report& report : launch.reports) {
    report.receive({board.as<uint64_t>() + report.first_word, ranks_, board.bytes / ranks_ / kWord},
                   report.words);
  }
  if (launch.then) launch.then();
}

}  // namespace fastdp
