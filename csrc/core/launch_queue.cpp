#include "core/launch_queue.h"

#include <utility>

namespace fastdp {
namespace {

constexpr int64_t kWord = sizeof(uint64_t);

// A float holds these exactly, and so does its sum with zeros in any order.
using Digit = uint16_t;
constexpr int64_t kDigitBits = 8 * sizeof(Digit), kDigitsPerWord = kWord / sizeof(Digit);

// A launch has a flag for each parameter at most.
int64_t board_bytes(const Plan& plan) {
  return key_count(report_capacity(plan), {0, plan.size() / 64 + 1}) * kWord;
}

}  // namespace

LaunchQueue::LaunchQueue(Device& device, const Plan& plan, int rank,
                         std::shared_ptr<Communicator> communicator)
    : device_(device),
      rank_(rank),
      ranks_(plan.ranks),
      report_(device.allocate_staging(report_capacity(plan) * kWord)),
      opening_board_(device.allocate_staging(board_bytes(plan))),
      board_(device.allocate_staging(board_bytes(plan))),
      header_board_(device.allocate_staging(key_count(kHeaderWords, {}) * kWord)),
      communicator_(std::move(communicator)) {
  if (ranks_ > kMostRanks) throw InputError(text("fastdp takes at most ", kMostRanks, " ranks"));
}

int64_t LaunchQueue::bytes() const {
  return report_.bytes + opening_board_.bytes + board_.bytes + header_board_.bytes;
}

int64_t LaunchQueue::trailer_capacity() const { return trailer_bytes(report_.bytes / kWord); }

int64_t LaunchQueue::trailer_bytes(int64_t words) const {
  return ranks_ * words * kDigitsPerWord * sizeof(float);
}

float* LaunchQueue::trailer_of(const Launch& launch) const {
  const Buffer& data = launch.transfers.front().data;
  return reinterpret_cast<float*>(data.at(data.bytes - trailer_bytes(launch.trailer_words)));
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
  Launch launch{{}, std::exchange(reports_, {}), 0, std::move(payload.then)};
  const int64_t words = std::exchange(reported_words_, 0);
  if (payload.takes_trailer) {
    launch.trailer_words = words;
    payload.transfer->data.bytes += trailer_bytes(words);
  } else {
    place_reports(launch, opening_ ? opening_board_ : board_);
  }
  if (payload.transfer) launch.transfers.push_back(std::move(*payload.transfer));
  if (opening_) pair_up(*std::exchange(opening_, std::nullopt), launch);
  start(launch);
  under_way_.push_back(std::move(launch));
  return ++launched_;
}

// All keys come first, and so the header's are where any other operation has them.
void LaunchQueue::place_reports(Launch& launch, const Buffer& board) const {
  int64_t end = 0;
  for (const Collective fold : {Collective::kMaximum, Collective::kTotal}) {
    const int64_t start = end;
    for (Report& report : launch.reports) {
      const Receiver& receiver = report.receive;
      if (receiver.wants_sums != (fold == Collective::kTotal)) continue;
      const int64_t words =
          receiver.wants_sums ? report.words : key_count(report.words, receiver.flags);
      report.folded = board.slice(end, words * kWord);
      end += report.folded.bytes;
    }
    if (end > start)
      launch.transfers.push_back({fold, DType::kByte, board.slice(start, end - start)});
  }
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
  Opening actual{operation, launch.trailer_words, {}};
  for (const Transfer& transfer : launch.transfers) {
    actual.transfers.push_back(transfer.shape());
  }
  const Opening* forecast = communicator_->forecast.next();
  const Opening header_alone{
      operation, 0, {{Collective::kMaximum, DType::kByte, header_board_.bytes}}};
  const Opening expected = forecast ? *forecast : header_alone;
  communicator_->forecast.record(actual);
  if (expected == actual) return;

  Launch dummy{{}, {{0, kHeaderWords, launch.reports.front().receive}}, expected.trailer_words};
  for (const TransferShape& shape : expected.transfers) {
    // Only a wrong forecast allocates.
    const Buffer data = forecast ? device_.allocate_staging(shape.bytes) : header_board_;
    dummy.transfers.push_back({shape.collective, shape.dtype, data, shape.subgroup});
  }
  dummy.reports.front().folded = dummy.transfers.front().data;
  start(dummy);
  finish(dummy);
}

void LaunchQueue::write_report(const Launch& launch, const Report& report) {
  const uint64_t* const words = report_.as<uint64_t>() + report.first_word;
  if (launch.trailer_words) {
    float* const to =
        trailer_of(launch) + (rank_ * launch.trailer_words + report.first_word) * kDigitsPerWord;
    for (int64_t i = 0; i < report.words * kDigitsPerWord; ++i) {
      to[i] = static_cast<Digit>(words[i / kDigitsPerWord] >> i % kDigitsPerWord * kDigitBits);
    }
  } else if (report.receive.wants_sums) {
    device_.copy(report.folded.at(0), words, report.words * kWord);
  } else {
    device_.write_keys(
        {words, report.words, report.receive.flags, rank_, report.folded.as<uint64_t>()});
  }
}

void LaunchQueue::start(Launch& launch) {
  if (launch.trailer_words) device_.zero(trailer_of(launch), trailer_bytes(launch.trailer_words));
  for (const Report& report : launch.reports) write_report(launch, report);
  for (const Transfer& transfer : launch.transfers) {
    launch.last_transfer = communicator_->start(transfer);
  }
}

// Receivers come after all waits: one may throw, and borrowed memory must be out of use by then.
void LaunchQueue::finish(const Launch& launch) {
  if (!launch.reports.empty() && !launch.trailer_words) {
    // Reports are tiny, so the time that they take is that of the slowest rank's arrival.
    const Stopwatch::Lap lap(device_.stopwatch, Stopwatch::kWaiting);
    communicator_->wait_for(launch.last_transfer + 1 - launch.transfers.size());
  }
  communicator_->wait_for(launch.last_transfer);
  std::vector<uint64_t> trailed(ranks_ * launch.trailer_words);
  for (size_t i = 0; i < trailed.size() * kDigitsPerWord; ++i) {
    const uint64_t digit = static_cast<Digit>(trailer_of(launch)[i]);
    trailed[i / kDigitsPerWord] |= digit << i % kDigitsPerWord * kDigitBits;
  }
  for (const Report& report : launch.reports) {
    const Board board =
        launch.trailer_words
            ? Board{trailed.data() + report.first_word, ranks_, launch.trailer_words}
            : Board{report.folded.as<uint64_t>(), 1, 0, !report.receive.wants_sums};
    report.receive(board, report.words);
  }
  if (launch.then) launch.then();
}

}  // namespace fastdp
