// The CPU as a device: it cuts tasks into slices and runs them on OpenMP's threads.
#pragma once

#include "core/device.h"
#include "cpu/kernels.h"

namespace fastdp::cpu {

class CpuDevice final : public Device {
 public:
  explicit CpuDevice(const Kernels& kernels = chosen_kernels()) : kernels_(kernels) {}

  // Results do not depend on it.
  void set_threads(int threads) { threads_ = threads; }
  int threads() const { return threads_; }
  const char* kernels_name() const { return kernels_.name; }

  bool asynchronous() const override { return false; }
  Buffer allocate(int64_t bytes) override;
  Buffer allocate_staging(int64_t bytes) override;
  void follow(Stream) override {}
  using Device::lead;
  void lead(Stream) override {}
  void finish() override {}
  void check() override {}
  using Device::copy;
  void copy(const std::vector<CopyTask>& tasks) override;
  void upload(void* to, const void* host, int64_t bytes) override { copy(to, host, bytes); }
  void download(void* host, const void* from, int64_t bytes) override { copy(host, from, bytes); }
  void sum(DType dtype, const std::vector<SumTask>& tasks) override;
  void sum_squares(DType dtype, const std::vector<SquaresTask>& tasks) override;
  void checksum(const std::vector<ChecksumTask>& tasks) override;
  void update(const UpdateBatch& batch) override;
  void transcode(const CodecBatch& batch) override;
  void write_keys(const KeysTask& task) override;
  void compare(const Board& board, int64_t words, const Explain& explain) override;
  void find_difference(const Board& board, int64_t words, Finding* finding) override;

 private:
  const Kernels& kernels_;
  int threads_ = 1;
};

}  // namespace fastdp::cpu
