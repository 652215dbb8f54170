// A collective library for ranks that are threads of one process. As with Gloo, transfers move on a
// thread of their own, so a sanitizer sees any use of their memory before the wait.
#pragma once

#include <algorithm>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <mutex>

#include "core/communicator.h"
#include "cpu/cpu_device.h"
#include "native/check.h"

namespace fastdp::test {

class ThreadNetwork {
 public:
  explicit ThreadNetwork(int ranks) : queues_(ranks), thread_([this] { serve(); }) {}
  ~ThreadNetwork() {
    change([&] { closed_ = true; });
    thread_.join();
  }

  struct Call : Transfer {
    std::vector<Exchange> exchanges = {};  // of an all-to-all, which has no `data`
  };

  void post(int rank, const Call& call) {
    change([&] { queues_[rank].push_back(call); });
  }

  // Until that many collectives are done.
  void await(int64_t count) {
    std::unique_lock lock(mutex_);
    CHECK(changed_.wait_for(lock, std::chrono::seconds(60), [&] { return done_ >= count; }),
          "some rank never started collective ", count);
  }

 private:
  template <class Body>
  void change(Body body) {
    const std::lock_guard lock(mutex_);
    body();
    changed_.notify_all();
  }

  void serve() {
    for (;;) {
      std::vector<Call> all;
      {
        std::unique_lock lock(mutex_);
        const auto is_empty = [](const auto& queue) { return queue.empty(); };
        changed_.wait(lock, [&] {
          return closed_ || std::none_of(queues_.begin(), queues_.end(), is_empty);
        });
        if (closed_) return;
        for (std::deque<Call>& queue : queues_) {
          all.push_back(std::move(queue.front()));
          queue.pop_front();
        }
      }
      run(all);
      change([&] { ++done_; });
    }
  }

  template <class T, class Combine>
  static std::string folded(const std::string& inputs, size_t bytes, Combine combine) {
    std::vector<T> values(inputs.size() / sizeof(T));
    std::memcpy(values.data(), inputs.data(), inputs.size());
    const size_t count = bytes / sizeof(T);
    for (size_t i = count; i < values.size(); ++i)
      values[i % count] = combine(values[i % count], values[i]);
    return {reinterpret_cast<const char*>(values.data()), bytes};
  }

  static void exchange(const std::vector<Call>& all) {
    for (int rank = 0; rank < static_cast<int>(all.size()); ++rank) {
      for (const Exchange& ours : all[rank].exchanges) {
        const std::vector<Exchange>& others = all[ours.rank].exchanges;
        const auto theirs = std::find_if(others.begin(), others.end(),
                                         [&](const Exchange& e) { return e.rank == rank; });
        CHECK(theirs != others.end() && theirs->received.bytes == ours.sent.bytes,
              "nobody receives what rank ", rank, " sends to rank ", ours.rank);
        std::memcpy(theirs->received.at(0), ours.sent.at(0), ours.sent.bytes);
      }
    }
  }

  void run(const std::vector<Call>& all) {
    const Collective collective = all.front().collective;
    const DType dtype = all.front().dtype;
    const Buffer& data = all.front().data;
    const int64_t ranks = all.size(), bytes = data.bytes, part = bytes / ranks;
    std::string inputs, result(bytes, '\0');
    for (const Transfer& theirs : all) {
      CHECK(theirs.collective == collective && theirs.dtype == dtype && theirs.data.bytes == bytes,
            "the ranks' collectives do not match");
      inputs.append(theirs.data.at(0), bytes);
    }
    if (collective == Collective::kAllToAll) return exchange(all);
    if (collective == Collective::kBroadcast) {
      result = inputs.substr(0, bytes);
    } else if (collective == Collective::kAllGather) {
      for (int rank = 0; rank < ranks; ++rank) {
        inputs.copy(&result[rank * part], part, rank * (bytes + part));
      }
    } else if (collective == Collective::kMaximum) {
      result = folded<int64_t>(inputs, bytes, [](int64_t a, int64_t b) { return std::max(a, b); });
    } else if (collective == Collective::kTotal) {
      result = folded<double>(inputs, bytes, std::plus<>());
    } else {
      const Sources terms{inputs.data(), bytes, static_cast<int>(ranks)};
      device_.sum(dtype, {{terms, result.data(), nullptr, bytes / size_of(dtype)}});
    }
    for (int rank = 0; rank < ranks; ++rank) {
      if (collective == Collective::kReduceScatter) {
        std::memset(all[rank].data.at(0), 0xff, bytes);  // the other parts are undefined
        result.copy(all[rank].data.at(rank * part), part, rank * part);
      } else {
        result.copy(all[rank].data.at(0), bytes);
      }
    }
  }

  cpu::CpuDevice device_{cpu::kPortable};
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<std::deque<Call>> queues_;
  int64_t done_ = 0;
  bool closed_ = false;
  std::thread thread_;
};

class ThreadCommunicator final : public Communicator {
 public:
  ThreadCommunicator(ThreadNetwork& network, int rank) : network_(network), rank_(rank) {}

  void maximum(const Buffer& data) override { post({Collective::kMaximum, DType::kByte, data}); }
  void total(const Buffer& data) override { post({Collective::kTotal, DType::kByte, data}); }
  void reduce_scatter(const Buffer& data, DType dtype) override {
    post({Collective::kReduceScatter, dtype, data});
  }
  void all_reduce(const Buffer& data, DType dtype) override {
    post({Collective::kAllReduce, dtype, data});
  }
  void all_gather(const Buffer& data) override {
    post({Collective::kAllGather, DType::kByte, data});
  }
  void all_to_all(const std::vector<Exchange>& exchanges) override {
    for (const Exchange& exchange : exchanges) bytes += exchange.sent.bytes;
    post({Collective::kAllToAll, DType::kByte, {}}, exchanges);
  }
  void broadcast(const Buffer& data) override {
    post({Collective::kBroadcast, DType::kByte, data});
  }
  void wait() override { network_.await(waited_ = posted); }
  void wait_for_oldest() override { network_.await(++waited_); }
  void abort(const std::string&) noexcept override {}

  int64_t posted = 0;
  int64_t bytes = 0;  // of all that were posted

 private:
  void post(const Transfer& transfer, const std::vector<Exchange>& exchanges = {}) {
    ++posted;
    bytes += transfer.data.bytes;
    network_.post(rank_, {transfer, exchanges});
  }

  ThreadNetwork& network_;
  int rank_;
  int64_t waited_ = 0;
};

}  // namespace fastdp::test
