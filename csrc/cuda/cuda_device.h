// A GPU as a device: it queues kernels on its side stream.
#pragma once

#include <memory>
#include <mutex>

#include "cuda/kernels.h"
#include "cuda/side_stream.h"
#include "cuda/watchdog.h"

namespace fastdp::cuda {

class CudaDevice final : public Device {
 public:
  CudaDevice(int gpu, const Group& group);

  // Throws unless `device` is one of these.
  static std::shared_ptr<CudaDevice> from(const std::shared_ptr<Device>& device);

  bool asynchronous() const override { return true; }
  Buffer allocate(int64_t bytes) override { return allocate(bytes, nullptr); }
  Buffer allocate_mapped(int64_t bytes) override;
  void follow(Stream stream) override;
  void lead(Stream stream) override;
  std::shared_ptr<Event> make_event() override;
  void record(Event* event) override;
  void lead(Stream stream, const Event* event) override;
  void finish() override;
  void check() override { watchdog_->check(); }
  bool intact() override;
  using Device::copy;
  void copy(const std::vector<CopyTask>& tasks) override;
  void upload(void* to, const void* host, int64_t bytes) override;
  void download(void* host, const void* from, int64_t bytes) override;
  void sum(DType dtype, const std::vector<SumTask>& tasks) override;
  void sum_on(Stream stream, DType dtype, const std::vector<SumTask>& tasks) override;
  void prepare_for_squares() override;
  void sum_squares(DType dtype, const std::vector<SquaresTask>& tasks) override;
  void checksum(const std::vector<ChecksumTask>& tasks) override;
  void count(const std::vector<CountTask>& tasks) override;
  void update(const UpdateBatch& batch) override;
  void transcode(const CodecBatch& batch) override;
  void write_keys(const KeysTask& task) override;
  void compare(const Board& board, int64_t words, const Explain& explain) override;
  void find_difference(const Board& board, int64_t words, Finding* finding) override;

  // For the transports.

  Buffer allocate(int64_t bytes, std::function<bool()> may_free);
  // Lets queued work end if it can, then fails this device, and so every engine that shares it.
  void abandon(const std::string& reason) noexcept;

  int gpu() const { return stream_->gpu(); }
  const Queue& queue() const { return queue_; }
  const std::shared_ptr<SideStream>& stream() const { return stream_; }
  const std::shared_ptr<Watchdog>& watchdog() const { return watchdog_; }

 private:
  Group group_;
  std::shared_ptr<SideStream> stream_;
  std::shared_ptr<Watchdog> watchdog_;
  Buffer halted_, scratch_;
  Queue queue_;
  std::mutex ordering_;  // engines that share this device may be driven by different threads
};

}  // namespace fastdp::cuda
